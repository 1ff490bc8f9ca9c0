//! The crate's entry point: a collective on a topology, and the methods that find an algorithm for
//! it.

use hocket_plan::effort::pass;
use hocket_plan::{Collective, Definition, Kind};
use hocket_topology::{Bound, Topology};
use itertools::Itertools;

use crate::exact::{self, ExactLimits, Verdict};
use crate::fabric::Fabric;
use crate::forest::Forest;
use crate::phase::{Phase, is_shared, list_demands, phases};
use crate::translations::Translations;
use crate::{Budget, Error, Method, Solution, flows, program, search, shifts, trees};

/// The most chunks in a part.
const MAX_CHUNKS: u32 = 128;
/// The number of chunks is limited so that about this many chunks arrive at sinks in total. This
/// keeps the program small enough for the compiler.
const MAX_ARRIVALS: usize = 1 << 20;
/// A smaller limit for collectives such as alltoall, in which each chunk takes a path
/// of its own with several hops.
const MAX_ROUTED_ARRIVALS: usize = 1 << 16;
/// The most chunks in a problem that is too large for the other methods.
const MAX_SHIFTED_CHUNKS: u32 = 4;
/// The most lanes in a program. With more, each lane would get too few blocks.
const MAX_LANES: u32 = 16;
/// The numbers of chunks that the methods `flow` and `shifts` try.
const CHUNK_COUNTS: [u32; 9] = [1, 2, 3, 4, 6, 8, 12, 16, 24];
/// A solution with more chunks is kept only if it is faster by this fraction. The search stops once
/// a solution is within this fraction of the bound.
const MIN_GAIN: f64 = 0.01;

/// The problem of finding an algorithm for a collective on a topology.
pub struct Problem<'a> {
    collective: Collective,
    pub(crate) phases: Vec<Phase<'a>>,
    /// Why the phases' demands are not listed. Only [`Self::shifts`] works without them.
    too_large: Option<Error>,
    /// The machine's translations, if the collective has them too.
    translations: Option<Translations>,
    /// For each phase, the least possible microseconds per byte of a part, or zero if no bound is
    /// known.
    pub(crate) bounds: Vec<f64>,
    /// The bandwidth bound, if the collective has only one phase.
    bound: Option<Bound>,
    /// The collective's size divided by the size of one part in a phase.
    parts: f64,
    pub(crate) budget: Budget,
}

impl<'a> Problem<'a> {
    /// Creates a problem. `collective` must have the same number of ranks as the topology.
    pub fn new(
        topology: &'a Topology,
        collective: Collective,
        budget: Budget,
    ) -> Result<Self, Error> {
        if topology.ranks() < 2 {
            return Err(Error("one rank has nothing to send".into()));
        }
        let mut phases = phases(&collective, pass("finding routes", || Fabric::new(topology))?)?;
        let is_rootless = collective.kind().is_some_and(|kind| !kind.has_root());
        let translations = is_rootless.then(|| Translations::of(&phases[0].fabric)).flatten();
        let too_large = match list_demands(&collective, &mut phases) {
            Err(error) if translations.is_none() => return Err(error),
            outcome => outcome.err(),
        };
        let is_allreduce = collective.kind() == Some(Kind::AllReduce);
        let parts = f64::from(if is_allreduce { collective.ranks } else { collective.parts() });
        let each: Vec<_> = match collective.definition {
            Definition::Standard { kind, root } => {
                let halves = [Kind::ReduceScatter, Kind::AllGather];
                let kinds = if is_allreduce { &halves[..] } else { &[kind] };
                kinds.iter().map(|&kind| topology.bandwidth_bound(kind, root)).collect()
            }
            Definition::Custom(_) => vec![None],
        };
        let bounds = each.iter().map(|it| it.as_ref().map_or(0.0, |it| parts * it.time_us(1)));
        let (bounds, bound) = (bounds.collect(), each.into_iter().exactly_one().ok().flatten());
        Ok(Self { collective, phases, too_large, translations, bounds, bound, parts, budget })
    }

    /// The highest rate that any algorithm can reach, if that is known. An allreduce need not
    /// consist of a reduce-scatter and an allgather, so its bound is not derived from their bounds.
    pub fn bound(&self) -> Option<Bound> {
        match self.collective.definition {
            Definition::Standard { kind: kind @ Kind::AllReduce, root } => {
                self.phases[0].fabric.topology.bandwidth_bound(kind, root)
            }
            _ => self.bound.clone(),
        }
    }

    /// Whether every rank receives all of the data, or contributes to all of it. [`Self::trees`]
    /// and [`Self::search`] work only for such collectives.
    pub fn is_shared(&self) -> bool {
        is_shared(&self.collective)
    }

    /// Fails if the problem is too large for every method but [`Self::shifts`].
    pub fn check_size(&self) -> Result<(), Error> {
        self.too_large.clone().map_or(Ok(()), Err)
    }

    /// The most chunks that a solution can have.
    pub fn most_chunks(&self) -> u32 {
        if self.too_large.is_some() {
            return MAX_SHIFTED_CHUNKS;
        }
        let arrivals = self.phases.iter().flat_map(|phase| &phase.demands).map(|it| it.sinks.len());
        let most = if self.is_shared() { MAX_ARRIVALS } else { MAX_ROUTED_ARRIVALS };
        (most / arrivals.sum::<usize>().max(1)).clamp(1, MAX_CHUNKS as usize) as u32
    }

    /// Finds the highest rate by packing at most `most` spanning trees from each root. Returns
    /// `None` if the deadline passes first.
    pub fn trees(&self, most: u32) -> Option<Solution> {
        let (phases, bounds, budget) = (&self.phases, &self.bounds, &self.budget);
        let forests = pass("packing trees", || trees::find(phases, bounds, most, budget))?;
        Some(self.solution(Method::Trees, forests))
    }

    /// Searches greedily for an algorithm that is fast for a collective of `bytes` bytes.
    pub fn search(&self, chunks: u32, bytes: u64) -> Solution {
        let part = bytes as f64 / self.parts;
        let find = |(phase, bound)| search::find(phase, chunks, part, bound * part, &self.budget);
        let (forests, slots): (_, Vec<u32>) = pass("searching in time", || {
            self.phases.iter().zip(self.bounds.iter().copied()).map(find).unzip()
        });
        self.solution(Method::Search { slots: slots.iter().sum() }, forests)
    }

    /// Finds a high rate by multi-commodity flow, with this number of chunks in each part.
    pub fn flow(&self, chunks: u32) -> Solution {
        let find = |(phase, &bound)| flows::find(phase, chunks, bound, &self.budget);
        let forests = || self.phases.iter().zip(&self.bounds).map(find).collect();
        self.solution(Method::Flow, pass("balancing flows", forests))
    }

    /// Runs [`Self::flow`] with growing numbers of chunks, up to `most`. Returns the solutions that
    /// improve on the earlier ones, of which there is at least one.
    pub fn flows(&self, most: u32) -> Vec<Solution> {
        self.with_growing_chunks(most, |chunks| self.flow(chunks))
    }

    /// Routes one rank's data along shortest paths that every rank can use a shifted copy of. It
    /// tries growing numbers of chunks, up to `most`. The result is empty if the machine or the
    /// collective does not look the same from every rank.
    pub fn shifts(&self, most: u32) -> Vec<Solution> {
        let Some(translations) = &self.translations else { return Vec::new() };
        let find = if self.is_shared() { shifts::trees } else { shifts::paths };
        self.with_growing_chunks(most, |chunks| {
            let forests = self.phases.iter().map(|phase| find(translations, &phase.fabric, chunks));
            self.solution(Method::Shifts, forests.collect())
        })
    }

    fn with_growing_chunks(&self, most: u32, find: impl Fn(u32) -> Solution) -> Vec<Solution> {
        let mut solutions: Vec<Solution> = Vec::new();
        let counts = CHUNK_COUNTS.into_iter().filter(|&chunks| chunks < most);
        for chunks in counts.chain([most]).take(CHUNK_COUNTS.len()) {
            let next = find(chunks);
            let is_enough = self.is_near_bound(&next);
            let gains = |best: &Solution| next.us_per_byte < best.us_per_byte * (1.0 - MIN_GAIN);
            if is_enough || solutions.last().is_none_or(gains) {
                solutions.push(next);
            }
            if is_enough || self.budget.is_spent() {
                break;
            }
        }
        solutions
    }

    /// Whether a solution is within 1% of the bounds of the collective's phases.
    pub fn is_near_bound(&self, solution: &Solution) -> bool {
        solution.us_per_byte * self.parts * (1.0 - MIN_GAIN) <= self.bounds.iter().sum()
    }

    /// The smallest number of steps that is enough for each phase to reach all its sinks.
    pub fn fewest_steps(&self) -> u32 {
        self.phases.iter().map(exact::fewest_steps).fold(1, u32::max)
    }

    /// Uses the SAT solver to decide whether an algorithm exists within `limits`. For an allreduce,
    /// the limits apply to each of the two phases separately.
    pub fn exact(&self, limits: ExactLimits) -> Result<Verdict<Solution>, Error> {
        self.decide(limits, u32::MAX)
    }

    pub(crate) fn decide(
        &self,
        limits: ExactLimits,
        most_conflicts: u32,
    ) -> Result<Verdict<Solution>, Error> {
        let ExactLimits { chunks, steps, rounds } = limits;
        if steps == 0 || rounds < steps {
            return Err(Error("an algorithm has at least one step, and a round for each".into()));
        }
        let doing = format!("solving for {chunks} chunks, {steps} steps and {rounds} rounds");
        let mut forests = Vec::new();
        for (phase, &bound) in self.phases.iter().zip(&self.bounds) {
            let effort = (most_conflicts, &self.budget);
            match pass(&doing, || exact::decide(phase, limits, bound, effort))? {
                Verdict::Found(forest) => forests.push(forest),
                Verdict::Impossible => return Ok(Verdict::Impossible),
                Verdict::TimedOut => return Ok(Verdict::TimedOut),
            }
        }
        Ok(Verdict::Found(self.solution(Method::Exact, forests)))
    }

    fn solution(&self, method: Method, forests: Vec<Forest>) -> Solution {
        let mut loads = vec![0.0; self.phases[0].fabric.links()];
        for (phase, forest) in self.phases.iter().zip_eq(&forests) {
            forest.load(&phase.fabric, &mut loads);
        }
        let us_per_byte = loads.into_iter().fold(0.0, f64::max) / self.parts;
        let lanes = forests.iter().map(Forest::steps).sum::<u32>().clamp(1, MAX_LANES);
        Solution { method, us_per_byte, lanes, forests }
    }

    /// Writes a solution as a program. `name` must be a valid name in Hocket's language.
    pub fn program(&self, solution: &Solution, name: &str, description: &str) -> String {
        program::write(&self.collective, &self.phases, solution, (name, description))
    }
}
