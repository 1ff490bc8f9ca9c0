//! Finds the steps that each step waits for, and the latency of each signal or flag.

use std::ops::Range;

use hocket_plan::{Action, Image, Lane, Place, Rank, Schedule, Step, Wait};
use rustc_hash::FxHashMap;

use super::costs::{Dependency, StepIndex};
use crate::machine::Routes;
use crate::{Error, SimulatedMachine};

/// Collects the dependencies of all steps of a schedule in one list.
pub struct Dependencies<'a> {
    machine: &'a SimulatedMachine,
    action: Action,
    /// For each representative, the index of the first step of each of its lanes.
    first_steps: Vec<Vec<u32>>,
    /// For each place of a representative that holds packets or lines, the step that writes it.
    senders: FxHashMap<Place, (Rank, StepIndex)>,
    pub all: Vec<Dependency>,
}

impl<'a> Dependencies<'a> {
    pub fn new(schedule: &Schedule, machine: &'a SimulatedMachine) -> Self {
        let mut first_steps = vec![Vec::new(); schedule.ranks.len()];
        let (mut senders, mut next) = (FxHashMap::default(), 0);
        let action = schedule.action();
        for (rank, _, lane) in schedule.lanes() {
            first_steps[action.position(rank)].push(next);
            for step in &lane.steps {
                let written = step.moves.iter().flat_map(|one| &one.to);
                let flagged = written.filter(|place| place.area.is_flagged());
                for Image { of, shift } in flagged.map(|&place| action.split_place(place)) {
                    senders.insert(of, (action.rank(rank, action.inverse(shift)), StepIndex(next)));
                }
                next += 1;
            }
        }
        Self { machine, action, first_steps, senders, all: Vec::new() }
    }

    pub fn of_step(
        &mut self,
        routes: &mut Routes,
        rank: Rank,
        step: &Step,
    ) -> Result<Range<u32>, Error> {
        let first = self.waits(routes, rank, &step.waits)?.start;
        let read = step.moves.iter().flat_map(|one| &one.from);
        for place in read.filter(|place| place.area.is_flagged()) {
            let (sender, step) = self.senders[place];
            let latency = self.machine.constants.processor.flag;
            let latency = (latency + path_latency(self.machine, routes, sender, rank)?) as f32;
            self.all.push(Dependency { step, is_credit: false, latency });
        }
        Ok(first..self.all.len() as u32)
    }

    pub fn opening(&self, routes: &mut Routes, rank: Rank, lane: &Lane) -> Result<f32, Error> {
        let later = |latest: f32, &peer| Ok(latest.max(self.signal(routes, peer, rank)?));
        lane.agree_first.iter().try_fold(0.0, later)
    }

    pub fn closing(
        &mut self,
        routes: &mut Routes,
        rank: Rank,
        lane: &Lane,
    ) -> Result<Range<u32>, Error> {
        self.waits(routes, rank, &lane.closing)
    }

    fn waits(
        &mut self,
        routes: &mut Routes,
        rank: Rank,
        waits: &[Wait],
    ) -> Result<Range<u32>, Error> {
        let first = self.all.len() as u32;
        for wait in waits {
            let lanes = &self.first_steps[self.action.position(wait.rank)];
            let step = lanes[wait.lane.index()] + wait.step.0;
            let latency = self.signal(routes, wait.rank, rank)?;
            self.all.push(Dependency { step: StepIndex(step), is_credit: wait.credit, latency });
        }
        Ok(first..self.all.len() as u32)
    }

    fn signal(&self, routes: &mut Routes, from: Rank, to: Rank) -> Result<f32, Error> {
        let own = self.machine.constants.processor.signal;
        Ok((own + path_latency(self.machine, routes, from, to)?) as f32)
    }
}

/// The latency that the links and the proxy add to a signal or to data between two ranks.
pub fn path_latency(
    machine: &SimulatedMachine,
    routes: &mut Routes,
    from: Rank,
    to: Rank,
) -> Result<f64, Error> {
    if machine.is_ideal {
        return Ok(0.0);
    }
    let is_remote = machine.hardware.domains.separates(from, to);
    let proxy = if is_remote { machine.constants.proxy.latency } else { 0.0 };
    // A signal may travel against the direction of a one-way link.
    let mut latency = |from, to| machine.route(routes, from, to).map(|route| route.latency);
    Ok(latency(from, to).or_else(|_| latency(to, from))? + proxy)
}
