//! Looks up an algorithm in a program, and expands it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use hocket_plan::{Kind, Origin, Rank, Target, Trace, effort};

use crate::ast::{Binding, ItemId, ItemKind};
use crate::diagnostic::{Diagnostic, Diagnostics, did_you_mean};
use crate::expand::{self, Exceeded, Inputs, Limits, Request};
use crate::program::Program;
use crate::sources::{FileId, Location, Span};
use crate::stack::with_large_stack;

/// One algorithm of a program. A collective's definition can also be used as an algorithm.
#[derive(Clone, Debug)]
pub struct Algorithm {
    program: Arc<Program>,
    item: ItemId,
}

/// An output chunk that does not hold what the collective requires.
#[derive(Clone, Debug)]
pub struct WrongChunk {
    /// The rank that has the chunk.
    pub rank: Rank,
    /// The chunk's index in the output.
    pub chunk: u32,
    /// The error, with the chunk's history.
    pub diagnostics: Diagnostics,
}

impl Program {
    /// Every algorithm that the main file can see, sorted by name.
    pub fn algorithms(self: &Arc<Self>) -> impl Iterator<Item = Algorithm> {
        self.scope.values().filter_map(|&item| self.runnable(item))
    }

    /// Looks up an algorithm by its name.
    pub fn algorithm(self: &Arc<Self>, name: &str) -> Result<Algorithm, Diagnostics> {
        self.scope.get(name).and_then(|&item| self.runnable(item)).ok_or_else(|| {
            let error = Diagnostic::new(None, format!("there is no algorithm named `{name}`"));
            let hint = did_you_mean(name, self.scope.keys().map(|name| &**name));
            self.fail(error.hint(hint.unwrap_or("`hocket list` shows the built-in ones".into())))
        })
    }

    /// The algorithms and collectives that the main file itself defines, in the file's order.
    pub fn own_algorithms(self: &Arc<Self>) -> impl DoubleEndedIterator<Item = Algorithm> {
        self.own.clone().filter_map(|item| self.runnable(ItemId(item)))
    }

    /// The last algorithm or collective that the main file defines.
    pub fn main(self: &Arc<Self>) -> Result<Algorithm, Diagnostics> {
        let last = self.own_algorithms().next_back();
        last.ok_or_else(|| self.fail(Diagnostic::new(None, "the file defines no algorithm")))
    }

    fn runnable(self: &Arc<Self>, item: ItemId) -> Option<Algorithm> {
        self.item(item).kind.is_runnable().then(|| Algorithm { program: self.clone(), item })
    }
}

impl Algorithm {
    /// The algorithm's name.
    pub fn name(&self) -> &str {
        &self.program.item(self.item).name.text
    }

    /// The algorithm's name, and the path and the text of every file in its program. Two
    /// algorithms are the same if these are.
    pub fn identity(&self) -> (&str, Vec<(&Path, &str)>) {
        (self.name(), self.program.sources.iter().map(|it| (&*it.path, &*it.text)).collect())
    }

    /// The place of the algorithm's name in its header.
    pub fn location(&self) -> Location {
        let span = self.program.item(self.item).name.span;
        self.program.source(span).locate(span)
    }

    /// The text of the `##` comment above the algorithm.
    pub fn doc(&self) -> String {
        let span = self.program.item(self.item).name.span;
        self.program.source(span).doc_above(span)
    }

    /// The standard collective that the algorithm computes, or `None` for a user-defined
    /// collective.
    pub fn kind(&self) -> Option<Kind> {
        match &self.program.item(self.item).kind {
            ItemKind::Algorithm { collective, .. } => match collective.binding {
                Binding::Standard(kind) => Some(kind),
                _ => None,
            },
            _ => None,
        }
    }

    /// The name of the collective that the algorithm computes.
    pub fn collective_name(&self) -> &str {
        match &self.program.item(self.item).kind {
            ItemKind::Algorithm { collective, .. } => &collective.text,
            _ => self.name(),
        }
    }

    /// Whether the algorithm's header says that it loses precision.
    pub fn is_lossy(&self) -> bool {
        self.program.item(self.item).kind.is_lossy()
    }

    /// Runs the algorithm's loops and calls for `target`, and returns its copies and reductions.
    pub fn expand(&self, target: &Target, request: &Request) -> Result<Trace, Diagnostics> {
        let outcome = self.expand_within(target, request, Limits::default())?;
        Ok(outcome.expect("there is no limit to exceed"))
    }

    /// Expands the algorithm, but gives up as soon as it exceeds one of `limits`.
    pub fn expand_within(
        &self,
        target: &Target,
        request: &Request,
        limits: Limits,
    ) -> Result<Result<Trace, Exceeded>, Diagnostics> {
        let is_symmetric = self.kind().is_some_and(|kind| !kind.has_root());
        let inputs = Inputs { program: &self.program, target, request, limits };
        let expand = || expand::expand(inputs, self.item, is_symmetric);
        effort::pass("expanding the program", || with_large_stack(expand))
            .map_err(|list| Diagnostics { list, sources: self.program.sources.clone() })
    }

    /// Returns the lines that the program prints, up to its first fatal error.
    pub fn printed(&self, target: &Target, request: &Request) -> Vec<String> {
        // Most programs print nothing, and need not be run again.
        if !self.program.has_print {
            return Vec::new();
        }
        with_large_stack(|| expand::printed(&self.program, target, request, self.item))
    }

    /// Finds the first wrong output chunk and the likely cause. Returns `None` if no chunk is
    /// wrong, or if the program is too large to be run for every rank.
    pub fn wrong_chunk(&self, target: &Target, request: &Request) -> Option<WrongChunk> {
        let find = || expand::find_wrong_chunk(&self.program, target, request, self.item);
        let (cell, error) = with_large_stack(find)?;
        Some(WrongChunk {
            rank: cell.rank,
            chunk: cell.chunk,
            diagnostics: self.program.fail(error),
        })
    }

    /// The name and text of the algorithm's own file, followed by those of the other files that
    /// `origins` refer to. If several files have the same name, the last one loaded is used.
    pub fn sources(&self, origins: &[Origin]) -> Vec<(String, &str)> {
        let own = self.program.source(self.program.item(self.item).name.span);
        let mut texts: HashMap<String, &str> =
            self.program.sources.iter().map(|source| (source.file_name(), &*source.text)).collect();
        texts.remove(&own.file_name());
        let named = origins.iter().filter_map(|origin| texts.remove_entry(&origin.file));
        std::iter::once((own.file_name(), &*own.text)).chain(named).collect()
    }

    /// Turns faults that were found after expansion into diagnostics, each of which shows the
    /// source line that caused it.
    pub fn diagnose<'a>(
        &self,
        faults: impl IntoIterator<Item = (&'a str, Option<&'a Origin>)>,
    ) -> Diagnostics {
        let sources = &self.program.sources;
        let locate = |origin: &Origin| {
            let file = sources.iter().rposition(|source| source.file_name() == origin.file)?;
            let line = sources[file].line_bytes(origin.line)?;
            let text = &sources[file].text[line.clone()];
            let code = text.split('#').next()?.trim_end();
            let indent = code.len() - code.trim_start().len();
            Some(Span::new(FileId(file as u32), line.start + indent..line.start + code.len()))
        };
        let describe = |(message, origin): (&str, Option<&Origin>)| Diagnostic {
            is_algorithms_fault: true,
            ..Diagnostic::new(origin.and_then(locate), message)
        };
        Diagnostics { list: faults.into_iter().map(describe).collect(), sources: sources.clone() }
    }
}
