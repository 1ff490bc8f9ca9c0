//! Writes the steps as the lanes of a schedule.
//!
//! In the result, every wait has a signal that is strong enough for it, and each step signals a
//! rank at most once.

use std::cmp::Reverse;

use hocket_plan::{Image, Lane, Rank, Signal, SignalKind, Step, Symmetry, Wait};
use rayon::prelude::*;

use crate::conflicts::Edge;
use crate::ordering::Ordering;
use crate::steps::{LaneInfo, Steps};
use crate::tasks::Moves;

/// Returns the lanes of each representative.
pub fn write(steps: &Steps, moves: Moves, ordering: &Ordering) -> Vec<Vec<Lane>> {
    let write_step = |step| {
        let moves = steps.tasks(step).iter().map(|&task| moves.get(task)).collect();
        Step { moves, ..Step::default() }
    };
    let write_lane = |info: &LaneInfo| Lane {
        steps: info.steps.clone().map(write_step).collect(),
        ..Lane::default()
    };
    let mut lanes: Vec<Lane> = steps.lanes.par_iter().map(write_lane).collect();
    drop(moves);

    let write_wait = |edge: &Edge| {
        let (lane, step) = (steps.lane_of(edge.step.of).id, steps.id(edge.step.of));
        Wait { rank: steps.rank(edge.step), lane, step, credit: edge.kind == SignalKind::Credit }
    };
    (&mut lanes, &steps.lanes, &ordering.lanes).into_par_iter().for_each(|(lane, info, waits)| {
        for (step, index) in lane.steps.iter_mut().zip(info.steps.clone()) {
            step.waits = ordering.waits(steps, index).iter().map(write_wait).collect();
        }
        lane.closing = waits.closing.iter().map(write_wait).collect();
    });
    for (index, info) in steps.lanes.iter().enumerate() {
        for &Edge { step: Image { of: step, shift }, kind } in ordering.of_lane(steps, index) {
            let to = steps.symmetry.rank(info.rank, steps.symmetry.inverse(shift));
            let signaller = &mut lanes[steps.lane(step) as usize].steps[steps.id(step).index()];
            signaller.signals.push(Signal { to, kind });
        }
    }
    lanes.par_iter_mut().for_each(|lane| lane.steps.iter_mut().for_each(merge_signals));
    let mut lanes = lanes.into_iter();
    steps.ranks().map(|own| lanes.by_ref().take(own.len()).collect()).collect()
}

/// All lanes of a rank share one signal, which has the strongest kind that any of them needs.
fn merge_signals(step: &mut Step) {
    step.signals.sort_unstable_by_key(|signal| (signal.to, Reverse(signal.kind)));
    step.signals.dedup_by_key(|signal| signal.to);
}

/// Returns the kind of the signal that the step which `wait` names sends to `waiter`, if it sends
/// one.
pub fn signal_for(
    ranks: &[Vec<Lane>],
    symmetry: &Symmetry,
    waiter: Rank,
    wait: &Wait,
) -> Option<SignalKind> {
    let lane = ranks.get(symmetry.position(wait.rank))?.get(wait.lane.index())?;
    let signals = &lane.steps.get(wait.step.index())?.signals;
    let waiter = symmetry.rank(waiter, symmetry.inverse(symmetry.split(wait.rank).shift));
    signals.binary_search_by_key(&waiter, |signal| signal.to).ok().map(|at| signals[at].kind)
}
