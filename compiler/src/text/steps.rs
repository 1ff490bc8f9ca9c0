//! Prints steps with their waits, moves and signals.
//!
//! The last passes and the finished schedule all print in this one form, so that comparing the text
//! before and after a pass shows what the pass did. A conflict prints as the wait that it asks for.

use hocket_plan::{Formula, Lane, LaneId, Move, Rank, Schedule, SignalKind, StepId, Wait};
use itertools::Itertools;

use super::printer::{Printer, Text};
use crate::conflicts::{Conflicts, Edge, accesses_by_owner};
use crate::lanes::signal_for;
use crate::ordering::Ordering;
use crate::steps::{StepIndex, Steps};
use crate::tasks::Moves;

/// Returns the steps of every lane of a schedule as text. The schedule need not be correct.
pub fn print_schedule(schedule: &Schedule) -> String {
    Printer::of_schedule(schedule).lanes(
        &schedule.ranks,
        &schedule.formulas,
        schedule.scratch.depth,
    )
}

impl Printer {
    pub fn steps(&self, steps: &Steps, moves: &Moves) -> String {
        self.steps_with_edges(steps, moves, None, |_| Vec::new(), |_| Vec::new())
    }

    pub fn conflicts(&self, steps: &Steps, moves: &Moves, conflicts: &[Conflicts]) -> String {
        let credits = conflicts.iter().flat_map(|lane| lane.between_tiles.clone()).into_group_map();
        let waits = |step| {
            let within_tile = conflicts[steps.lane(step) as usize].within_tile.of(steps.id(step));
            within_tile.iter().chain(credits.get(&step).into_iter().flatten()).copied().collect()
        };
        let accesses = accesses_by_owner(steps, conflicts);
        let closing = |lane: usize| match &steps.lanes[lane] {
            lane if lane.id == LaneId(0) => accesses[self.symmetry.position(lane.rank)].clone(),
            _ => Vec::new(),
        };
        self.steps_with_edges(steps, moves, None, waits, closing)
    }

    pub fn ordering(&self, steps: &Steps, moves: &Moves, ordering: &Ordering) -> String {
        let waits = |step| ordering.waits(steps, step).to_vec();
        let closing = |lane: usize| ordering.lanes[lane].closing.clone();
        self.steps_with_edges(steps, moves, Some(ordering.depth), waits, closing)
    }

    /// Prints the lanes of a schedule, whose scratch is reused after `depth` tiles.
    pub fn lanes(&self, ranks: &[Vec<Lane>], formulas: &[Formula], depth: u32) -> String {
        let mut text = self.steps_heading(Some(depth));
        let agreement = |peers: &[Rank]| {
            let ranks = if peers.len() == 1 { "rank" } else { "ranks" };
            (!peers.is_empty()).then(|| format!("agree with {ranks} {}", peers.iter().format(", ")))
        };
        for (position, lanes) in ranks.iter().enumerate() {
            let rank = self.symmetry.representative(position);
            let wait = |wait: &Wait| {
                let kind = signal_for(ranks, &self.symmetry, rank, wait);
                let kind = kind.map(|kind| if wait.credit { SignalKind::Credit } else { kind });
                wait_line(kind, wait.rank, wait.lane, wait.step)
            };
            for (id, lane) in lanes.iter().enumerate() {
                text.line(0, format_args!("rank {rank}, lane {id}"));
                section(&mut text, "start", agreement(&lane.agree_first));
                for (id, step) in lane.steps.iter().enumerate() {
                    text.line(1, format_args!("step {id}"));
                    step.waits.iter().for_each(|one| text.line(2, wait(one)));
                    step.moves
                        .iter()
                        .for_each(|one| text.line(2, self.move_line(rank, one, formulas)));
                    for signal in &step.signals {
                        let kind = kind_name(signal.kind);
                        text.line(2, format_args!("signal {kind} to rank {}", signal.to));
                    }
                }
                let closing = lane.closing.iter().map(wait);
                section(&mut text, "end", closing.chain(agreement(&lane.agree_last)));
            }
        }
        text.0
    }

    fn steps_with_edges(
        &self,
        steps: &Steps,
        moves: &Moves,
        depth: Option<u32>,
        waits_of_step: impl Fn(StepIndex) -> Vec<Edge>,
        closing_of_lane: impl Fn(usize) -> Vec<Edge>,
    ) -> String {
        let mut text = self.steps_heading(depth);
        let wait = |Edge { step, kind }| {
            wait_line(Some(kind), steps.rank(step), steps.lane_of(step.of).id, steps.id(step.of))
        };
        for (index, lane) in steps.lanes.iter().enumerate() {
            text.line(0, format_args!("rank {}, lane {}", lane.rank, lane.id));
            for step in lane.steps.clone() {
                text.line(1, format_args!("step {}", steps.id(step)));
                waits_of_step(step).into_iter().for_each(|edge| text.line(2, wait(edge)));
                for &task in steps.tasks(step) {
                    text.line(2, self.move_line(lane.rank, &moves.get(task), &moves.formulas));
                }
            }
            section(&mut text, "end", closing_of_lane(index).into_iter().map(wait));
        }
        text.0
    }

    fn steps_heading(&self, depth: Option<u32>) -> Text {
        let mut text = self.heading("steps");
        if let Some(depth) = depth {
            text.line(0, format_args!("scratch depth: {depth}"));
        }
        text
    }

    fn move_line(&self, rank: Rank, one: &Move, formulas: &[Formula]) -> String {
        self.assignment(&one.to, &one.from, one.applies.formula(formulas))
            + &self.ending(&self.notes(rank, one), one.origins())
    }
}

/// Writes `lines` under `heading`, unless there are none.
fn section(text: &mut Text, heading: &str, lines: impl IntoIterator<Item = String>) {
    let mut lines = lines.into_iter().peekable();
    if lines.peek().is_some() {
        text.line(1, heading);
    }
    lines.for_each(|line| text.line(2, line));
}

fn wait_line(kind: Option<SignalKind>, rank: Rank, lane: LaneId, step: StepId) -> String {
    let kind = kind.map_or("a missing signal", kind_name);
    format!("wait for {kind} from rank {rank}, lane {lane}, step {step}")
}

fn kind_name(kind: SignalKind) -> &'static str {
    match kind {
        SignalKind::Credit => "credit",
        SignalKind::Done => "done",
        SignalKind::Data => "data",
    }
}
