//! Finds when each step starts and ends. The rest of the report gets all its times from [`Timing`].

use std::cmp::Reverse;

use hocket_plan::{Rank, Signal, SignalKind};
use hocket_tuner::{Estimate, Model};
use rustc_hash::FxHashMap;

use crate::steps::{StepIndex, Steps};

/// When a step runs, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: u64,
    pub end: u64,
    /// The dependency that finished last, and so delayed the step's start.
    pub held_by: Option<StepIndex>,
}

pub struct Timing {
    /// The span of each step. No step starts before the steps that it depends on, or overlaps
    /// another step of its lane.
    pub spans: Vec<Span>,
}

impl Timing {
    /// Returns the chain of steps that determines when the schedule ends, from first to last.
    pub fn critical_path(&self, steps: &Steps) -> Vec<StepIndex> {
        let span = |step: &StepIndex| self.spans[step.index()];
        let last = steps.order.iter().copied().max_by_key(|step| (span(step).end, Reverse(*step)));
        let mut path: Vec<_> = std::iter::successors(last, |step| span(step).held_by).collect();
        path.reverse();
        path
    }
}

pub fn simulate(steps: &Steps, model: &Model, estimate: &Estimate) -> Timing {
    let nanoseconds = |microseconds: f64| (microseconds * 1e3).round() as u64;
    let (simulated, collective) = (model.timeline(estimate), &steps.schedule.collective);
    let of_rank: FxHashMap<_, _> =
        simulated.chunk_by(|a, b| a.rank == b.rank).map(|own| (own[0].rank, own)).collect();
    let ranks = (0..collective.ranks).map(|rank| model.simulated_for(Rank(rank)));
    let times: Vec<_> = ranks.filter_map(|rank| of_rank.get(&rank).copied()).flatten().collect();
    let end = |step: &StepIndex| nanoseconds(times[step.index()].end_us);
    let spans = steps.nodes.iter().zip(&times).map(|(node, time)| {
        let start = nanoseconds(time.start_us);
        // If several steps end equally late, one that delivers data explains the delay best.
        let brings_data = |other: &StepIndex| {
            let done = Signal { to: node.rank, kind: SignalKind::Done };
            !steps[*other].step.signals.contains(&done)
        };
        let latest = node.awaited.iter().rev().max_by_key(|&it| (end(it), brings_data(it)));
        let held_by = node.previous.filter(|previous| end(previous) == start).or(latest.copied());
        Span { start, end: nanoseconds(time.end_us), held_by }
    });
    Timing { spans: spans.collect() }
}
