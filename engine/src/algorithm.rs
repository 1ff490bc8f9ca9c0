//! Loads an algorithm from any kind of source, and compiles it to a verified schedule.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use hocket_compiler::msccl::Import;
use hocket_compiler::{Pass, transpose};
use hocket_dsl::{Diagnostics, Exceeded, Limits, Program, Request};
use hocket_files::Limit;
use hocket_plan::{
    Collective, Direction, Kind, MAX_CELLS, Protocol, Rank, Rejection, Schedule, Symmetry, Target,
    Trace, Verified, verify,
};
use itertools::Itertools;

use crate::Error;
use crate::rejections::explain;

const SCHEDULE: Limit = Limit { of: "a schedule", mebibytes: 1024 };

pub(crate) static BUILT_IN: LazyLock<Arc<Program>> = LazyLock::new(|| {
    Arc::new(Program::library(hocket_algorithms::files()).expect("the tests load the library"))
});

#[derive(Clone, Debug)]
enum Source {
    Program(hocket_dsl::Algorithm, Request),
    /// The backward pass of a program, with its name.
    Transposed(Box<Algorithm>, String),
    Compiled(Arc<Verified>),
    Imported(Arc<Import>),
}

/// A collective algorithm: a program in Hocket's language, a schedule that was compiled from such a
/// program, or an MSCCL file.
#[derive(Clone, Debug)]
pub struct Algorithm(Source);

pub(crate) fn diagnosed(diagnostics: Diagnostics) -> Error {
    // The code that prints an error adds this prefix itself.
    let text = diagnostics.to_string().trim_start_matches("error: ").to_string();
    if diagnostics.is_algorithms_fault() { Error::Algorithm(text) } else { Error::Usage(text) }
}

pub(crate) fn verified(schedule: Schedule) -> Result<Arc<Verified>, Error> {
    verify(schedule).map(Arc::new).map_err(|Rejection { findings }| {
        Error::Algorithm(findings.iter().map(|finding| &finding.message).join("\nerror: "))
    })
}

fn check_direction(target: &Target) -> Result<(), Error> {
    match target.direction == Some(Direction::Pull) && target.gaps().is_some() {
        true => Err(Error::Usage("data can only be pulled where all ranks are linked".into())),
        false => Ok(()),
    }
}

/// Returns a schedule with the lanes of every rank written out.
pub fn written_out(compiled: &Verified) -> Result<Arc<Verified>, Error> {
    let schedule = compiled.schedule();
    match schedule.size() * u64::from(schedule.symmetry.order()) {
        ..=MAX_CELLS => verified(schedule.restricted_to(Symmetry::default())),
        size => Err(Error::Usage(format!("all ranks together have {size} steps and moves"))),
    }
}

/// Checks that the target has a link between all ranks that the schedule connects. A compiled
/// schedule cannot be routed around a missing link.
fn check_links(verified: &Verified, target: &Target) -> Result<(), Error> {
    let Some(wiring) = target.gaps() else { return Ok(()) };
    for a in (0..target.ranks).map(Rank) {
        if let Some(b) =
            verified.peers(a).into_iter().find(|&b| !wiring.links(a, b) && !wiring.links(b, a))
        {
            let why = format!("this schedule joins ranks {a} and {b}, which have no link");
            return Err(Error::Usage(why));
        }
    }
    Ok(())
}

impl Algorithm {
    fn of(algorithm: Result<hocket_dsl::Algorithm, Diagnostics>) -> Result<Self, Error> {
        Ok(Self(Source::Program(algorithm.map_err(diagnosed)?, Request::default())))
    }

    /// Lists the built-in algorithms in the order of their names.
    pub fn built_in() -> impl Iterator<Item = Self> {
        BUILT_IN.algorithms().map(|algorithm| Self(Source::Program(algorithm, Request::default())))
    }

    /// Loads an algorithm. `name` is a built-in algorithm's name, a `.coll` file, `FILE.coll:NAME`,
    /// a compiled `.ron` schedule or an MSCCL `.xml` file. A `.coll` file without `:NAME` stands
    /// for the last algorithm in that file.
    pub fn load(name: &str) -> Result<Self, Error> {
        let has_extension = |path: &str, wanted| {
            Path::new(path).extension().is_some_and(|own| own.eq_ignore_ascii_case(wanted))
        };
        let file = |path| BUILT_IN.with_file(Path::new(path)).map(Arc::new);
        match name.rsplit_once(':').filter(|(path, _)| has_extension(path, "coll")) {
            Some((path, name)) => Self::of(file(path).and_then(|program| program.algorithm(name))),
            None if has_extension(name, "coll") => {
                Self::of(file(name).and_then(|program| program.main()))
            }
            None if has_extension(name, "ron") => Self::read_schedule(name),
            None if has_extension(name, "xml") => {
                Ok(Self(Source::Imported(Arc::new(crate::msccl::import(name)?))))
            }
            None if name.contains(['.', '/']) => Err(Error::Usage(format!(
                "{name} is not a .coll program, a .ron schedule or MSCCL .xml"
            ))),
            None => Self::of(BUILT_IN.algorithm(name)),
        }
    }

    /// Loads a file as [`Algorithm::load`] does, but returns `None` for a program that defines no
    /// algorithm.
    pub(crate) fn of_file(path: &Path) -> Result<Option<Self>, Error> {
        if path.extension().is_some_and(|own| own.eq_ignore_ascii_case("coll")) {
            let program = Arc::new(BUILT_IN.with_file(path).map_err(diagnosed)?);
            return Ok(Self::of(program.main()).ok());
        }
        let not_text = || Error::Usage(format!("the name {} is not UTF-8", path.display()));
        Self::load(path.to_str().ok_or_else(not_text)?).map(Some)
    }

    /// Parses a program's text, and returns the last algorithm in it. `path` is the program's name
    /// in error messages, and imports are looked up in the folder of `path`.
    pub fn parse(path: impl AsRef<Path>, text: &str) -> Result<Self, Error> {
        Self::of(
            BUILT_IN.with_text(path.as_ref(), text).and_then(|program| Arc::new(program).main()),
        )
    }

    fn read_schedule(path: &str) -> Result<Self, Error> {
        let unreadable = |cause| Error::Usage(format!("cannot read {path}: {cause}"));
        Self::parse_schedule(path, &SCHEDULE.read_text(path).map_err(unreadable)?)
    }

    /// Reads a compiled schedule, and verifies it. `name` is for error messages.
    #[doc(hidden)]
    pub fn parse_schedule(name: &str, text: &str) -> Result<Self, Error> {
        let unreadable = |cause| Error::Usage(format!("cannot read {name}: {cause}"));
        let schedule = Schedule::from_ron(text).map_err(unreadable)?;
        Ok(Self(Source::Compiled(verified(schedule)?)))
    }

    /// Sets a parameter to a number, `true`, `false` or the name of an algorithm.
    pub fn set(mut self, name: &str, value: impl ToString) -> Result<Self, Error> {
        match &mut self.0 {
            Source::Program(_, request) => request.settings.insert(name.into(), value.to_string()),
            Source::Transposed(forward, _) => {
                return forward.clone().set(name, value)?.transposed();
            }
            Source::Compiled(_) => {
                return Err(Error::Usage("a compiled schedule has no parameters".into()));
            }
            Source::Imported(_) => {
                return Err(Error::Usage("an MSCCL file has no parameters".into()));
            }
        };
        Ok(self)
    }

    /// Returns the program that carries gradients back through this one, if both reduce by sums.
    /// It is compiled and verified like any other, but always for every rank.
    pub fn transposed(&self) -> Result<Self, Error> {
        match &self.0 {
            Source::Program(..) => {
                let name = format!("{}_transposed", self.name());
                Ok(Self(Source::Transposed(Box::new(self.clone()), name)))
            }
            Source::Transposed(forward, _) => Ok((**forward).clone()),
            _ => Err(Error::Usage("only a program can be transposed".into())),
        }
    }

    /// The program and its settings, if the algorithm is a program as its author wrote it.
    pub(crate) fn program(&self, root: Rank) -> Option<(&hocket_dsl::Algorithm, Request)> {
        let Source::Program(algorithm, request) = &self.0 else { return None };
        Some((algorithm, Request { root, ..request.clone() }))
    }

    /// Returns a text that differs between any two algorithms that differ.
    pub(crate) fn identity(&self) -> String {
        match &self.0 {
            Source::Program(algorithm, request) => format!("{:?}", (algorithm.identity(), request)),
            Source::Transposed(forward, _) => format!("transposed {}", forward.identity()),
            Source::Compiled(verified) => verified.schedule().to_ron(),
            Source::Imported(import) => format!("{:?}", import.trace),
        }
    }

    /// The algorithm's name.
    pub fn name(&self) -> &str {
        match &self.0 {
            Source::Program(algorithm, _) => algorithm.name(),
            Source::Transposed(_, name) => name,
            Source::Compiled(verified) => &verified.schedule().name,
            Source::Imported(import) => &import.trace.name,
        }
    }

    /// The `##` comment above the algorithm's definition. Schedules and MSCCL files have none.
    pub fn doc(&self) -> String {
        match &self.0 {
            Source::Program(algorithm, _) => algorithm.doc(),
            _ => String::new(),
        }
    }

    /// The name and the text of the algorithm's own file, and of every other file that `verified`
    /// refers to. The list is empty for a compiled schedule or an MSCCL file.
    pub fn sources(&self, verified: &Verified) -> Vec<(String, &str)> {
        match &self.0 {
            Source::Program(algorithm, _) => algorithm.sources(&verified.schedule().origins),
            Source::Transposed(forward, _) => forward.sources(verified),
            Source::Compiled(_) | Source::Imported(_) => Vec::new(),
        }
    }

    /// The standard collective that the algorithm computes, or `None` if it computes a collective
    /// that the user defined.
    pub fn kind(&self) -> Option<Kind> {
        match &self.0 {
            Source::Program(algorithm, _) => algorithm.kind(),
            Source::Transposed(forward, _) => forward.kind().map(Kind::transposed),
            _ => self.fixed_collective()?.kind(),
        }
    }

    /// Whether the algorithm declares that it loses precision. Such an algorithm runs only the
    /// calls that name it.
    pub fn is_lossy(&self) -> bool {
        match &self.0 {
            Source::Program(algorithm, _) => algorithm.is_lossy(),
            Source::Compiled(verified) => verified.schedule().is_lossy,
            Source::Transposed(..) | Source::Imported(_) => false,
        }
    }

    /// The schedule, if the algorithm was loaded from a compiled schedule.
    pub fn compiled(&self) -> Option<&Arc<Verified>> {
        match &self.0 {
            Source::Compiled(verified) => Some(verified),
            _ => None,
        }
    }

    /// The result of importing and checking the file, if the algorithm is an MSCCL file.
    pub fn imported(&self) -> Option<&Import> {
        match &self.0 {
            Source::Imported(import) => Some(import),
            _ => None,
        }
    }

    /// The collective of a compiled schedule or an MSCCL file, both of which fix the number of
    /// ranks and the root. A program has no fixed collective.
    pub fn fixed_collective(&self) -> Option<&Collective> {
        match &self.0 {
            Source::Program(..) | Source::Transposed(..) => None,
            Source::Compiled(verified) => Some(&verified.schedule().collective),
            Source::Imported(import) => Some(&import.trace.collective),
        }
    }

    fn check_ranks_and_root(&self, target: &Target) -> Result<(), Error> {
        let Some(own) = self.fixed_collective() else { return Ok(()) };
        let has_root = |kind| *own == Collective::standard(kind, own.ranks, target.root);
        let fault = match (own.ranks == target.ranks, own.kind().is_none_or(has_root)) {
            (false, _) => format!("this schedule is for {} ranks, not {}", own.ranks, target.ranks),
            (_, false) => format!("the root of this schedule is not rank {}", target.root),
            _ => return Ok(()),
        };
        Err(Error::Usage(fault))
    }

    /// Checks that a call may force this protocol and this direction. A compiled schedule already
    /// has its own, so neither may be forced on it. Only the bulk protocol can be pulled.
    pub fn check_choices(
        &self,
        protocol: Option<Protocol>,
        direction: Option<Direction>,
    ) -> Result<(), Error> {
        match self.compiled().is_some() && (protocol.is_some() || direction.is_some()) {
            true => {
                Err(Error::Usage("a compiled schedule keeps its protocol and direction".into()))
            }
            false
                if direction == Some(Direction::Pull)
                    && protocol.unwrap_or_default() != Protocol::Bulk =>
            {
                Err(Error::Usage("packets and lines are always pushed".into()))
            }
            false => Ok(()),
        }
    }

    pub(crate) fn expand(&self, target: &Target) -> Result<Trace, Error> {
        Ok(self.expand_within(target, Limits::default())?.expect("there is no limit to exceed"))
    }

    /// Expands the algorithm, but gives up if it is a program that exceeds one of `limits`.
    pub(crate) fn expand_within(
        &self,
        target: &Target,
        limits: Limits,
    ) -> Result<Result<Trace, Exceeded>, Error> {
        self.check_ranks_and_root(target)?;
        target.check().map_err(Error::Usage)?;
        check_direction(target)?;
        let (algorithm, request) = match &self.0 {
            Source::Program(algorithm, request) => (algorithm, request),
            Source::Transposed(forward, name) => {
                let mut target = target.clone();
                target.uses_symmetry = false;
                // A reduction of the backward pass has as many sources as a copy has destinations.
                let outcome = forward.expand_within(&target, Limits { sources: None, ..limits })?;
                if outcome.as_ref().is_ok_and(Trace::is_typed) {
                    let why = "has types or formulas, and so has no transpose";
                    return Err(Error::Usage(format!("{} {why}", forward.name())));
                }
                let transposed = outcome.map(|trace| transpose(&trace, name.clone()));
                return match transposed {
                    Ok(Err(error)) => Err(Error::Algorithm(error.to_string())),
                    Ok(Ok(trace)) => Ok(Ok(trace)),
                    Err(limit) => Ok(Err(limit)),
                };
            }
            Source::Imported(import) => return Ok(Ok(import.trace.clone())),
            Source::Compiled(_) => {
                return Err(Error::Usage("a compiled schedule no longer has its program".into()));
            }
        };
        algorithm
            .expand_within(target, &Request { root: target.root, ..request.clone() }, limits)
            .map_err(diagnosed)
    }

    /// The collective that the algorithm computes with the target's ranks and root.
    pub fn collective(&self, target: &Target) -> Result<Collective, Error> {
        match (self.kind(), self.fixed_collective()) {
            (_, Some(own)) => self.check_ranks_and_root(target).map(|()| own.clone()),
            (Some(kind), _) => Ok(Collective::standard(kind, target.ranks, target.root)),
            (None, _) => {
                let mut own = self.clone();
                if let Source::Program(_, request) = &mut own.0 {
                    request.wants_only_collective = true;
                }
                Ok(own.expand(target)?.collective)
            }
        }
    }

    /// Whether the algorithm has operands with types, or formulas.
    pub fn is_typed(&self, target: &Target) -> Result<bool, Error> {
        match &self.0 {
            Source::Compiled(verified) => Ok(verified.schedule().is_typed()),
            _ => Ok(self.expand(target)?.is_typed()),
        }
    }

    /// The name of the collective that the algorithm computes.
    #[doc(hidden)]
    pub fn collective_name(&self) -> String {
        match (self.kind(), &self.0) {
            (Some(kind), _) => kind.to_string(),
            (None, Source::Program(program, _)) => program.collective_name().into(),
            (None, _) => self.name().into(),
        }
    }

    /// Whether this is the definition of a collective with a signature. A call that names it is run
    /// by the fastest algorithm for that collective.
    #[doc(hidden)]
    pub fn stands_for_collective(&self, target: &Target) -> bool {
        let is_own = |it: Collective| it.signature().is_some() && it.name() == self.name();
        self.compiled().is_none() && self.collective(target).is_ok_and(is_own)
    }

    /// Whether a call that names `definition` may be run by this algorithm instead. That is so if
    /// `definition` is a collective with a signature, and this algorithm computes it.
    pub(crate) fn implements(&self, definition: &Self, target: &Target) -> bool {
        let Source::Program(program, _) = &self.0 else { return false };
        let collective = |algorithm: &Self| algorithm.collective(target).ok();
        program.collective_name() == definition.name()
            && self.name() != definition.name()
            && !self.is_lossy()
            && collective(definition)
                .is_some_and(|due| due.signature().is_some() && collective(self) == Some(due))
    }

    /// Draws the algorithm's dataflow graph in Graphviz's language.
    pub fn graphviz(&self, target: &Target) -> Result<String, Error> {
        let mut target = target.clone();
        target.uses_symmetry = false;
        Ok(hocket_compiler::graphviz(&self.expand(&target)?, &target))
    }

    /// Returns the copies and reductions that the program expands to, as text. The program need not
    /// be correct.
    pub fn print_trace(&self, target: &Target) -> Result<String, Error> {
        Ok(hocket_compiler::print_trace(&self.expand(target)?, target))
    }

    /// Returns each rank's tasks as text. The program need not be correct.
    pub fn print_tasks(&self, target: &Target) -> Result<String, Error> {
        Ok(hocket_compiler::print_after(Pass::Scratch, self.expand(target)?, target))
    }

    /// Returns the steps of each rank's lanes as text, with their waits, moves and signals. The
    /// program need not be correct.
    pub fn print_steps(&self, target: &Target) -> Result<String, Error> {
        Ok(match &self.0 {
            Source::Compiled(_) => {
                hocket_compiler::print_schedule(self.compile(target)?.schedule())
            }
            _ => hocket_compiler::print_schedule(&hocket_compiler::compile(
                self.expand(target)?,
                target,
            )),
        })
    }

    /// Compiles the algorithm for a target, and verifies the schedule. An algorithm that is already
    /// a schedule is returned unchanged, provided that it fits the target's ranks, root and links.
    pub fn compile(&self, target: &Target) -> Result<Arc<Verified>, Error> {
        let Source::Compiled(stored) = &self.0 else {
            return self.compile_trace(self.expand(target)?, target);
        };
        self.check_ranks_and_root(target)?;
        check_links(stored, target)?;
        let is_as_wanted = target.uses_symmetry || stored.schedule().symmetry.is_trivial();
        if is_as_wanted { Ok(stored.clone()) } else { written_out(stored) }
    }

    /// Compiles and verifies a trace of this algorithm. The trace may have been expanded for a
    /// target with another protocol, direction or kind of buffer.
    pub(crate) fn compile_trace(
        &self,
        trace: Trace,
        target: &Target,
    ) -> Result<Arc<Verified>, Error> {
        check_direction(target)?;
        let schedule = hocket_compiler::compile(trace, target);
        match self.program(target.root) {
            Some((program, request)) => verify(schedule)
                .map(Arc::new)
                .map_err(|rejection| diagnosed(explain(program, &request, target, &rejection))),
            None => verified(schedule),
        }
    }
}
