//! The entry point for programs: a [`Library`] collects algorithms and files, and creates the
//! communicators that use them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hocket_kernels::Cache;
use hocket_runtime::bundle::Compiler;
use hocket_runtime::{Choice, Group, Launcher, Programs, Query, Recipe};

use crate::files::{self, Files};
use crate::jit::JustInTime;
use crate::record::Recorder;
use crate::selection::Candidate;
use crate::stored::StoredOrCompiled;
use crate::{Algorithm, Communicator, Config, Error, Rank, UniqueId};

/// Returns `$HOCKET_CACHE`, or else Hocket's folder in the user's cache folder.
pub fn cache_folder() -> Option<PathBuf> {
    let folder = std::env::var_os("HOCKET_CACHE").map(PathBuf::from);
    folder.or_else(|| Some(dirs::cache_dir()?.join("hocket")))
}

/// The algorithms that communicators can run: the built-in ones, and any that are added.
#[derive(Clone, Debug)]
pub struct Library {
    added: HashMap<String, Algorithm>,
    cache: Option<Cache>,
    files: Files,
}

impl Default for Library {
    fn default() -> Self {
        Self::new()
    }
}

impl Library {
    /// Creates a library of the built-in algorithms, configured by the environment.
    ///
    /// Kernels are cached in `$HOCKET_CACHE`, or else in the user's cache folder. The library uses
    /// the files that `$HOCKET_ALGORITHMS`, `$HOCKET_TABLE` and `$HOCKET_BUNDLE` name, and records
    /// its calls in `$HOCKET_RECORD`. If one of these files cannot be used, the error is reported
    /// when a communicator is set up.
    pub fn new() -> Self {
        Self {
            added: HashMap::new(),
            cache: cache_folder().map(Cache),
            files: Files::from_environment(),
        }
    }

    /// Adds an algorithm. A call can ask for the algorithm by name, even if a built-in algorithm
    /// has the same name. For calls that name no algorithm, the selection considers it beside the
    /// built-in ones.
    #[must_use]
    pub fn with(mut self, algorithm: Algorithm) -> Self {
        self.added.insert(algorithm.name().into(), algorithm);
        self
    }

    /// Finds the algorithm that a call of this name asks for.
    pub fn algorithm(&self, name: &str) -> Result<Algorithm, Error> {
        self.just_in_time().algorithm(name, false)
    }

    /// Chooses how to run calls by a selection table, such as `hocket tune` writes. All ranks must
    /// use the same table.
    pub fn with_table(mut self, path: impl AsRef<Path>) -> Result<Self, Error> {
        self.files.table = Some(Ok(files::open_table(path.as_ref())?));
        Ok(self)
    }

    /// Takes choices, schedules and kernels from a bundle, and compiles only what the bundle lacks.
    /// All ranks must use the same bundle.
    pub fn with_bundle(mut self, path: impl AsRef<Path>) -> Result<Self, Error> {
        self.files.bundle = Some(Ok(files::open_bundle(path.as_ref())?));
        Ok(self)
    }

    /// Records each kind of call in a file, just as setting `$HOCKET_RECORD` does.
    pub fn with_record(mut self, path: impl AsRef<Path>) -> Result<Self, Error> {
        self.files.record = Some(Ok(Arc::new(Recorder::open(path.as_ref())?)));
        Ok(self)
    }

    /// Drops the table, the bundle, the record and the files of `$HOCKET_ALGORITHMS`.
    #[must_use]
    pub fn without_files(self) -> Self {
        Self { files: Files::default(), ..self }
    }

    /// Explains how a call would be run. Returns the candidates that the default selection
    /// compared, with the chosen one first. Also returns the choice of the table or the bundle, if
    /// that choice differs.
    pub fn explain(&self, query: &Query) -> Result<(Vec<Candidate>, Option<Choice>), Error> {
        self.files.check()?;
        let compiler = self.just_in_time();
        let candidates = compiler.explain(query)?;
        if self.files.table.is_none() && self.files.bundle.is_none() {
            return Ok((candidates, None));
        }
        let programs =
            StoredOrCompiled::new(Files { record: None, ..self.files.clone() }, compiler);
        let stored = programs.admit(query.hardware).and_then(|()| programs.select(query))?;
        let stored = Some(stored).filter(|it| *it != candidates[0].choice);
        Ok((candidates, stored))
    }

    /// Returns the candidates that the default selection compares for a call, with its choice
    /// first. Unlike [`Self::explain`], this simulates only those that could be the fastest, and
    /// each has its fastest launch.
    pub fn compare(&self, query: &Query) -> Result<Vec<Candidate>, Error> {
        self.just_in_time().compare(query)
    }

    /// Returns how a call would be run, and the algorithm that this choice names.
    pub fn choose(&self, query: &Query) -> Result<(Choice, Algorithm), Error> {
        let files = Files { record: None, ..self.files.clone() };
        let programs = StoredOrCompiled::new(files, self.just_in_time());
        let choice = programs.admit(query.hardware).and_then(|()| programs.select(query))?;
        let Recipe { algorithm, is_built_in, .. } = &choice.recipe;
        let algorithm = self.just_in_time().algorithm(algorithm, *is_built_in)?;
        Ok((choice, algorithm))
    }

    /// Whether a call would run from the library's bundle, without being compiled.
    pub fn is_precompiled(&self, query: &Query) -> Result<bool, Error> {
        self.files.check()?;
        let files = Files { record: None, ..self.files.clone() };
        match files.bundle {
            Some(_) => StoredOrCompiled::new(files, self.just_in_time()).is_precompiled(query),
            None => Ok(false),
        }
    }

    /// Creates all ranks of a communicator in this process.
    pub fn communicators(&self, ranks: u32, config: &Config) -> Result<Vec<Communicator>, Error> {
        Communicator::local(ranks, config, self.programs())
    }

    /// Creates one rank of a communicator. The other ranks join by passing the same `id`.
    pub fn join(
        &self,
        id: UniqueId,
        rank: Rank,
        ranks: u32,
        config: &Config,
    ) -> Result<Communicator, Error> {
        Communicator::join(
            Group::join(id, rank, ranks, &config.options())?,
            config,
            self.programs(),
        )
    }

    /// Creates this process's rank in a job that `mpirun`, `srun` or `torchrun` started. Returns
    /// `None` if no launcher started the process.
    pub fn join_launched(&self, config: &Config) -> Result<Option<Communicator>, Error> {
        let Some(launcher) = Launcher::detect()? else { return Ok(None) };
        let group = Group::from_launcher(&launcher, &config.options())?;
        Communicator::join(group, config, self.programs()).map(Some)
    }

    /// Returns the object that a communicator asks for choices, rank programs and kernels.
    pub fn programs(&self) -> Arc<dyn Programs> {
        self.compiler()
    }

    /// Returns an object like that of [`Library::programs`], which can also supply the schedules
    /// and kernels for a new bundle.
    pub fn compiler(&self) -> Arc<dyn Compiler> {
        Arc::new(StoredOrCompiled::new(self.files.clone(), self.just_in_time()))
    }

    /// Creates a compiler for the library's algorithms. One that was added by [`Library::with`]
    /// takes precedence over a file's algorithm of the same name.
    fn just_in_time(&self) -> JustInTime {
        let mut added = self.added.clone();
        for (name, algorithm) in self.files.added().into_iter().flat_map(|it| &it.algorithms) {
            added.entry(name.clone()).or_insert_with(|| algorithm.clone());
        }
        JustInTime::new(added, self.cache.clone())
    }
}
