//! The state of the interpreter during one expansion, and its accounting of steps and errors.

use std::rc::Rc;

use hocket_plan::{
    AxisSet, Digits, Families, FormulaId, MAX_CELLS, Operation, Origin, OriginId, Read, Symmetry,
    Target, Trace,
};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::group::{Group, Layouts};
use super::journal::{Iteration, Journal};
use super::lists::Lifter;
use super::number::Number;
use super::outcome::{Outcome, Stop};
use super::request::{Limits, Request};
use super::store::Store;
use super::value::{List, Region, Value};
use crate::diagnostic::{Diagnostic, MAX_ERRORS};
use crate::program::Program;
use crate::sources::Span;

/// An assignment to chunks. For each chunk, it reduces the values on all ranks of all `sources`,
/// and writes the result on every rank of `target`.
pub struct Assignment {
    pub sources: Rc<[Rc<Region>]>,
    pub target: Rc<Region>,
    /// The formula that takes the place of the reduction, if there is one.
    pub formula: Option<FormulaId>,
    pub hints: Hints,
    pub span: Span,
}

/// An assignment whose sources have been read, and that has not taken effect yet.
pub struct Pending {
    /// The sources of each chunk in turn.
    pub reads: SmallVec<[Read; 2]>,
    pub target: Rc<Region>,
    pub operation: Operation,
    pub span: Span,
    pub iteration: Option<Rc<Iteration>>,
}

/// The hints that apply to the current statement.
#[derive(Clone, Default)]
pub struct Hints {
    pub on: Option<Number>,
    pub lane: Number,
    pub via_nvls: bool,
}

/// A symmetry that the program may have. The default is the trivial one, which every program has.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Guess {
    pub machine: Families,
    /// The digits of a lane's number that rotate.
    pub lanes: Digits,
}

/// What every attempt at an expansion is given.
#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub program: &'a Program,
    pub target: &'a Target,
    pub request: &'a Request,
    pub limits: Limits,
}

pub struct Expander<'a> {
    pub program: &'a Program,
    pub target: &'a Target,
    pub request: &'a Request,
    pub limits: Limits,
    pub layouts: &'a mut Layouts,
    pub guess: Guess,
    /// Other guesses that might succeed where this one has failed.
    pub suggestions: Vec<Guess>,
    pub rank_digits: Digits,
    pub suits_multicasts: Option<bool>,
    pub lifter: Lifter,
    pub store: Store,
    /// The digits along which each loop was last run, by its place, the free axes and its length.
    pub loop_ways: FxHashMap<(Span, AxisSet, u64), Option<Digits>>,
    pub failed_loops: u32,
    /// The code that broke the symmetry, with the progress that had been made before it.
    pub asymmetry: Option<(Progress, Span)>,
    /// The trace so far. It is `None` until the algorithm's header has been evaluated.
    pub trace: Option<Trace>,
    /// The origin of each statement or call, by its place and its caller.
    pub origins: FxHashMap<(Span, Option<OriginId>), OriginId>,
    /// The origins of the first of the `calls`, as far as they have been needed.
    pub callers: Vec<OriginId>,
    pub journal: Option<Journal>,
    /// The variables of all the active calls.
    pub locals: Vec<Value>,
    /// The index in `locals` at which the variables of the innermost call start.
    pub frame: usize,
    pub calls: Vec<Span>,
    /// How many of the active calls might be remembered.
    pub functions: u32,
    /// How many expressions and statements are being evaluated inside one another.
    pub nesting: u32,
    pub group: Rc<Group>,
    pub hints: Hints,
    /// Inside a `step`, the assignments that will take effect at its end.
    pub step: Option<Vec<Pending>>,
    /// How many steps the program may still take.
    pub budget: u64,
    /// The loops that have already been checked against the budget.
    pub checked_loops: FxHashSet<Span>,
    /// How many chunks the assignments so far have read and written.
    pub size: u64,
    pub assignments: u64,
    /// How many chunks the buffers have on the ranks that are stored.
    pub cells: u64,
    /// If the hops are limited, the most hops between ranks that lead to each write of the trace.
    pub hops: Vec<u32>,
    /// Whether the trace is that of a collective's definition, from which no kernel is made.
    pub is_defining: bool,
    pub may_dry_run: bool,
    /// How many assignments the dry run has counted. It is zero outside a dry run.
    pub dry_run_assignments: u32,
    pub errors: Vec<Diagnostic>,
}

/// The chunks that an attempt has moved, and the number of ranks that each one stood for.
pub type Progress = (u64, u32);

/// How many steps a program may take. A reasonable algorithm needs a number that is quadratic in
/// the ranks, or linear in the length of its text if a tool generated it.
fn budget(program: &Program, target: &Target) -> u64 {
    let text: u64 = program.sources.iter().map(|source| source.text.len() as u64).sum();
    (10_000_000 + 1024 * u64::from(target.ranks).pow(2) + 16 * text).min(2_000_000_000)
}

impl<'a> Expander<'a> {
    pub fn new(
        Inputs { program, target, request, limits }: Inputs<'a>,
        layouts: &'a mut Layouts,
        guess: Guess,
        may_dry_run: bool,
    ) -> Self {
        let symmetry = &guess.machine.symmetry;
        Self {
            program,
            target,
            request,
            limits,
            group: Group::new(List::range(0, target.ranks.into()), None, layouts),
            layouts,
            rank_digits: symmetry.rank_digits(),
            suits_multicasts: None,
            lifter: Lifter::new(symmetry.clone()),
            store: Store::default(),
            guess,
            suggestions: Vec::new(),
            loop_ways: FxHashMap::default(),
            failed_loops: 0,
            asymmetry: None,
            trace: None,
            origins: FxHashMap::default(),
            callers: Vec::new(),
            journal: None,
            locals: Vec::new(),
            frame: 0,
            calls: Vec::new(),
            functions: 0,
            nesting: 0,
            hints: Hints::default(),
            step: None,
            budget: budget(program, target),
            checked_loops: FxHashSet::default(),
            size: 0,
            assignments: 0,
            cells: 0,
            hops: Vec::new(),
            is_defining: false,
            may_dry_run,
            dry_run_assignments: 0,
            errors: Vec::new(),
        }
    }

    pub fn trace(&mut self) -> &mut Trace {
        self.trace.as_mut().expect("chunks exist only once there is a trace")
    }

    pub fn symmetry(&self) -> &Symmetry {
        &self.guess.machine.symmetry
    }

    /// The most chunks that the buffers may have, and the most that the assignments may access.
    pub fn most_chunks(&self) -> u64 {
        self.limits.chunks.map_or(MAX_CELLS, |most| most.min(MAX_CELLS))
    }

    /// Remembers the code that broke the symmetry, if no other attempt has got further.
    pub fn note_asymmetry(&mut self, span: Span) {
        let open = self.symmetry().all_axes().without(self.store.free());
        let progress = (self.size, self.symmetry().order_of(open));
        if self.asymmetry.is_none_or(|(known, _)| known < progress) {
            self.asymmetry = Some((progress, span));
        }
    }

    pub fn is_dry_run(&self) -> bool {
        self.dry_run_assignments > 0
    }

    /// Charges `steps` to the budget, and fails if the budget is used up.
    #[inline]
    pub fn charge(&mut self, steps: u64, span: Span) -> Outcome<()> {
        self.budget = self.budget.checked_sub(steps).ok_or_else(|| self.over_budget(span))?;
        Ok(())
    }

    #[cold]
    fn over_budget(&self, span: Span) -> Stop {
        let (limit, ranks) = (budget(self.program, self.target), self.target.ranks);
        let message =
            format!("the program takes more than the {limit} steps allowed for {ranks} ranks");
        let hint = "check the bounds of its loops and lists".to_string();
        Stop::fatal(Diagnostic::new(span, message).hint(hint))
    }

    /// Records an error. Only the first at each place is kept, since a loop would repeat it for
    /// every rank.
    pub fn note(&mut self, error: Diagnostic) {
        if self.errors.len() < MAX_ERRORS
            && self.errors.iter().all(|known| known.span != error.span)
        {
            self.errors.push(error);
        }
    }

    /// Returns the origin of a statement in the innermost call.
    pub fn origin(&mut self, span: Span) -> OriginId {
        while let Some(&call) = self.calls.get(self.callers.len()) {
            // A recursive call gets the origin that it had the first time, so that a recursion adds
            // only as many origins as it has statements.
            let earlier = self.calls[..self.callers.len()].iter().rposition(|&it| it == call);
            let origin = earlier.map(|level| self.callers[level]);
            let origin = origin.unwrap_or_else(|| self.origin_under_callers(call));
            self.callers.push(origin);
        }
        self.origin_under_callers(span)
    }

    fn origin_under_callers(&mut self, span: Span) -> OriginId {
        let caller = self.callers.last().copied();
        *self.origins.entry((span, caller)).or_insert_with(|| {
            let origins = &mut self.trace.as_mut().expect("an assignment needs a trace").origins;
            origins.push(Origin { caller, ..self.program.source(span).origin(span) });
            OriginId::at(origins.len() - 1)
        })
    }
}
