//! Fused groups on virtual machines.

use super::{across_nodes, on_machine};
use crate::fused_groups::{chain, compare};

/// These seeds give collectives that only copy, so the order of reduction does not matter.
const COPYING: [u64; 3] = [1, 3, 4];

#[test]
fn fused_calls_do_not_race_even_if_they_share_memory() {
    on_machine("gb200-nvl72:1", &[], |communicator| {
        chain(communicator, 700).and_then(|()| compare(communicator, COPYING[0], 8))
    });
}

#[test]
#[ignore = "exhaustive"]
fn fused_calls_cross_the_network() {
    across_nodes(|communicator| {
        COPYING.into_iter().try_for_each(|seed| compare(communicator, seed, 12))?;
        chain(communicator, 700)
    });
}
