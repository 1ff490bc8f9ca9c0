//! Proves that ranks check each other's calls. A lane *agrees* with a peer by checking that the
//! peer has started the same call. A lane must agree with a peer before it accesses that peer's
//! buffers, and before it passes on that peer's data.

use rustc_hash::FxHashSet;

use super::events::Events;
use super::finding::{Findings, Proof};
use super::order::Order;
use crate::{Lane, Rank, SignalKind};

pub(super) fn check(events: &Events, order: &Order, findings: &mut Findings) {
    // If every rank checks every other rank before it ends, no rank can succeed with data from a
    // different call, however that data was passed on. Small calls use this exception to keep the
    // check off their critical path.
    let others = events.schedule.collective.ranks as usize - 1;
    let all_check_all = events.schedule.ranks.iter().all(|lanes| agreed_by_end(lanes) == others);

    for info in &events.lanes {
        let (rank, lane) = (info.rank, info.lane);
        let agreed: FxHashSet<Rank> = lane.agree_first.iter().copied().chain([rank]).collect();
        let mut senders = Vec::new();
        for one in lane.steps.iter().flat_map(|step| &step.moves) {
            for place in one.from.iter().chain(&one.to) {
                if place.area.is_callers() && place.rank != rank && !agreed.contains(&place.rank) {
                    let origin = events.origin(one);
                    let message = format!(
                        "rank {rank} uses {place} at {origin}, before rank {} has started the call",
                        place.rank,
                    );
                    findings.add(Proof::Race, Some(origin), message);
                }
            }
            let packets = one.from.iter().filter(|place| place.area.is_flagged());
            senders.extend(packets.map(|place| events.rank(order.sender[place])));
        }
        let data = info.waits().iter().filter(|wait| wait.signal == Some(SignalKind::Data));
        senders.extend(data.map(|wait| events.rank(wait.target)));

        if let Some(peer) = senders.iter().find(|peer| !all_check_all && !agreed.contains(peer)) {
            let message =
                format!("rank {rank} trusts rank {peer} without agreeing on the call with it");
            findings.add(Proof::Race, None, message);
        }
    }
}

fn agreed_by_end(lanes: &[Lane]) -> usize {
    let peers = lanes.iter().flat_map(|lane| lane.agree_first.iter().chain(&lane.agree_last));
    peers.collect::<FxHashSet<_>>().len()
}
