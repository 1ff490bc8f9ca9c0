//! Predicts the time of one candidate, first by a rough estimate and then by simulation. It also
//! rules out the candidates that cannot run the call.

use std::sync::Arc;

use hocket_plan::abi::RankProgram;
use hocket_plan::{Area, Engine, Protocol, Rank, ReductionOrder, Registered};
use hocket_runtime::{Filter, Query, Recipe};
use hocket_tuner::{
    Estimate, Limits, Model, RoughEstimate, ScaledDownMachines, SimulatedMachine, Switching,
};
use itertools::Itertools;

use super::candidates::{self, EligibleAlgorithm, Verdict};
use super::simulator::refused;
use crate::memo::Memo;
use crate::{Error, Hardware, Verified};

/// A function that compiles a recipe and caches the schedule. It is used for schedules that may
/// later be run, and not for those of scaled-down machines.
pub(crate) type Compile<'a> = &'a dyn Fn(&Recipe) -> Result<Arc<Verified>, Error>;

/// What is known about a schedule before it is simulated at a call's size.
#[derive(Clone, Copy)]
pub(crate) struct ScheduleSummary {
    pub rough: RoughEstimate,
    /// The most lanes of any rank.
    lanes: u32,
    /// The number of source statements that the schedule came from.
    statements: usize,
    /// Whether the schedule reduces in the order that the invariant mode requires.
    is_invariant: bool,
    /// Whether the copy engines can run the schedule.
    only_copies: bool,
    /// Whether any transfer uses packets or lines.
    has_flags: bool,
    asks_for_switch: bool,
}

/// The simulated machine for one [`Hardware`], and the results that are cached for it.
pub(crate) struct MachineCache {
    pub machine: SimulatedMachine,
    scaled_down: Option<ScaledDownMachines>,
    models: Memo<(Recipe, Switching), Arc<Model>>,
    summaries: Memo<(Recipe, Switching, Limits), ScheduleSummary>,
}

impl MachineCache {
    pub fn new(hardware: Hardware) -> Result<Self, Error> {
        let machine = SimulatedMachine::of(hardware).map_err(refused)?;
        let (scaled_down, (models, summaries)) =
            (ScaledDownMachines::of(&machine), Default::default());
        Ok(Self { machine, scaled_down, models, summaries })
    }
}

/// A candidate while the selection works on it.
pub(crate) struct Entry<'a> {
    pub eligible: &'a EligibleAlgorithm,
    pub recipe: Recipe,
    /// The recipe's position in the list of its algorithm's recipes.
    pub position: usize,
    pub summary: Option<ScheduleSummary>,
    pub verdict: Verdict,
}

impl Entry<'_> {
    /// The key that breaks ties. It prefers a simpler program, then a built-in algorithm, then an
    /// earlier name, and then an earlier recipe.
    pub fn preference(&self) -> impl Ord + use<> {
        (self.complexity(), !self.recipe.is_built_in, self.recipe.algorithm.clone(), self.position)
    }

    /// How complex the program is: first by its lanes, and then by its statements.
    pub fn complexity(&self) -> (u32, usize) {
        self.summary.map_or((u32::MAX, 0), |it| (it.lanes, it.statements))
    }

    /// The rough estimate in microseconds, if the entry is still waiting to be simulated.
    pub fn estimate(&self) -> Option<f64> {
        if let Verdict::Estimated(time) = self.verdict { Some(time) } else { None }
    }

    /// The simulated time in microseconds, if the entry has been simulated.
    pub fn time(&self) -> Option<f64> {
        if let Verdict::Simulated(it, _) = self.verdict { Some(it.time_us) } else { None }
    }
}

/// Estimates and simulates the candidates for one call.
pub(crate) struct Evaluator<'a> {
    pub cache: &'a MachineCache,
    pub query: &'a Query<'a>,
    pub compile: Compile<'a>,
}

impl<'a> Evaluator<'a> {
    /// Creates the entry for a recipe, with either a rough estimate or the reason why it is ruled
    /// out.
    pub fn new_entry(
        &self,
        eligible: &'a EligibleAlgorithm,
        position: usize,
        recipe: Recipe,
    ) -> Entry<'a> {
        let query = self.query;
        let summary = (eligible.algorithm)
            .check_choices(query.tuning.protocol, query.tuning.direction)
            .and_then(|()| self.summary(eligible, &recipe));
        let is_asked_for =
            query.algorithm.is_some() || query.tuning.filter.is_some_and(Filter::forces_switch);
        let ruled_out = |why: &str| Verdict::RuledOut(why.into());
        let verdict = match &summary {
            Err(error) => ruled_out(&error.to_string()),
            Ok(it) if query.reduction_order.is_some() && !it.is_invariant => {
                ruled_out("it does not reduce in the invariant mode's order")
            }
            Ok(it) if query.tuning.engine == Some(Engine::Copy) && !it.only_copies => {
                ruled_out("the copy engines cannot run it")
            }
            Ok(it) if it.asks_for_switch && !is_asked_for && !candidates::has_switch(query) => {
                ruled_out("it is for a multicast switch, and there is none")
            }
            Ok(it)
                if !it.has_flags
                    && recipe.target.protocol
                        != query.tuning.protocol.unwrap_or(Protocol::Bulk) =>
            {
                ruled_out("none of its transfers can carry flags")
            }
            Ok(it) => Verdict::Estimated(it.rough.time_us(query.bytes)),
        };
        let mut entry = Entry { eligible, recipe, position, summary: summary.ok(), verdict };
        // A compiled schedule may not suit the call's buffers. That is checked now, so that an
        // unusable schedule does not push other candidates off the shortlist.
        if entry.estimate().is_some()
            && eligible.algorithm.compiled().is_some()
            && let Err(why) = self.simulate(&entry)
        {
            entry.verdict = ruled_out(&why.to_string());
        }
        entry
    }

    /// Returns the recipe that is modelled in place of `recipe`. If all ranks are linked, a
    /// built-in algorithm takes about as long from every root, so only root 0 is modelled.
    fn modelled_recipe(&self, recipe: &Recipe) -> Recipe {
        let mut recipe = recipe.clone();
        if recipe.is_built_in && recipe.target.gaps().is_none() {
            recipe.target.root = Rank(0);
        }
        recipe
    }

    fn model(&self, recipe: &Recipe) -> Result<Arc<Model>, Error> {
        let (recipe, switching) = (self.modelled_recipe(recipe), candidates::switching(self.query));
        self.cache.models.get((recipe.clone(), switching), || {
            let verified = (self.compile)(&recipe)?;
            Model::new(&verified, &self.cache.machine, switching).map(Arc::new).map_err(refused)
        })
    }

    /// Summarises a recipe's schedule. For a large machine, the summary is extrapolated from
    /// scaled-down machines if the algorithm compiles for them.
    fn summary(
        &self,
        eligible: &EligibleAlgorithm,
        recipe: &Recipe,
    ) -> Result<ScheduleSummary, Error> {
        let switching = candidates::switching(self.query);
        let limits = Limits { slice_bytes: None, ..candidates::limits(self.query) };
        let of = |model: &Model, machine: &SimulatedMachine| {
            let (program, target) = (model.program(), machine.hardware());
            let required = ReductionOrder::by_nodes(target.ranks, &target.nodes);
            let RankProgram { reduction_order: order, copies, .. } = program;
            Ok::<_, Error>(ScheduleSummary {
                rough: model.rough(limits).map_err(refused)?,
                lanes: program.widest,
                statements: model.statements(),
                is_invariant: order.as_ref().is_ok_and(|it| it.is_empty() || *it == required),
                only_copies: copies.is_some(),
                has_flags: program.scratch.slots_of(Area::Packets)
                    + program.scratch.slots_of(Area::Lines)
                    > 0,
                asks_for_switch: model.asks_for_switch(),
            })
        };
        // On a large machine, it is not worth estimating each kind of buffer. A single registered
        // buffer counts as none.
        let mut recipe = recipe.clone();
        if self.cache.scaled_down.is_some() {
            recipe.target.in_place = true;
            if recipe.target.registered != Registered::BOTH {
                recipe.target.registered = Registered::NEITHER;
            }
        }
        let recipe = &recipe;
        let on_small_machine = |machine: &SimulatedMachine| {
            let (mut target, small) = (recipe.target.clone(), machine.hardware().target());
            (target.ranks, target.nodes, target.domains) =
                (small.ranks, small.nodes, small.domains);
            (target.root, target.wiring) = (Rank(0), None);
            let verified = eligible.algorithm.compile(&target).ok()?;
            of(&Model::new(&verified, machine, switching).ok()?, machine).ok()
        };
        let extrapolated = || {
            let scaled_down = self.cache.scaled_down.as_ref()?;
            let all =
                scaled_down.machines.iter().map_while(on_small_machine).collect_array::<3>()?;
            Some(ScheduleSummary {
                rough: scaled_down.extrapolate(all.map(|it| it.rough)),
                ..all[2]
            })
        };
        // Some algorithms, such as MSCCL files, compile only for the full number of ranks.
        let in_full = || of(&*self.model(recipe)?, &self.cache.machine);
        let key = (self.modelled_recipe(recipe), switching, limits);
        self.cache.summaries.get(key, || extrapolated().map_or_else(in_full, Ok))
    }

    /// Simulates an entry with its best launch, and checks that the runtime would accept it.
    pub fn simulate(&self, entry: &Entry) -> Result<Verdict, Error> {
        let (query, model) = (self.query, self.model(&entry.recipe)?);
        let estimate =
            model.best_launch(query.bytes, candidates::limits(query)).map_err(refused)?;
        let choice = candidates::choice(query, entry.recipe.clone(), estimate.launch);
        query.check(model.program(), &choice)?;
        Ok(Verdict::Simulated(estimate, model.bottleneck(&estimate).0))
    }

    /// Gives a simulated entry the fewest blocks with which it keeps to `time_limit`.
    pub fn reduce_blocks(&self, entry: &mut Entry, time_limit: impl Fn(&Estimate) -> f64) {
        if let (Verdict::Simulated(fastest, _), Ok(model)) =
            (&entry.verdict, self.model(&entry.recipe))
        {
            let call = (self.query.bytes, candidates::limits(self.query));
            let estimate = model.with_fewest_blocks(call, *fastest, time_limit(fastest));
            entry.verdict = Verdict::Simulated(estimate, model.bottleneck(&estimate).0);
        }
    }
}
