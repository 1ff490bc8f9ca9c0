//! The plans that a communicator has made, by the keys of their calls.

use hocket_plan::abi::{CollectiveLaunch, Segment, Tensor, TypedWork, Work};
use hocket_plan::{Engine, Kind, Protocol};
use rustc_hash::{FxHashMap, FxHashSet};

use super::algorithms::NamedAlgorithms;
use super::choosing::choose;
use super::error::PlanError;
use super::fusion::{self, Fusible, FusionKey};
use super::key::CallKey;
use super::loader::{LoadedPrograms, Loader};
use super::operands::Operands;
use super::plan::Plan;
use super::request::Request;
use crate::calls::{Call, Defaults, Subject};
use crate::error::Error;
use crate::programs::{Choice, Objection, Unsuitable};
use crate::resources::Resources;
use crate::tuning::Tuning;

/// A position in a [`PlanCache`].
#[derive(Clone, Copy, Default)]
pub struct PlanId(usize);

/// What to do with a call whose plan is not in the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnMiss {
    /// Make the plan, which may mean waiting for the compiler.
    Compile,
    /// Return at once, with no plan.
    Return,
}

/// The outcome of [`PlanCache::fuse`].
#[expect(clippy::large_enum_variant, reason = "it is only returned, and a group must not allocate")]
pub enum Fused {
    Launch(PlanId, Work),
    /// The calls have to run one by one.
    Impossible,
    NoPlanYet,
}

#[derive(Default)]
pub struct PlanCache {
    plans: Vec<Plan>,
    by_key: FxHashMap<CallKey, PlanId>,
    /// The plan of the latest call. Comparing a key with this plan's is quicker than hashing it.
    latest: PlanId,
    /// The keys of fused calls for which there can be no plan.
    unfused: FxHashSet<CallKey>,
    algorithms: NamedAlgorithms,
    loader: Loader,
    /// The tensors in the lists of the latest call that has a signature. Such a call is never part
    /// of a group, so it starts before the next one is prepared.
    pub tensors: Vec<Tensor>,
}

impl PlanCache {
    /// Checks a call, finds its plan, and writes its kernel parameters to `work`. The result is
    /// `None` only if there is no plan yet and `on_miss` says to return.
    #[inline]
    pub fn prepare(
        &mut self,
        resources: &Resources,
        request: Request,
        on_miss: OnMiss,
        work: &mut CollectiveLaunch,
    ) -> Result<Option<PlanId>, Error> {
        let Some((id, operands)) =
            self.find_or_fall_back(resources, request, on_miss, &mut work.typed)?
        else {
            return Ok(None);
        };
        self.plans[id.0].fill(resources, request.call, &operands, work)?;
        Ok(Some(id))
    }

    /// Checks a call, and returns what fusing it needs, unless it cannot be fused.
    #[inline]
    pub fn fusible(
        &mut self,
        resources: &Resources,
        request: Request,
    ) -> Option<(FusionKey, Fusible)> {
        let lists = (&mut TypedWork::default(), &mut self.tensors);
        let (key, operands) =
            CallKey::of_call(resources, &mut self.algorithms, request, lists).ok()?;
        Fusible::new(resources, key, &operands)
    }

    /// Finds the plan for calls with one fusion key, and adds their segments to `segments`.
    pub fn fuse(
        &mut self,
        resources: &Resources,
        (key, calls): (FusionKey, &[Fusible]),
        on_miss: OnMiss,
        segments: &mut Vec<Segment>,
    ) -> Result<Fused, Error> {
        let Some((key, most_blocks)) = fusion::plan_key(resources, key, calls) else {
            return Ok(Fused::Impossible);
        };
        if self.unfused.contains(&key) {
            return Ok(Fused::Impossible);
        }
        let id = match self.find_key(resources, key, on_miss) {
            Ok(Some(id)) => id,
            Ok(None) => return Ok(Fused::NoPlanYet),
            Err(PlanError::Failed(error)) => return Err(error),
            Err(PlanError::Unsuitable(why)) => {
                tracing::debug!("calls are not fused: {why}");
                self.unfused.insert(key);
                return Ok(Fused::Impossible);
            }
        };
        let (plan, first) = (&self.plans[id.0], segments.len());
        let program = &plan.loaded().program;
        segments.extend(calls.iter().map(|it| Segment::new(program, it.addresses, it.part_bytes)));
        let work = plan.fuse(resources, &segments[first..], most_blocks);
        Ok(work.map_or(Fused::Impossible, |work| Fused::Launch(id, work)))
    }

    /// How a call would be run. This makes the call's plan if there is none.
    pub fn choice(&mut self, resources: &Resources, request: Request) -> Result<&Choice, Error> {
        let found =
            self.find_or_fall_back(resources, request, OnMiss::Compile, &mut TypedWork::default())?;
        Ok(self[found.expect("a missing plan is made").0].choice())
    }

    /// The standard collective that a call computes, if it computes one.
    pub fn kind_of(
        &mut self,
        resources: &Resources,
        defaults: &Defaults,
        call: &Call,
    ) -> Result<Option<Kind>, Error> {
        Ok(match call.subject {
            Subject::Standard(kind) | Subject::StandardBy { kind, .. } => Some(kind),
            Subject::Algorithm(_) => {
                let id = self.algorithms.of_call(resources, defaults, call)?;
                id.and_then(|id| self.algorithms[id].collective.kind())
            }
        })
    }

    pub fn programs(&self) -> &LoadedPrograms {
        &self.loader.programs
    }

    /// Gives all later plans a kernel that can record a timeline.
    pub fn time_all(&mut self) {
        self.loader.times_all = true;
    }

    #[inline]
    fn find_or_fall_back<'v>(
        &mut self,
        resources: &Resources,
        request: Request<'_, 'v>,
        on_miss: OnMiss,
        typed: &mut TypedWork,
    ) -> Result<Option<(PlanId, Operands<'v>)>, PlanError> {
        let outcome = self.find(resources, request, on_miss, typed);
        if let Err(PlanError::Unsuitable(why)) = &outcome
            && let Some(call) = &request.call.fallback()
        {
            tracing::debug!("the preferred algorithm is passed over: {why}");
            return self.find(resources, Request { call, ..request }, on_miss, typed);
        }
        outcome
    }

    #[inline]
    fn find<'v>(
        &mut self,
        resources: &Resources,
        request: Request<'_, 'v>,
        on_miss: OnMiss,
        typed: &mut TypedWork,
    ) -> Result<Option<(PlanId, Operands<'v>)>, PlanError> {
        let (key, operands) =
            CallKey::of_call(resources, &mut self.algorithms, request, (typed, &mut self.tensors))?;
        let mut found = self.find_key(resources, key, on_miss)?;
        // The selection does not know the length of a row, and flags have little scratch.
        if let Some(id) = found.filter(|_| operands.row > 0 && key.tuning.protocol.is_none())
            && self.plans[id.0].lacks_room_for_row(resources, &operands)
        {
            let tuning = Tuning { protocol: Some(Protocol::Bulk), ..key.tuning };
            found = self.find_key(resources, CallKey { tuning, ..key }, on_miss)?;
        }
        Ok(found.map(|id| (id, operands)))
    }

    #[inline]
    fn find_key(
        &mut self,
        resources: &Resources,
        key: CallKey,
        on_miss: OnMiss,
    ) -> Result<Option<PlanId>, PlanError> {
        if self.plans.get(self.latest.0).is_none_or(|latest| *latest.key() != key) {
            self.latest = match (self.by_key.get(&key), on_miss) {
                (Some(&id), _) => id,
                (None, OnMiss::Compile) => self.add(resources, key)?,
                (None, OnMiss::Return) => return Ok(None),
            };
        }
        Ok(Some(self.latest))
    }

    #[cold]
    fn add(&mut self, resources: &Resources, key: CallKey) -> Result<PlanId, PlanError> {
        let algorithm = key.algorithm.map(|id| &self.algorithms[id]);
        let chosen = choose(resources, &self.loader, &key, algorithm);
        if let Err(PlanError::Failed(error)) = &chosen {
            resources.report_damage(error);
        }
        let (choice, program) = chosen?;
        if key.is_fused && (program.demands.is_some() || choice.engine == Engine::Copy) {
            let (name, objection) = (program.name, Objection::CannotBeFused);
            return Err(Unsuitable::Schedule { name, objection }.into());
        }
        let loaded = self.loader.load(resources, &key, &choice, program)?;
        tracing::info!(
            "rank {} of {}: {} of up to {} of {} runs {} ({}, {}, {} blocks)",
            resources.rank(),
            resources.hardware().ranks,
            loaded.program.collective.name(),
            bytesize::ByteSize(key.bytes),
            key.data_type,
            choice.recipe.algorithm,
            choice.recipe.target.protocol,
            choice.engine,
            choice.blocks,
        );
        let id = PlanId(self.plans.len());
        self.plans.push(Plan::new(key, loaded, choice));
        self.by_key.insert(key, id);
        Ok(id)
    }
}

impl std::ops::Index<PlanId> for PlanCache {
    type Output = Plan;

    fn index(&self, id: PlanId) -> &Plan {
        &self.plans[id.0]
    }
}
