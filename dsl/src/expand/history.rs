//! Explains a wrong output chunk: it lists the assignments that made the chunk, and picks the one
//! that is most likely at fault.
//!
//! The verifier has already rejected the program, so nothing here decides whether it is right.

use std::collections::BTreeSet;

use hocket_plan::{Area, Cell, Definition, Rank, Read, Sum, Terms, Trace, WriteId};
use itertools::{Itertools, chain};
use rustc_hash::FxHashMap;

use super::journal::{Journal, Moment};
use crate::ast::Item;
use crate::diagnostic::Diagnostic;
use crate::program::Program;
use crate::sources::Span;

/// A longer history shows only its start and its end.
const MAX_ENTRIES: usize = 20;
const MAX_SOURCES: usize = 4;
/// The most loops that are tried as `step` blocks. Each try runs the whole program.
const MAX_TRIED_LOOPS: usize = 8;

/// A program that has been run with a journal.
pub struct Run {
    trace: Trace,
    journal: Journal,
    /// The number of the trace's chunks in one of the author's.
    unit: u64,
    /// What each write stores.
    values: Vec<Sum>,
    /// The last write of each output chunk.
    results: FxHashMap<Cell, WriteId>,
}

impl Run {
    /// Returns `None` if the trace's sums cannot be counted.
    pub fn new(trace: Trace, journal: Journal, unit: u64) -> Option<Self> {
        let results = trace.results.iter().map(|result| (result.cell, result.write)).collect();
        let values = trace.values(&mut Terms::new(&trace.collective, trace.pieces)).ok()?;
        Some(Self { values, results, trace, journal, unit })
    }

    fn name_of(&self, cell: Cell) -> String {
        let area = match cell.buffer {
            Trace::INPUT => Area::Input,
            Trace::OUTPUT => Area::Output,
            _ => return self.journal.name_of(cell),
        };
        self.trace.collective.chunk_name(area, cell.rank, cell.chunk, self.trace.pieces)
    }

    /// Names a chunk of a sum, unless it is the result of a formula.
    fn input_name(&self, rank: Rank, chunk: u32) -> Option<String> {
        (chunk / self.trace.pieces < self.trace.collective.input_parts())
            .then(|| self.name_of(Cell { buffer: Trace::INPUT, rank, chunk }))
    }

    /// Finds the first write whose value has a term that the definition lacks.
    fn foreign_term(&self, history: &[WriteId]) -> Option<(WriteId, String)> {
        let Trace { collective, pieces, .. } = &self.trace;
        let known = collective.input_parts() as usize
            + match &collective.definition {
                Definition::Custom(custom) => custom.applications.len(),
                Definition::Standard { .. } => 0,
            };
        let is_foreign = |write: &&WriteId| {
            self.values[write.index()]
                .terms()
                .iter()
                .any(|it| (it.chunk / pieces) as usize >= known)
        };
        Some((*history.iter().find(is_foreign)?, "the definition has no such formula".into()))
    }

    /// The output chunks that the collective defines, with what each has to hold.
    fn outputs(&self) -> impl Iterator<Item = (Cell, Sum)> {
        let Trace { collective, pieces, .. } = &self.trace;
        let cells = (0..collective.ranks).cartesian_product(0..collective.output_parts() * pieces);
        let cells =
            cells.map(|(rank, chunk)| Cell { buffer: Trace::OUTPUT, rank: Rank(rank), chunk });
        let all = cells.map(|cell| (cell, self.trace.required(cell.rank, cell.chunk)));
        all.filter(|(_, required)| !required.is_empty())
    }

    fn held_in(&self, output: Cell) -> Option<&Sum> {
        self.results.get(&output).map(|write| &self.values[write.index()])
    }

    pub fn wrong_outputs(&self) -> impl Iterator<Item = (Cell, Sum)> {
        self.outputs().filter(|(cell, required)| self.held_in(*cell) != Some(required))
    }

    /// Describes the first wrong output of the algorithm `item`. `is_right_as_step` says whether
    /// the program would be right if a loop were in a `step` block.
    pub fn explain(
        &self,
        program: &Program,
        item: &Item,
        is_right_as_step: impl Fn(Span) -> bool,
    ) -> Option<(Cell, Diagnostic)> {
        let mut wrong = self.wrong_outputs();
        let (cell, required) = wrong.next()?;
        let name = self.name_of(cell);
        let mut error = Diagnostic::new(item.name.span, format!("{name} is never written"));
        if let Some(&write) = self.results.get(&cell) {
            let (held, history) = (&self.values[write.index()], self.history(write));
            let mut terms = Terms::new(&self.trace.collective, self.trace.pieces);
            self.trace.values(&mut terms).ok()?;
            error.message = format!("{name} {}", terms.difference(held, &required));
            let (culprit, what) = (self.foreign_term(&history))
                .or_else(|| self.repeated_input(&history, &required))
                .or_else(|| self.lost_input(&required.without(held)))
                .unwrap_or_else(|| (write, format!("this writes {name} last")));
            let moment = self.moment(culprit);
            (error.span, error.detail.label) = (Some(moment.span), Some(what + &when(moment)));

            let moments = chain([&culprit], &history).map(|&write| self.moment(write));
            let loops = moments.flat_map(Moment::iterations).filter_map(|it| it.list).unique();
            if let Some(list) = loops.take(MAX_TRIED_LOOPS).find(|&it| is_right_as_step(it)) {
                if moment.iterations().all(|it| it.list != Some(list)) {
                    let label = "iterations of this loop read what earlier ones have written";
                    (error.span, error.detail.label) = (Some(list), Some(label.into()));
                }
                let line = line_name(program, item, list);
                error.hint = Some(format!(
                    "put the loop at {line} in `step {{ ... }}`, so that all its iterations read \
                     the old values. Every output is then right"
                ));
            }
            let entries = self.list(program, item, &history);
            error.detail.notes.push(format!("{name} comes from these assignments:\n{entries}"));
        }
        error.detail.notes.extend((self.unit > 1).then(|| {
            format!(
                "calls cut each chunk into {} pieces, and these indices count pieces",
                self.unit
            )
        }));
        error.detail.notes.extend(match wrong.count() {
            0 => None,
            1 => Some("one more output chunk is wrong".into()),
            more => Some(format!("{more} more output chunks are wrong")),
        });
        Some((cell, Diagnostic { is_algorithms_fault: true, ..error }))
    }

    fn moment(&self, write: WriteId) -> &Moment {
        &self.journal.operations[self.trace.writer(write)]
    }

    fn sources(&self, write: WriteId) -> &[Read] {
        self.trace.operation(self.trace.writer(write)).1
    }

    /// Returns the writes from which the value of `last` comes, in order, with `last` at the end.
    fn history(&self, last: WriteId) -> Vec<WriteId> {
        let (mut found, mut pending) = (BTreeSet::from([last]), vec![last]);
        while let Some(write) = pending.pop() {
            let earlier = self.sources(write).iter().filter(|it| it.cell.buffer != Trace::INPUT);
            pending.extend(earlier.map(|read| read.write).filter(|&it| found.insert(it)));
        }
        found.into_iter().collect()
    }

    /// Finds the first write that holds a required input too often.
    fn repeated_input(&self, history: &[WriteId], required: &Sum) -> Option<(WriteId, String)> {
        history.iter().find_map(|&write| {
            let excess = self.values[write.index()].without(required);
            let mut inputs = excess.terms().iter().map(|it| (Rank(it.ranks.start), it.chunk));
            let (rank, chunk) = inputs.find(|&(rank, chunk)| required.holds(rank, chunk))?;
            Some((write, format!("this adds {} once too often", self.input_name(rank, chunk)?)))
        })
    }

    /// If the first of the `missing` inputs reaches no output at all, finds the write that replaces
    /// its last copy.
    fn lost_input(&self, missing: &Sum) -> Option<(WriteId, String)> {
        let (rank, chunk) = missing.terms().first().map(|it| (Rank(it.ranks.start), it.chunk))?;
        let holds = |sum: &Sum| sum.holds(rank, chunk);
        if self.outputs().filter_map(|(cell, _)| self.held_in(cell)).any(holds) {
            return None;
        }
        let last = self.values.iter().rposition(holds)?;
        let cell = self.trace.written(WriteId::at(last));
        let mut later = (last + 1..self.values.len()).map(WriteId::at);
        let write = later.find(|&write| self.trace.written(write) == cell)?;
        let place = self.name_of(cell);
        Some((write, format!("this overwrites {} in {place}", self.input_name(rank, chunk)?)))
    }

    fn list(&self, program: &Program, item: &Item, history: &[WriteId]) -> String {
        let entry = |&write: &WriteId| {
            let (moment, sources) = (self.moment(write), self.sources(write));
            let names = sources.iter().take(MAX_SOURCES).map(|it| self.name_of(it.cell));
            let names = names.chain((sources.len() > MAX_SOURCES).then(|| "...".into())).join(", ");
            let value = match self.trace.operation(self.trace.writer(write)).0.formula {
                Some(_) => format!("a formula of {names}"),
                None if sources.len() > 1 => format!("reduce({names})"),
                None => names,
            };
            let line = line_name(program, item, moment.span);
            let target = self.name_of(self.trace.written(write));
            format!("{line}: {target} = {value}{}", when(moment))
        };
        if history.len() <= MAX_ENTRIES {
            return history.iter().map(entry).join("\n");
        }
        let (first, last) =
            (&history[..MAX_ENTRIES / 2], &history[history.len() - MAX_ENTRIES / 2..]);
        let gap = format!("... and {} more ...", history.len() - MAX_ENTRIES);
        chain!(first.iter().map(entry), [gap], last.iter().map(entry)).join("\n")
    }
}

fn when(moment: &Moment) -> String {
    match moment.variables() {
        none if none.is_empty() => none,
        variables => format!(", when {variables}"),
    }
}

/// Names the line of `span`. The file is left out if it is that of the algorithm `item`.
fn line_name(program: &Program, item: &Item, span: Span) -> String {
    let origin = program.source(span).origin(span);
    match span.file == item.name.span.file {
        true => format!("line {}", origin.line),
        false => origin.to_string(),
    }
}
