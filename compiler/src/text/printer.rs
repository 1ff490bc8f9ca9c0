//! What the printed forms have in common: the heading, assignments, notes and source lines.

use std::fmt::Display;

use hocket_plan::{
    Collective, Definition, Formula, Function, Move, Origin, OriginId, Partition, Rank, Schedule,
    Signature, Symmetry, Target, Trace,
};
use itertools::Itertools;

/// The facts about a program that no pass changes, and that all of its printed forms need.
pub struct Printer {
    title: String,
    origins: Vec<Origin>,
    domains: Partition,
    signature: Option<Signature>,
    pub(super) symmetry: Symmetry,
}

impl Printer {
    pub fn of_trace(trace: &Trace, target: &Target) -> Self {
        let title = title(&trace.name, &trace.collective, trace.pieces);
        let symmetry = Symmetry::clone(&trace.action);
        Self {
            title,
            origins: trace.origins.clone(),
            domains: target.domains.clone(),
            signature: trace.collective.signature().cloned(),
            symmetry,
        }
    }

    pub fn of_schedule(schedule: &Schedule) -> Self {
        let title = title(&schedule.name, &schedule.collective, schedule.pieces);
        let (domains, symmetry) = (schedule.domains.clone(), schedule.symmetry.clone());
        Self {
            title,
            origins: schedule.origins.clone(),
            domains,
            signature: schedule.collective.signature().cloned(),
            symmetry,
        }
    }

    /// Formats a copy as `a, b = c`, a reduction as `a, b = reduce(c, d)`, and a formula likewise.
    pub(super) fn assignment<T: Display>(
        &self,
        destinations: impl IntoIterator<Item = T>,
        sources: impl IntoIterator<Item = T>,
        formula: Option<&Formula>,
    ) -> String {
        let destinations = destinations.into_iter().join(", ");
        let sources = sources.into_iter().map(|source| source.to_string()).collect_vec();
        let value = match (&sources[..], formula) {
            (_, Some(formula)) => formula.describe(sources, self.signature.as_ref()),
            ([only], None) => only.clone(),
            (_, None) => format!("reduce({})", sources.join(", ")),
        };
        format!("{destinations} = {value}")
    }

    /// Starts the text of a form, with a line such as `tasks of ring: allreduce on 4 ranks`.
    pub(super) fn heading(&self, form: &str) -> Text {
        let mut text = Text(format!("{form} of {}\n", self.title));
        if !self.symmetry.is_trivial() {
            text.line(0, format_args!("symmetry: {}", self.symmetry));
        }
        text
    }

    /// Formats the end of a line: any `notes` in brackets, and then the known source lines.
    pub(super) fn ending(
        &self,
        notes: &[String],
        origins: impl IntoIterator<Item = OriginId>,
    ) -> String {
        let notes = (!notes.is_empty()).then(|| format!(" ({})", notes.join(", ")));
        let lines = Some(Origin::describe(&self.origins, origins)).filter(|it| !it.is_empty());
        notes.into_iter().chain(lines.map(|lines| format!("  # {lines}"))).collect()
    }

    /// Returns what there is to say about a move that `rank` makes, besides its places.
    pub(super) fn notes(&self, rank: Rank, one: &Move) -> Vec<String> {
        let is_far = |other| self.domains.separates(rank, other);
        let notes = [
            (one.to.iter().any(|place| is_far(place.rank)), "put"),
            (one.from.iter().any(|place| is_far(place.rank)), "get"),
            (one.multicast.from, "multicast sources"),
            (one.multicast.to, "multicast destinations"),
            (one.applies == Function::Finish, "completes"),
        ];
        notes.into_iter().filter(|&(holds, _)| holds).map(|(_, note)| note.into()).collect()
    }
}

fn title(name: &str, collective: &Collective, pieces: u32) -> String {
    let chunks = if pieces == 1 { String::new() } else { format!("(chunks = {pieces})") };
    let root = match collective.definition {
        Definition::Standard { kind, root } if kind.has_root() => format!(", root {root}"),
        _ => String::new(),
    };
    let ranks = if collective.ranks == 1 { "rank" } else { "ranks" };
    format!("{name}: {}{chunks} on {} {ranks}{root}", collective.name(), collective.ranks)
}

/// Text that is written a line at a time.
pub(super) struct Text(pub String);

impl Text {
    pub fn line(&mut self, depth: usize, line: impl Display) {
        self.0 += &format!("{:indent$}{line}\n", "", indent = 2 * depth);
    }
}
