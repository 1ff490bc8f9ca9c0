//! Expansion runs a program for one target, and records its copies and reductions as a [`Trace`].
//!
//! Every piece of work is charged to a *budget* of steps, so that a runaway program is rejected
//! before it takes much time or memory.
//!
//! Expansion first tries the machine's symmetries, from the largest to the smallest. With a
//! symmetry, one iteration of a loop stands for many, and the interpreter proves that the others do
//! the same on other ranks (see `loops`, `number`, `images` and `store`). If the proof fails, the
//! next symmetry is tried. The last is the trivial one, for which there is nothing to prove.
//!
//! With one symmetry, expansion may start again from the beginning, for three reasons:
//!
//! - An index has shown that the symmetry also rotates pieces or lanes.
//! - An algorithm is called on chunks that it cannot divide evenly. Expansion then restarts with
//!   every chunk cut into smaller pieces. So one of the author's chunks is `unit` chunks of the
//!   trace.
//! - The trace has grown very large. Expansion then turns into a *dry run*, which counts further
//!   assignments without storing them. A program that exceeds the size limit is thus rejected
//!   before it has used the memory. Any other program is run again in full.
//!
//! The interpreter's state is in `expander`. The other modules each add the methods for one part of
//! the language.

mod algorithms;
mod assignments;
mod builtins;
mod calls;
mod expander;
mod expressions;
mod formulas;
mod group;
mod history;
mod images;
mod items;
mod journal;
mod lists;
mod loop_budget;
mod loops;
mod memo;
mod number;
mod operators;
mod outcome;
mod printing;
mod region;
mod remembering;
mod request;
mod signatures;
mod statements;
mod store;
mod value;

use hocket_plan::{Cell, MAX_CELLS, Target, TooLarge, Trace};

use crate::ast::ItemId;
use crate::diagnostic::Diagnostic;
use crate::program::Program;
use crate::sources::Span;
pub use expander::Inputs;
use expander::{Expander, Guess, Progress};
use group::Layouts;
use history::Run;
use journal::Journal;
use outcome::Stop;
pub use request::{Exceeded, Limits, Request};

/// The most guesses that are tried for one symmetry of the machine.
const MAX_GUESSES: usize = 8;

/// The most chunks that a run with a journal may access. A history is not worth more memory.
const MAX_JOURNAL_CHUNKS: u64 = 1 << 22;

/// Why an expansion with one guess has given no trace.
enum Failure {
    /// The program may have the symmetry with one of these other guesses.
    Asymmetric(Vec<Guess>),
    TooLarge(Span, u64),
    Exceeded(Exceeded),
    Errors(Vec<Diagnostic>),
}

/// What the attempts at one expansion have in common.
struct Expansion<'a> {
    inputs: Inputs<'a>,
    item: ItemId,
    layouts: Layouts,
    unit: u64,
    asymmetry: Option<(Progress, Span)>,
    /// If a journal is kept, that of the latest attempt.
    journal: Option<Journal>,
}

/// `is_symmetric` says whether the algorithm's collective treats all ranks alike.
pub fn expand(
    inputs: Inputs,
    item: ItemId,
    is_symmetric: bool,
) -> Result<Result<Trace, Exceeded>, Vec<Diagnostic>> {
    let (target, mut expansion) = (inputs.target, Expansion::new(inputs, item));
    let symmetries = (is_symmetric && target.uses_symmetry).then(|| target.symmetries());
    let mut attempts = symmetries
        .into_iter()
        .flatten()
        .map(|machine| expansion.with_symmetry(Guess { machine, ..Guess::default() }));
    let outcome = match attempts.find(|it| !matches!(it, Err(Failure::Asymmetric(_)))) {
        None => expansion.with_guess(&Guess::default()),
        // Without a symmetry, errors are found in the program's own order, and several at once. For
        // many ranks that may not be possible.
        Some(Err(Failure::Errors(errors))) if errors.iter().all(|it| it.is_algorithms_fault) => {
            match expansion.with_guess(&Guess::default()) {
                Err(Failure::TooLarge(..)) => Err(Failure::Errors(errors)),
                outcome => outcome,
            }
        }
        Some(outcome) => outcome,
    };
    match outcome {
        Ok(trace) => Ok(Ok(trace)),
        Err(Failure::Errors(errors)) => Err(errors),
        Err(Failure::TooLarge(_, limit)) if limit < MAX_CELLS => Ok(Err(Exceeded::Chunks)),
        Err(Failure::TooLarge(span, _)) => Err(vec![expansion.too_large(span)]),
        Err(Failure::Exceeded(limit)) => Ok(Err(limit)),
        Err(Failure::Asymmetric(_)) => unreachable!("every program has the trivial symmetry"),
    }
}

/// Returns the lines that the algorithm `item` prints.
pub fn printed(program: &Program, target: &Target, request: &Request, item: ItemId) -> Vec<String> {
    let (outcome, Journal { mut printed, .. }, _) =
        with_journal(program, target, request, item, None);
    if let Err(Failure::TooLarge(..)) = outcome {
        printed.push("... with this many ranks, the rest is not printed".into());
    }
    printed
}

/// Returns the first wrong output chunk of the algorithm `item`, with an error that explains it.
pub fn find_wrong_chunk(
    program: &Program,
    target: &Target,
    request: &Request,
    item: ItemId,
) -> Option<(Cell, Diagnostic)> {
    let run = |as_step| {
        let (outcome, journal, unit) = with_journal(program, target, request, item, as_step);
        Run::new(outcome.ok()?, journal, unit)
    };
    let is_right = |list| run(Some(list)).is_some_and(|run| run.wrong_outputs().next().is_none());
    run(None)?.explain(program, program.item(item), is_right)
}

/// Expands every rank and keeps a journal. Also returns the pieces in each of the author's chunks.
fn with_journal(
    program: &Program,
    target: &Target,
    request: &Request,
    item: ItemId,
    as_step: Option<Span>,
) -> (Result<Trace, Failure>, Journal, u64) {
    let limits = Limits { chunks: Some(MAX_JOURNAL_CHUNKS), ..Limits::default() };
    let mut expansion = Expansion::new(Inputs { program, target, request, limits }, item);
    expansion.journal = Some(Journal { as_step, ..Journal::default() });
    let outcome = expansion.with_guess(&Guess::default());
    (outcome, expansion.journal.expect("an attempt gives it back"), expansion.unit)
}

impl<'a> Expansion<'a> {
    fn new(inputs: Inputs<'a>, item: ItemId) -> Self {
        Self { inputs, item, layouts: Layouts::default(), unit: 1, asymmetry: None, journal: None }
    }

    fn with_symmetry(&mut self, first: Guess) -> Result<Trace, Failure> {
        let (mut guesses, mut tried) = (vec![first], Vec::new());
        while let Some(guess) = guesses.pop().filter(|_| tried.len() < MAX_GUESSES) {
            if tried.contains(&guess) {
                continue;
            }
            match self.with_guess(&guess) {
                Err(Failure::Asymmetric(others)) => guesses.extend(others.into_iter().rev()),
                outcome => return outcome,
            }
            tried.push(guess);
        }
        Err(Failure::Asymmetric(Vec::new()))
    }

    fn with_guess(&mut self, guess: &Guess) -> Result<Trace, Failure> {
        let mut may_dry_run = true;
        loop {
            let mut expander =
                Expander::new(self.inputs, &mut self.layouts, guess.clone(), may_dry_run);
            let start_again = |old: Journal| Journal { as_step: old.as_step, ..Journal::default() };
            expander.journal = self.journal.take().map(start_again);
            let outcome = expander.run_main(self.item, self.unit);
            self.journal = expander.journal.take();
            match outcome {
                Err(Stop::Subdivide(factor, span)) if expander.errors.is_empty() => {
                    self.subdivide(factor, span)?;
                    continue;
                }
                Ok(()) | Err(Stop::DryRunEnded)
                    if expander.is_dry_run() && expander.errors.is_empty() =>
                {
                    may_dry_run = false;
                    continue;
                }
                Err(Stop::Asymmetric(span)) => {
                    expander.note_asymmetry(span);
                    let furthest = [expander.asymmetry, self.asymmetry].into_iter().flatten();
                    self.asymmetry = furthest.max_by_key(|(progress, _)| *progress);
                    return Err(Failure::Asymmetric(expander.suggestions));
                }
                Err(Stop::TooLarge(span)) if expander.errors.is_empty() => {
                    self.asymmetry.take_if(|_| !guess.machine.symmetry.is_trivial());
                    return Err(Failure::TooLarge(span, expander.most_chunks()));
                }
                Err(Stop::Exceeded(limit)) if expander.errors.is_empty() => {
                    return Err(Failure::Exceeded(limit));
                }
                Err(Stop::Error(error) | Stop::Fatal(error)) => expander.note(*error),
                _ => {}
            }
            return match expander.trace {
                Some(trace) if expander.errors.is_empty() => Ok(trace),
                _ => Err(Failure::Errors(expander.errors)),
            };
        }
    }

    fn subdivide(&mut self, factor: u64, span: Span) -> Result<(), Failure> {
        let (unit, ranks) = (self.unit * factor, self.inputs.target.ranks);
        if unit <= 16 * u64::from(ranks).max(256) {
            self.unit = unit;
            return Ok(());
        }
        let message = format!("this call would need every chunk cut into {unit} pieces");
        let hint = "choose chunk counts that divide one another".to_string();
        let error = Diagnostic::new(span, message).hint(hint);
        Err(Failure::Errors(vec![Diagnostic { is_algorithms_fault: true, ..error }]))
    }

    fn too_large(&self, span: Span) -> Diagnostic {
        let hint = self.asymmetry.map(|(_, span)| {
            let origin = self.inputs.program.source(span).origin(span);
            format!(
                "every rank has to be expanded, because {origin} does not treat the ranks alike"
            )
        });
        let error = Diagnostic::new(span, TooLarge.to_string());
        Diagnostic { is_algorithms_fault: true, ..error.hint(hint) }
    }
}
