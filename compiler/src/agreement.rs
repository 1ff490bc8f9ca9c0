//! Makes each lane check that its peers are making the same call, which is called *agreeing*.
//!
//! After this pass, a lane agrees with every peer whose buffers it accesses or whose data it
//! receives. It normally does so before its first step. If every rank checks every other rank,
//! however, no rank can finish with data from a different call. The checks of the ranks that only
//! send data are then put off to the end of the lane, when they no longer have to wait.

use hocket_plan::{Lane, Rank, SignalKind, Symmetry};
use itertools::Itertools;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use crate::conflicts::Conflicts;
use crate::lanes::signal_for;

/// The peers that a lane has to agree with.
pub struct Peers {
    /// The ranks whose input or output the lane accesses.
    touched: FxHashSet<Rank>,
    /// The other ranks whose data the lane receives.
    senders: FxHashSet<Rank>,
}

impl From<Conflicts> for Peers {
    fn from(Conflicts { touched, polled, .. }: Conflicts) -> Self {
        Self { touched, senders: polled }
    }
}

/// Fills in `agree_first` and `agree_last`. `lane_peers` holds, for each lane, the peers that the
/// lane's moves show. The senders that only the lane's waits show are added here.
pub fn add(ranks: &mut [Vec<Lane>], symmetry: &Symmetry, mut lane_peers: Vec<Peers>) {
    let count = ranks.len() as u32 * symmetry.order();
    let lanes = ranks.iter().zip(symmetry.representatives(count));
    let lanes =
        lanes.flat_map(|(own, rank)| own.iter().map(move |lane| (rank, lane))).collect_vec();
    lane_peers.par_iter_mut().zip(lanes).for_each(|(Peers { touched, senders }, (rank, lane))| {
        for wait in lane.steps.iter().flat_map(|step| &step.waits).chain(&lane.closing) {
            let brings_data = || signal_for(ranks, symmetry, rank, wait) == Some(SignalKind::Data);
            if !senders.contains(&wait.rank) && brings_data() {
                senders.insert(wait.rank);
            }
        }
        senders.retain(|peer| *peer != rank && !touched.contains(peer));
    });

    let mut rest = &lane_peers[..];
    let can_check_late = ranks.iter().all(|lanes| {
        let own = rest.split_off(..lanes.len()).unwrap_or_default();
        let peers = own.iter().flat_map(|lane| lane.touched.iter().chain(&lane.senders));
        peers.unique().count() == count as usize - 1
    });
    for (lane, Peers { touched, senders }) in ranks.iter_mut().flatten().zip(lane_peers) {
        lane.agree_first.extend(touched);
        if can_check_late { &mut lane.agree_last } else { &mut lane.agree_first }.extend(senders);
        lane.agree_first.sort_unstable();
        lane.agree_last.sort_unstable();
    }
}
