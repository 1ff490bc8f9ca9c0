//! The model of a schedule on a machine: what each step waits for, and which resources it uses.
//!
//! Costs are stored per byte of a slice, so one model serves calls of every size.

pub(crate) mod costs;
mod demands;
mod dependencies;

use std::ops::Range;
use std::sync::Arc;

use hocket_plan::abi::RankProgram;
use hocket_plan::{Definition, LaneId, OriginId, Rank, Sides, StepPresence, Verified};
use rustc_hash::FxHashSet;

use crate::orbits::Orbits;
use crate::{Error, SimulatedMachine, Switching};
use costs::{Dependency, LaneCost, Load, StepCost};
use demands::Demands;
use dependencies::Dependencies;

/// A machine with failed parts has less symmetry than its schedules. If simulating it would take
/// more steps and moves than this, it is simulated as if nothing had failed.
const MOST_WITH_FAILURES: u64 = 1 << 20;

/// The most steps and moves that are written out for a machine that lacks a schedule's symmetry.
const MOST_WRITTEN_OUT: u64 = 1 << 25;

/// A schedule on a particular machine, ready to be simulated at any size.
pub struct Model {
    pub(crate) machine: SimulatedMachine,
    pub(crate) orbits: Arc<Orbits>,
    ignores_failures: bool,
    /// The root's program. It supplies the properties that all ranks' programs have in common.
    pub(crate) program: RankProgram,
    pub(crate) lanes: Vec<LaneCost>,
    pub(crate) steps: Vec<StepCost>,
    pub(crate) dependencies: Vec<Dependency>,
    pub(crate) loads: Vec<Load>,
    /// Whether a multicast switch copies or reduces any of the data.
    pub(crate) multicasts: bool,
    asks_for_switch: bool,
    statements: usize,
}

impl Model {
    /// Builds the model of a schedule. Fails if the schedule is for different ranks, if it uses a
    /// link that the machine lacks, or if no kernel could run it.
    pub fn new(
        verified: &Verified,
        machine: &SimulatedMachine,
        switching: Switching,
    ) -> Result<Self, Error> {
        let schedule = verified.schedule();
        let (own, ranks) = (schedule.collective.ranks, machine.ranks());
        if own != ranks {
            return Err(Error(format!("this schedule is for {own} ranks, not {ranks}")));
        }
        if schedule.domains != machine.hardware.domains {
            return Err(Error(format!(
                "this schedule of {} is for ranks that are divided among nodes in another way",
                schedule.name
            )));
        }
        let root = match schedule.collective.definition {
            Definition::Standard { root, .. } => root,
            Definition::Custom(_) => Rank(0),
        };
        let program = RankProgram::new(verified, root).map_err(|error| Error(error.to_string()))?;

        let (stored, own) = (schedule.size(), &schedule.symmetry);
        let size_on = |machine: &SimulatedMachine| {
            stored * u64::from(own.order() / machine.orbits(own).restrict(own).order())
        };
        let is_too_large = size_on(machine) > MOST_WITH_FAILURES.max(stored);
        let intact = is_too_large.then(|| machine.intact()).flatten();
        let (machine, ignores_failures) = (intact.unwrap_or(machine), intact.is_some());
        if size_on(machine) > MOST_WRITTEN_OUT.max(stored) {
            return Err(Error(format!(
                "the links lack the symmetry of {}, which is too large to simulate without it",
                schedule.name
            )));
        }
        let orbits = machine.orbits(own);
        let written_out = Some(orbits.restrict(own)).filter(|symmetry| symmetry != own);
        let written_out = written_out.map(|symmetry| schedule.restricted_to(symmetry));
        let schedule = written_out.as_ref().unwrap_or(schedule);
        let routes = &mut machine.routes.lock().expect("nothing panics under it");
        let mut dependencies = Dependencies::new(schedule, machine);
        let mut demands = Demands::new(schedule, machine, &orbits, switching);
        let (mut lanes, mut steps) = (Vec::new(), Vec::new());
        let mut presence = &[][..];
        for (rank, id, lane) in schedule.lanes() {
            if id == LaneId(0) {
                presence = verified.presence(rank);
            }
            let first = steps.len() as u32;
            for step in &lane.steps {
                demands.presence = StepPresence::take(step, &mut presence);
                let awaited = dependencies.of_step(routes, rank, step)?;
                steps.push(demands.of_step(routes, rank, step, awaited)?);
            }
            lanes.push(LaneCost {
                rank,
                steps: first..steps.len() as u32,
                opening: dependencies.opening(routes, rank, lane)?,
                closing: dependencies.closing(routes, rank, lane)?,
            });
        }
        let (dependencies, Demands { loads, multicasts, .. }) = (dependencies.all, demands);
        let mut moves =
            schedule.lanes().flat_map(|(.., lane)| &lane.steps).flat_map(|it| &it.moves);
        let asks_for_switch = moves.any(|one| one.multicast != Sides::default());
        let callers: FxHashSet<_> = schedule.origins.iter().filter_map(|it| it.caller).collect();
        let origins = (0..).map(OriginId).zip(&schedule.origins);
        let moving = origins.filter(|(id, _)| !callers.contains(id));
        let lines: FxHashSet<_> = moving.map(|(_, origin)| (&origin.file, origin.line)).collect();
        let (machine, statements) = (machine.clone(), lines.len());
        Ok(Self {
            machine,
            orbits,
            ignores_failures,
            program,
            lanes,
            steps,
            dependencies,
            loads,
            multicasts,
            asks_for_switch,
            statements,
        })
    }

    /// The program of the root rank, or of rank 0 for a collective that the user defined.
    pub fn program(&self) -> &RankProgram {
        &self.program
    }

    /// The number of steps that are simulated for each tile.
    pub fn steps(&self) -> usize {
        self.steps.len()
    }

    /// The machine that is simulated.
    pub fn machine(&self) -> &SimulatedMachine {
        &self.machine
    }

    /// Whether the machine has failed parts, but is so large that it is simulated without them.
    pub fn ignores_failures(&self) -> bool {
        self.ignores_failures
    }

    /// Whether the schedule would use a multicast switch if the machine had one.
    pub fn asks_for_switch(&self) -> bool {
        self.asks_for_switch
    }

    /// The number of source lines that copy or reduce chunks.
    pub fn statements(&self) -> usize {
        self.statements
    }

    pub(crate) fn dependencies(&self, range: &Range<u32>) -> &[Dependency] {
        &self.dependencies[range.start as usize..range.end as usize]
    }

    pub(crate) fn loads(&self, step: &StepCost) -> &[Load] {
        &self.loads[step.loads.start as usize..step.loads.end as usize]
    }
}
