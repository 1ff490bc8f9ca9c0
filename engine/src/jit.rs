//! The just-in-time compiler. When a call is first made, it selects an algorithm, compiles and
//! verifies the schedule, and generates the kernel. Each result is cached for later calls.

use std::collections::HashMap;
use std::sync::Arc;

use hocket_kernels::{Cache, HostKernel, Processor};
use hocket_plan::abi::{HostCode, KernelSpec, RankProgram};
use hocket_plan::{
    Capability, Collective, Lengths, Part, Preamble, Rank, ReductionOrder, Verified,
};
use hocket_runtime::{Choice, Hardware, Programs, Query, Recipe};

use crate::memo::Memo;
use crate::selection::{Candidate, EligibleAlgorithm, Schedules, Selector};
use crate::{Algorithm, Error, registry, table};

/// Compiles what calls need, without consulting any table or bundle.
pub(crate) struct JustInTime {
    /// The user's algorithms, by name.
    added: HashMap<String, Algorithm>,
    /// The folder in which kernels are kept between processes.
    cache: Option<Cache>,
    selector: Selector,
    schedules: Schedules,
    ptx: Memo<(KernelSpec, Capability), Vec<u8>>,
    /// The CPU kernels that have been linked into this process.
    linked: Memo<KernelSpec, Arc<HostKernel>>,
}

/// Converts an error of the kernel generator to this crate's error.
pub(crate) fn generator_failed(error: hocket_kernels::Error) -> Error {
    match error {
        hocket_kernels::Error::Unsupported(_) => Error::Usage(error.to_string()),
        hocket_kernels::Error::Llvm(_) => Error::System(error.to_string()),
    }
}

impl JustInTime {
    pub fn new(added: HashMap<String, Algorithm>, cache: Option<Cache>) -> Self {
        let (schedules, ptx, linked) = Default::default();
        Self { added, cache, selector: Selector::default(), schedules, ptx, linked }
    }

    /// Returns every candidate that the selection considers for a call, with the chosen one first.
    pub fn explain(&self, query: &Query) -> Result<Vec<Candidate>, Error> {
        self.selector.explain(query, &self.eligible_algorithms(query)?)
    }

    pub fn compare(&self, query: &Query) -> Result<Vec<Candidate>, Error> {
        self.selector.compare(query, &self.eligible_algorithms(query)?)
    }

    /// Returns the algorithm that a call names. If the call names none, or names a collective with
    /// a signature, returns all algorithms that compute its collective.
    fn eligible_algorithms(&self, query: &Query) -> Result<Vec<EligibleAlgorithm>, Error> {
        let added = self.added.values().map(|it| (it.clone(), false));
        let all = Algorithm::built_in().map(|it| (it, true)).chain(added);
        let eligible = |(algorithm, is_built_in): (Algorithm, bool)| EligibleAlgorithm {
            name: algorithm.name().into(),
            algorithm,
            is_built_in,
        };
        let Some(name) = query.algorithm else {
            let is_fit = |(it, _): &(Algorithm, bool)| it.kind() == query.kind && !it.is_lossy();
            return Ok(all.filter(is_fit).map(eligible).collect());
        };
        let (named, target) = (self.algorithm(name, false)?, query.hardware.target());
        named.check_choices(query.tuning.protocol, query.tuning.direction)?;
        // An invariant call must get the definition's bits, whichever algorithm suits its size.
        let bits = |it: &Algorithm| Some(it.compile(&target).ok()?.precision()?.bits);
        let is_fit = |(other, _): &(Algorithm, bool)| {
            other.implements(&named, &target)
                && (query.reduction_order.is_none() || bits(other) == bits(&named))
        };
        let others: Vec<_> = all.filter(is_fit).map(eligible).collect();
        let own = EligibleAlgorithm { algorithm: named, name: name.into(), is_built_in: false };
        Ok([own].into_iter().chain(others).collect())
    }

    /// Returns a recipe's schedule without adding it to the cache. A bundle needs hundreds of
    /// schedules, which would take too much memory to keep.
    pub fn verified_uncached(&self, recipe: &Recipe) -> Result<Arc<Verified>, Error> {
        self.schedules.known(recipe).unwrap_or_else(|| self.compile(recipe))
    }

    fn compile(&self, recipe: &Recipe) -> Result<Arc<Verified>, Error> {
        self.algorithm(&recipe.algorithm, recipe.is_built_in)?.compile(&recipe.target)
    }

    /// Returns a recipe's schedule, and caches it.
    fn verified(&self, recipe: &Recipe) -> Result<Arc<Verified>, Error> {
        self.schedules.get(recipe.clone(), || self.compile(recipe))
    }

    /// Whether the user added an algorithm with this name. Any settings in the name are ignored.
    pub fn has_added(&self, name: &str) -> bool {
        self.added(table::split_name(name).0).is_some()
    }

    fn added(&self, name: &str) -> Option<Algorithm> {
        self.added.get(name).cloned().or_else(|| registry::find(name))
    }

    /// Finds an algorithm by its name, which may include settings as in `name(a=1)`. The user's
    /// algorithms take precedence unless `is_built_in` is set.
    pub fn algorithm(&self, name: &str, is_built_in: bool) -> Result<Algorithm, Error> {
        let (name, settings) = table::split_name(name);
        let added = self.added(name).filter(|_| !is_built_in);
        let found =
            added.or_else(|| Algorithm::built_in().find(|algorithm| algorithm.name() == name));
        let missing = || Error::Usage(format!("the library has no algorithm named `{name}`"));
        settings
            .iter()
            .try_fold(found.ok_or_else(missing)?, |it, (name, value)| it.set(name, value))
    }

    /// Generates the code of a kernel, or reads it from the cache folder.
    pub fn code(&self, spec: &KernelSpec, processor: Processor) -> Result<Vec<u8>, Error> {
        let code = match &self.cache {
            Some(cache) => cache.code(spec, processor),
            None => hocket_kernels::code(spec, processor),
        };
        code.map_err(generator_failed)
    }
}

impl Programs for JustInTime {
    fn collective(
        &self,
        algorithm: &str,
        hardware: &Hardware,
        root: Rank,
    ) -> Result<Collective, Error> {
        let mut target = hardware.target();
        target.root = root;
        self.algorithm(algorithm, false)?.collective(&target)
    }

    fn select(&self, query: &Query) -> Result<Choice, Error> {
        self.selector.select(query, &self.eligible_algorithms(query)?, &self.schedules)
    }

    fn program(
        &self,
        recipe: &Recipe,
        rank: Rank,
        _: Option<&ReductionOrder>,
        lengths: Lengths,
    ) -> Result<RankProgram, Error> {
        let verified = self.verified(recipe)?;
        let part = Part::for_lengths(&verified, rank, lengths).map_err(Error::Usage)?;
        RankProgram::encode(&Preamble::new(&verified), &part)
            .map_err(|error| Error::Usage(error.to_string()))
    }

    fn gpu_kernel(&self, spec: &KernelSpec, capability: Capability) -> Result<Vec<u8>, Error> {
        self.ptx.get((spec.clone(), capability), || self.code(spec, Processor::Gpu(capability)))
    }

    fn host_kernel(&self, spec: &KernelSpec) -> Result<Arc<dyn HostCode>, Error> {
        let link = || {
            HostKernel::link(&self.code(spec, Processor::Host)?)
                .map(Arc::new)
                .map_err(generator_failed)
        };
        Ok(self.linked.get(spec.clone(), link)?)
    }
}
