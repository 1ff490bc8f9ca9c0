//! Predicts the time of one candidate, first by a rough estimate and then by simulation. It also
//! rules out the candidates that cannot run the call.

use std::sync::Arc;

use hocket_dsl::{Exceeded, Limits as TraceLimits};
use hocket_plan::abi::RankProgram;
use hocket_plan::{Area, Engine, Protocol, Rank, ReductionOrder};
use hocket_runtime::{Filter, Query, Recipe};
use hocket_tuner::{Estimate, Limits, Model, RoughEstimate, SimulatedMachine, Switching};

use super::candidates::{self, EligibleAlgorithm, Verdict};
use super::schedules::{Schedules, Traces};
use super::simulator::refused;
use crate::memo::Memo;
use crate::{Error, Hardware};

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
    /// The number of steps that are simulated for each tile.
    pub steps: usize,
}

/// The simulated machine for one [`Hardware`], and the results that are cached for it.
pub(crate) struct MachineCache {
    pub machine: SimulatedMachine,
    /// See [`SimulatedMachine::least_hop_us`].
    pub least_hop_us: f64,
    by_nodes: ReductionOrder,
    traces: Traces,
    models: Memo<(Recipe, Switching), Arc<Model>>,
    summaries: Memo<(Recipe, Switching, Limits), ScheduleSummary>,
}

impl MachineCache {
    pub fn new(hardware: Hardware) -> Result<Self, Error> {
        let machine = SimulatedMachine::of(hardware).map_err(refused)?;
        let Hardware { ranks, nodes, .. } = machine.hardware();
        let (by_nodes, least_hop_us) =
            (ReductionOrder::by_nodes(*ranks, nodes), machine.least_hop_us());
        let (traces, models, summaries) = Default::default();
        Ok(Self { machine, least_hop_us, by_nodes, traces, models, summaries })
    }
}

/// A candidate while the selection works on it.
pub(crate) struct Entry<'a> {
    pub eligible: &'a EligibleAlgorithm,
    pub recipe: Recipe,
    /// The recipe's position in the list of its algorithm's recipes.
    pub position: usize,
    /// The limits within which the algorithm was expanded.
    pub limits: TraceLimits,
    /// The size of the algorithm's trace, or the limit that it exceeds.
    pub size: Result<usize, Exceeded>,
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
    /// The schedules that have been compiled for this call.
    pub schedules: Schedules,
    /// Whether the chosen candidate gives up the blocks that gain little.
    pub saves_blocks: bool,
}

impl<'a> Evaluator<'a> {
    pub fn new(cache: &'a MachineCache, query: &'a Query<'a>) -> Self {
        Self { cache, query, schedules: Schedules::default(), saves_blocks: true }
    }

    /// Creates the entry for a recipe, with either a rough estimate or the reason why it is ruled
    /// out.
    pub fn new_entry(
        &self,
        eligible: &'a EligibleAlgorithm,
        (position, recipe): (usize, Recipe),
        limits: TraceLimits,
    ) -> Entry<'a> {
        let (query, size) = (self.query, self.trace_size(eligible, &recipe, limits));
        let summary = size.clone().and_then(|size| {
            size.map_err(|exceeded| self.refusal(exceeded, limits))?;
            self.summary(eligible, &recipe, limits)
        });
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
        let (size, summary) = (size.unwrap_or(Ok(0)), summary.ok());
        let mut entry = Entry { eligible, recipe, position, limits, size, summary, verdict };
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

    /// Expands an algorithm, and returns the size of its trace or the limit that the trace exceeds.
    pub fn trace_size(
        &self,
        EligibleAlgorithm { algorithm, .. }: &EligibleAlgorithm,
        recipe: &Recipe,
        limits: TraceLimits,
    ) -> Result<Result<usize, Exceeded>, Error> {
        algorithm.check_choices(self.query.tuning.protocol, self.query.tuning.direction)?;
        self.cache.traces.size(algorithm, &self.modelled_recipe(recipe), limits)
    }

    fn refusal(&self, exceeded: Exceeded, TraceLimits { chunks, hops, .. }: TraceLimits) -> Error {
        let (chunks, hops) = (chunks.unwrap_or_default(), hops.unwrap_or_default());
        Error::Usage(match exceeded {
            Exceeded::Chunks => format!("it is too large to try: it moves over {chunks} chunks"),
            Exceeded::Sources => "a reduction has more sources than a kernel can take".into(),
            Exceeded::Hops => {
                let least_us = f64::from(hops) * self.cache.least_hop_us;
                format!("its data makes over {hops} hops, which take over {least_us:.0} us")
            }
        })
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

    fn model(
        &self,
        eligible: &EligibleAlgorithm,
        recipe: &Recipe,
        limits: TraceLimits,
    ) -> Result<Arc<Model>, Error> {
        let (recipe, switching) = (self.modelled_recipe(recipe), candidates::switching(self.query));
        self.cache.models.get((recipe.clone(), switching), || {
            let subject = (&eligible.algorithm, &recipe);
            let verified = self.cache.traces.compile(subject, limits, &self.schedules)?;
            Model::new(&verified, &self.cache.machine, switching).map(Arc::new).map_err(refused)
        })
    }

    fn summary(
        &self,
        eligible: &EligibleAlgorithm,
        recipe: &Recipe,
        trace_limits: TraceLimits,
    ) -> Result<ScheduleSummary, Error> {
        let limits = Limits { slice_bytes: None, ..candidates::limits(self.query) };
        let key = (self.modelled_recipe(recipe), candidates::switching(self.query), limits);
        self.cache.summaries.get(key, || {
            let model = self.model(eligible, recipe, trace_limits)?;
            let RankProgram { reduction_order: order, copies, widest, scratch, .. } =
                model.program();
            Ok(ScheduleSummary {
                rough: model.rough(limits).map_err(refused)?,
                lanes: *widest,
                statements: model.statements(),
                is_invariant: order
                    .as_ref()
                    .is_ok_and(|it| it.is_empty() || *it == self.cache.by_nodes),
                only_copies: copies.is_some(),
                has_flags: scratch.slots_of(Area::Packets) + scratch.slots_of(Area::Lines) > 0,
                asks_for_switch: model.asks_for_switch(),
                steps: model.steps(),
            })
        })
    }

    /// Simulates an entry with its best launch, and checks that the runtime would accept it.
    pub fn simulate(&self, entry: &Entry) -> Result<Verdict, Error> {
        let (query, model) = (self.query, self.model(entry.eligible, &entry.recipe, entry.limits)?);
        let estimate =
            model.best_launch(query.bytes, candidates::limits(query)).map_err(refused)?;
        let choice = candidates::choice(query, entry.recipe.clone(), estimate.launch);
        query.check(model.program(), &choice)?;
        Ok(Verdict::Simulated(estimate, model.bottleneck(&estimate).0))
    }

    /// Gives a simulated entry the fewest blocks with which it keeps to `time_limit`.
    pub fn reduce_blocks(&self, entry: &mut Entry, time_limit: impl Fn(&Estimate) -> f64) {
        if self.saves_blocks
            && let (Verdict::Simulated(fastest, _), Ok(model)) =
                (&entry.verdict, self.model(entry.eligible, &entry.recipe, entry.limits))
        {
            let call = (self.query.bytes, candidates::limits(self.query));
            let estimate = model.with_fewest_blocks(call, *fastest, time_limit(fastest));
            entry.verdict = Verdict::Simulated(estimate, model.bottleneck(&estimate).0);
        }
    }
}
