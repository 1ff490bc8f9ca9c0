//! Answers a communicator's requests from a table or a bundle where possible, and passes all other
//! requests to the just-in-time compiler.
//!
//! The choice for a call comes from the first of these sources that covers the call: the library's
//! table, the bundle's choices, the table inside the bundle, and the default selection. The
//! schedule and the kernel come from the bundle if it has them.

use std::sync::Arc;

use hocket_kernels::{HostKernel, Processor};
use hocket_plan::abi::{HostCode, KernelSpec, RankProgram};
use hocket_plan::table::{Pick, Row, Table};
use hocket_plan::{Capability, Collective, Kind, Lengths, Rank, ReductionOrder, Verified};
use hocket_runtime::bundle::{Compiler, Platform};
use hocket_runtime::{Bundle, Choice, Hardware, Programs, Query, Recipe, StoredFile};
use itertools::chain;

use crate::files::Files;
use crate::jit::{JustInTime, generator_failed};
use crate::memo::Memo;
use crate::{Error, table};

/// The source of choices, rank programs and kernels that a library gives to its communicators.
pub(crate) struct StoredOrCompiled {
    files: Files,
    compiler: JustInTime,
    /// The bundle's CPU kernels that have been linked into this process.
    linked: Memo<KernelSpec, Arc<dyn HostCode>>,
}

impl StoredOrCompiled {
    pub fn new(files: Files, compiler: JustInTime) -> Self {
        Self { files, compiler, linked: Memo::default() }
    }

    /// Reads a value from the bundle, or calls `compile` if the bundle lacks the value.
    ///
    /// The bundle is skipped for an algorithm that was added to the library, because the bundle's
    /// algorithm of that name may come from an older version of the source.
    fn stored_or<T>(
        &self,
        algorithm: Option<&str>,
        read: impl FnOnce(&Bundle) -> Result<T, Error>,
        compile: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let is_hidden = algorithm.is_some_and(|name| self.compiler.has_added(name));
        let has_source = || algorithm.is_none_or(|it| self.compiler.algorithm(it, false).is_ok());
        match self.files.bundle().filter(|_| !is_hidden).map(|(bundle, _)| read(bundle)) {
            Some(Err(Error::Uncovered(why))) if has_source() => {
                tracing::info!("compiling on the spot, as {why}");
                compile()
            }
            outcome => outcome.unwrap_or_else(compile),
        }
    }

    /// Whether a call's choice and its schedule both come from the bundle.
    pub fn is_precompiled(&self, query: &Query) -> Result<bool, Error> {
        let choice = self.select(query)?;
        let own = (!choice.recipe.is_built_in).then_some(&*choice.recipe.algorithm);
        self.stored_or(own, |bundle| Ok(bundle.select(query)? == choice), || Ok(false))
    }

    /// Chooses by the first row of a table that fits the call, if any does. A row does not fit if
    /// its algorithm is fixed to a different root.
    fn by_table(&self, table: &Table, query: &Query) -> Option<Result<Choice, Error>> {
        let has_other_root = |pick: &Pick| {
            let algorithm = self.compiler.algorithm(pick.algorithm.as_ref()?, false).ok()?;
            let (own, kind) = (algorithm.fixed_collective()?, algorithm.kind()?);
            Some(*own != Collective::standard(kind, own.ranks, query.root))
        };
        let mut picks = table::picks(table, query);
        picks.find(|pick| has_other_root(pick) != Some(true)).map(|pick| self.follow(pick, query))
    }

    /// Checks a row that chooses an algorithm for something other than a standard collective. That
    /// has to be the algorithm's own collective, with a signature. A job that lacks the algorithm
    /// may still use the table's other rows.
    fn check_new_collective(
        &self,
        Row { when, run }: &Row,
        hardware: &Hardware,
    ) -> Result<(), Error> {
        let Some(name) = run.algorithm.as_ref().filter(|_| when.call.parse::<Kind>().is_err())
        else {
            return Ok(());
        };
        match self.compiler.collective(&table::full_name(name, &run.set), hardware, Rank(0)) {
            Ok(own) if own.name() != when.call || own.signature().is_none() => {
                Err(Error::Usage(format!(
                    "the table runs `{}` by {name}, but that is not a standard collective, nor one \
                     with a signature that {name} computes",
                    when.call
                )))
            }
            _ => Ok(()),
        }
    }

    /// Applies a table row's pick to a call, and lets the default selection decide what the pick
    /// leaves open.
    fn follow(&self, pick: &Pick, query: &Query) -> Result<Choice, Error> {
        let name = pick.algorithm.as_deref().map(|name| table::full_name(name, &pick.set));
        if let (Some(name), Some(kind)) = (&name, query.kind) {
            let refused = |cause| Error::Usage(format!("the table runs {kind} by {name}, {cause}"));
            let computed = self.compiler.collective(name, query.hardware, query.root);
            let computed = computed.map_err(|error| refused(format!("but {error}")))?;
            if computed.kind() != Some(kind) {
                return Err(refused(format!("which computes {}", computed.name())));
            }
        }
        let mut query = *query;
        query.tuning = query.tuning.over(pick, query.hardware);
        query.algorithm = name.as_deref().or(query.algorithm);
        self.compiler.select(&query)
    }
}

impl Programs for StoredOrCompiled {
    fn files(&self) -> Vec<StoredFile> {
        let bundle = self.files.bundle().into_iter().flat_map(|(bundle, _)| bundle.files());
        let table = self.files.table().map(|(_, file)| file.clone());
        chain!(bundle, table, self.files.added().map(|it| it.identity.clone())).collect()
    }

    fn admit(&self, hardware: &Hardware) -> Result<(), Error> {
        self.files.check()?;
        if let Some((table, file)) = self.files.table()
            && table::sections(table, hardware).next().is_none()
        {
            let shape = hardware.shape().node_sizes();
            tracing::info!("{} has nothing for {shape} on {}", file.name, hardware.name);
        }
        if let Some((table, _)) = self.files.table() {
            let mut rows = table::sections(table, hardware).flat_map(|section| &section.rows);
            rows.try_for_each(|row| self.check_new_collective(row, hardware))?;
        }
        self.stored_or(None, |bundle| bundle.admit(hardware), || Ok(()))
    }

    fn collective(&self, name: &str, hardware: &Hardware, root: Rank) -> Result<Collective, Error> {
        let compile = || self.compiler.collective(name, hardware, root);
        self.stored_or(Some(name), |bundle| bundle.collective(name, hardware, root), compile)
    }

    fn select(&self, query: &Query) -> Result<Choice, Error> {
        let bundled = self.files.bundle().and_then(|(_, table)| table.as_ref());
        let unbundled = || {
            let choice = bundled.and_then(|table| self.by_table(table, query));
            choice.unwrap_or_else(|| self.compiler.select(query))
        };
        // If the library's table is the one that the bundle was made with, the bundle is asked
        // instead. Its choices already follow that table, and may use algorithms that only the
        // bundle has.
        let own =
            self.files.table().map(|(table, _)| table).filter(|&table| Some(table) != bundled);
        let choice = own
            .and_then(|table| self.by_table(table, query))
            .unwrap_or_else(|| self.stored_or(query.algorithm, |it| it.select(query), unbundled))?;
        // Tables and bundles know nothing of the call's filter, so their choice may not be allowed.
        let filter = query.tuning.filter.filter(|_| query.algorithm.is_none());
        let is_allowed = filter.is_none_or(|filter| filter.allows(&choice.recipe.algorithm));
        let choice = if is_allowed { choice } else { self.compiler.select(query)? };
        if let Some(Ok(recorder)) = &self.files.record {
            recorder.record(query);
        }
        Ok(choice)
    }

    fn program(
        &self,
        recipe: &Recipe,
        rank: Rank,
        order: Option<&ReductionOrder>,
        lengths: Lengths,
    ) -> Result<RankProgram, Error> {
        let own = (!recipe.is_built_in).then_some(&*recipe.algorithm);
        let compile = || self.compiler.program(recipe, rank, order, lengths);
        self.stored_or(own, |bundle| bundle.program(recipe, rank, order, lengths), compile)
    }

    fn gpu_kernel(&self, spec: &KernelSpec, capability: Capability) -> Result<Vec<u8>, Error> {
        let compile = || self.compiler.gpu_kernel(spec, capability);
        self.stored_or(None, |bundle| bundle.gpu_kernel(spec, capability), compile)
    }

    fn host_kernel(&self, spec: &KernelSpec) -> Result<Arc<dyn HostCode>, Error> {
        let link = |bundle: &Bundle| {
            self.linked.get(spec.clone(), || {
                let object = bundle.host_object(spec, &Processor::Host.description())?;
                Ok(Arc::new(HostKernel::link(&object).map_err(generator_failed)?))
            })
        };
        self.stored_or(None, link, || self.compiler.host_kernel(spec))
    }
}

impl Compiler for StoredOrCompiled {
    fn schedule(&self, recipe: &Recipe) -> Result<Arc<Verified>, Error> {
        self.compiler.verified_uncached(recipe)
    }

    fn kernel(&self, spec: &KernelSpec, platform: &Platform) -> Result<Vec<u8>, Error> {
        match *platform {
            Platform::Gpu(capability) => self.compiler.code(spec, Processor::Gpu(capability)),
            Platform::Host(_) => self.compiler.code(spec, Processor::Host),
        }
    }

    fn host(&self) -> Platform {
        Platform::Host(Processor::Host.description())
    }
}
