//! The entry point of the selection, which caches the choice for each kind of call.

use std::sync::Arc;

use hocket_plan::{Element, Kind, Operator, Target};
use hocket_runtime::{Choice, Hardware, Query, Tuning};
use hocket_tuner::Switching;

use super::candidates::{self, Candidate, EligibleAlgorithm};
use super::evaluation::MachineCache;
use super::{Schedules, ranking};
use crate::Error;
use crate::memo::Memo;

/// The parts of a query that the choice depends on.
#[derive(PartialEq, Eq, Hash)]
struct ChoiceKey {
    /// The collective, and the algorithm if the call names one.
    subject: (Option<Kind>, Option<String>),
    target: Target,
    bytes: u64,
    /// What the switch does for the call, and whether the operator is a premultiplied sum.
    elements: (Switching, bool),
    /// Whether typed programs can run the call.
    has_call_type: bool,
    is_invariant: bool,
    tuning: Tuning,
    max_blocks: u32,
}

/// What the selector has cached for one [`Hardware`].
struct PerHardware {
    cache: MachineCache,
    choices: Memo<ChoiceKey, Choice>,
}

/// Chooses how to run calls, and remembers its choices.
#[derive(Default)]
pub(crate) struct Selector {
    by_hardware: Memo<Hardware, Arc<PerHardware>>,
}

impl Selector {
    fn cached(&self, hardware: &Hardware) -> Result<Arc<PerHardware>, Error> {
        self.by_hardware.get(hardware.clone(), || {
            let cache = MachineCache::new(hardware.clone())?;
            Ok(Arc::new(PerHardware { cache, choices: Memo::default() }))
        })
    }

    /// Returns every candidate that was considered for a call, with the chosen one first.
    pub fn explain(
        &self,
        query: &Query,
        algorithms: &[EligibleAlgorithm],
    ) -> Result<Vec<Candidate>, Error> {
        Ok(ranking::explained(&self.cached(query.hardware)?.cache, query, algorithms))
    }

    /// Does the same as [`Self::explain`], but simulates only what the choice needs.
    pub fn compare(
        &self,
        query: &Query,
        algorithms: &[EligibleAlgorithm],
    ) -> Result<Vec<Candidate>, Error> {
        let cache = &self.cached(query.hardware)?.cache;
        Ok(ranking::compared(cache, query, algorithms))
    }

    /// Chooses how to run a call. If no candidate can run the call, this returns the simplest one,
    /// and the runtime reports why it cannot run.
    pub fn select(
        &self,
        query: &Query,
        algorithms: &[EligibleAlgorithm],
        schedules: &Schedules,
    ) -> Result<Choice, Error> {
        let PerHardware { cache, choices } = &*self.cached(query.hardware)?;
        let key = ChoiceKey {
            subject: (query.kind, query.algorithm.map(String::from)),
            target: candidates::target(&cache.machine, query),
            bytes: query.bytes,
            elements: (candidates::switching(query), query.operator == Operator::PreMulSum),
            has_call_type: Element::CALL_TYPES.contains(&query.data_type),
            is_invariant: query.reduction_order.is_some(),
            tuning: query.tuning,
            max_blocks: query.max_blocks,
        };
        choices.get(key, || {
            let first = ranking::ranked(cache, query, algorithms, schedules).into_iter().next();
            first.map(|it| it.choice).ok_or(Error::Usage("no algorithm computes this".into()))
        })
    }
}
