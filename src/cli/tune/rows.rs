//! Turns the fastest candidates at the measured sizes into the rows of a selection table.

use hocket::Kind;
use hocket_plan::table::{BufferKind, Calls, Row, Section, Table};
use itertools::Itertools;

use super::comparison::Outcome;
use crate::cli::flags::Buffers;
use crate::cli::measure::Case;

/// The choices at the smallest and the largest measured size also apply this many doublings beyond
/// those sizes.
const EXTRAPOLATED_DOUBLINGS: u32 = 1;

/// The rows for the measured cases. Each power of two gets the choice of the nearest measured size.
/// Where the default selection was kept, the row forces nothing.
pub fn of(cases: &[Case], outcomes: &[Outcome], is_invariant: bool) -> Vec<Row> {
    let calls = |case: &Case| Calls {
        call: case.subject.clone(),
        dtype: Some(case.trial.data_type),
        buffers: Some(match case.buffers {
            Buffers::Plain => BufferKind::Plain,
            Buffers::Registered => BufferKind::Registered,
        }),
        invariant: is_invariant && case.trial.collective.kind().is_none_or(Kind::reduces),
        ..Calls::default()
    };
    let log = |case: &Case| case.bytes().next_power_of_two().ilog2();
    let row = |(index, (case, outcome)): (usize, (&Case, &Outcome))| {
        let midway = |other: Option<&Case>| {
            other.filter(|other| calls(other) == calls(case)).map(|it| (log(it) + log(case)) / 2)
        };
        let below = midway(index.checked_sub(1).map(|before| &cases[before]));
        let above =
            below.or(log(case).checked_sub(EXTRAPOLATED_DOUBLINGS + 1)).map_or(0, |log| 1 << log);
        let up_to =
            Some(1 << midway(cases.get(index + 1)).unwrap_or(log(case) + EXTRAPOLATED_DOUBLINGS));
        Row { when: Calls { above, up_to, ..calls(case) }, run: outcome.pick.clone() }
    };
    let mut rows = cases.iter().zip(outcomes).enumerate().map(row).collect_vec();
    rows.dedup_by(|next, last| {
        let joins = next.run == last.run && any_size(&next.when) == any_size(&last.when);
        if joins {
            last.when.up_to = next.when.up_to;
        }
        joins
    });
    rows
}

fn any_size(calls: &Calls) -> Calls {
    Calls { above: 0, up_to: None, ..calls.clone() }
}

/// Adds a section to the table. If the table already has a section for the same hardware, the new
/// rows go before the old rows, and old rows that could no longer match are removed.
pub fn insert(table: &mut Table, mut new: Section) {
    let is_alike = |old: &Section| {
        (&old.shape, &old.domains, old.gpus, &old.processor)
            == (&new.shape, &new.domains, new.gpus, &new.processor)
    };
    if let Some(position) = table.sections.iter().position(is_alike) {
        let mut old = table.sections.remove(position).rows;
        old.retain(|row| !is_shadowed(&row.when, &new.rows));
        new.rows.append(&mut old);
    }
    table.sections.insert(0, new);
}

/// Whether `rows` match every size of `calls`, so that a later row for `calls` would never be used.
fn is_shadowed(calls: &Calls, rows: &[Row]) -> bool {
    let alike = rows.iter().filter(|row| any_size(&row.when) == any_size(calls)).collect_vec();
    let mut sizes = (0..u64::BITS).map(|log| 1 << log).filter(|&bytes| calls.has_size(bytes));
    sizes.all(|bytes| alike.iter().any(|row| row.when.has_size(bytes)))
}
