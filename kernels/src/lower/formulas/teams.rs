//! Divides the rows of a batch of moves among teams of warps, and each row among a team's warps.
//!
//! A *task* is one row of one move. In each *round*, every team takes the next task.

use hocket_plan::abi::{SPAN_ELEMENTS, UNIT_ELEMENTS};

use super::Context;
use crate::ir::Val;
use crate::lower::block::ThreadBlock;
use crate::lower::page::{Batch, Page};
use crate::lower::parameters::{typed_work, work};
use crate::lower::routing::own_columns;

const SPAN: u64 = SPAN_ELEMENTS as u64;

/// The index in its row of the first element that this block has. That is zero unless several
/// blocks share the row.
pub fn first_column<'a>(block: ThreadBlock<'_, 'a>) -> Val<'a> {
    let sharer = block.index() & ((block.ir.u32(1) << typed_work!(block, sharing)) - 1);
    sharer * typed_work!(block, slice_columns)
}

/// The number of spans that hold `elements` elements.
pub fn spans_for(elements: Val<'_>) -> Val<'_> {
    (elements + (SPAN - 1)) / SPAN
}

/// Consecutive spans of one task. Rows, columns and spans are counted within the block's slice.
#[derive(Clone, Copy)]
pub struct Strip<'a> {
    /// The index in the page of the move's first source.
    pub first_place: Val<'a>,
    /// The index in the table of the page's first entry.
    pub page_start: Val<'a>,
    pub row: Val<'a>,
    /// The index of the row's first element.
    pub row_start: Val<'a>,
    /// The number of elements in this row, or zero if the warp has no task.
    pub row_length: Val<'a>,
    /// The index in the row of the strip's first element.
    pub column: Val<'a>,
    /// The number of spans in the rows before this one.
    pub earlier_spans: Val<'a>,
    pub spans: u32,
}

impl<'a> Strip<'a> {
    /// The index in the row of a thread's first element.
    pub fn column_of(self, thread: Val<'a>) -> Val<'a> {
        self.column + thread * u64::from(UNIT_ELEMENTS)
    }

    /// The number of the row's elements from a thread's unit in one of the spans on.
    pub fn remaining(self, span: u32, thread: Val<'a>) -> Val<'a> {
        self.row_length.saturating_sub(self.column_of(thread) + u64::from(span) * SPAN)
    }

    pub fn has_data(self, span: u32) -> Val<'a> {
        (self.column + u64::from(span) * SPAN).below(self.row_length)
    }

    /// The index in the row of the strip's first span.
    pub fn first_span(self) -> Val<'a> {
        self.column / SPAN
    }

    /// Returns a strip that has no data unless `condition` holds.
    pub fn only_if(self, condition: Val<'a>) -> Self {
        Self { row_length: condition.select(self.row_length, 0), ..self }
    }

    /// A strip of `spans` spans, which starts `skipped` spans after this one.
    pub fn part(self, skipped: u32, spans: u32) -> Self {
        Self { column: self.column + u64::from(skipped) * SPAN, spans, ..self }
    }
}

/// One warp's work in one round.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    /// The warp's first strip.
    pub strip: Strip<'a>,
    /// The number of warps in the team, unless their first strips are known to cover the row.
    members: Option<Val<'a>>,
    member: Val<'a>,
    /// The number of spans in the rows of the teams before this one.
    pub earlier_teams_spans: Val<'a>,
    /// The lowest bit of the round's number.
    pub parity: Val<'a>,
}

/// How much of a row each warp holds.
#[derive(Clone, Copy)]
pub enum Width {
    /// A team has a warp for each span. That needs the fewest instructions in each warp, and so
    /// suits a batch that [is short](Teams::is_short).
    Short,
    /// A strip has this many spans, and a row can be longer than all strips of a team together.
    Strips(u32),
}

#[derive(Clone, Copy)]
pub struct Teams<'k, 'a> {
    pub context: Context<'k, 'a>,
    pub has_rows: bool,
    pub reduces_rows: bool,
    /// The numbers of a move's sources and of its destinations.
    pub places: (u32, u32),
}

impl<'a> Teams<'_, 'a> {
    /// Returns the length of a row and the number of rows, if strips have so many spans.
    fn rows(self, spans: u32) -> (Val<'a>, Val<'a>) {
        let Context { block, variant, .. } = self.context;
        if self.has_rows {
            return (typed_work!(block, slice_columns), typed_work!(block, slice_granules));
        }
        let elements = work!(block, slice_bytes) / u64::from(variant.element_bytes());
        let length = spans * SPAN_ELEMENTS;
        (block.ir.u32(length), (elements + u64::from(length - 1)) / u64::from(length))
    }

    /// The size of a team in a short batch. It is a power of two, which makes division cheap.
    fn short_team(self) -> Val<'a> {
        let (block, one) = (self.context.block, self.context.block.ir.u32(1));
        if self.has_rows { one << typed_work!(block, slice_spans_log) } else { one }
    }

    /// Whether longer strips would be of no use, because there is a warp for each span of the
    /// batch, or because a row has only one span.
    pub fn is_short(self, batch: Batch<'a>) -> Val<'a> {
        let (ir, members) = (self.context.block.ir, self.short_team());
        let fits = self.context.warp().count().at_least(self.rows(1).1 * batch.moves * members);
        fits | ir.bool(self.has_rows) & members.is(1)
    }

    /// Runs `body` for each of the warp's tasks. If a team's warps meet at the block's barriers,
    /// all warps run `body` in every round, and those without a task get a row of length zero.
    pub fn for_each_task(self, batch: Batch<'a>, width: Width, body: impl FnOnce(Task<'a>)) {
        let (block, ir, warp) = (self.context.block, self.context.block.ir, self.context.warp());
        let spans = if let Width::Strips(spans) = width { spans } else { 1 };
        let (row_length, rows) = self.rows(spans);
        let (tasks, row_spans) = (rows * batch.moves, spans_for(row_length));
        let members = match width {
            _ if !self.has_rows => ir.u32(1),
            Width::Short => self.short_team(),
            Width::Strips(_) => {
                ((row_spans + u64::from(spans - 1)) / u64::from(spans)).min(warp.count())
            }
        };
        let (teams, team) = (warp.count() / members, warp.index() / members);
        let (member, is_in_team) = (warp.index() - team * members, team.below(teams));
        let has_barriers = match self.reduces_rows {
            true => !self.context.shares_rows(),
            false => ir.bool(false),
        };

        let (parity, size) = (ir.var(ir.u32(0)), self.context.variant.element_bytes());
        ir.count(ir.var(ir.u32(0)), tasks, teams, |first_task| {
            let has_task = is_in_team & (first_task + team).below(tasks);
            let task = has_task.select(first_task + team, 0);
            let row = task / batch.moves;
            let index = task - row * batch.moves;
            let first_place = batch.first + index * (batch.sources + batch.destinations);
            let own_length = if self.context.variant.is_routed() {
                self.routed_length(first_place, row)
            } else {
                let count = Page::of(block).get(first_place).length() / u64::from(size);
                count.saturating_sub(row * row_length).min(row_length)
            };
            let strip = Strip {
                first_place,
                page_start: batch.page_start,
                row,
                row_start: row * row_length,
                row_length: has_task.select(own_length, 0),
                column: member * (u64::from(spans) * SPAN),
                earlier_spans: row * row_spans,
                spans,
            };
            let may_be_longer = self.has_rows && matches!(width, Width::Strips(_));
            ir.when(has_barriers | strip.has_data(0), || {
                block.mark_source(batch.entry_of(index));
                body(Task {
                    strip,
                    members: may_be_longer.then_some(members),
                    member,
                    earlier_teams_spans: team * row_spans,
                    parity: parity.get(),
                });
            });
            parity.set(parity.get() ^ 1);
        });
    }

    /// The length of a token's row, or zero if none of the move's destinations holds the token.
    fn routed_length(self, first_place: Val<'a>, row: Val<'a>) -> Val<'a> {
        let (block, (sources, destinations)) = (self.context.block, self.places);
        let mask = |position: u32| Page::of(block).get(first_place + u64::from(position)).length();
        let held = (sources..sources + destinations).map(mask).reduce(|a, b| a | b);
        let is_held = (held.expect("a move has a destination") >> row).has(1);
        is_held.select(own_columns(block, first_column(block)), 0)
    }

    /// Runs `body` for all of the warp's strips of a row.
    pub fn for_each_strip(self, task: Task<'a>, body: impl FnOnce(Strip<'a>)) {
        match task.members {
            Some(members) => self.every(task.strip, members, body),
            None => body(task.strip),
        }
    }

    /// Runs `body` for the warp's share of the spans that come after its team's first strips.
    pub fn for_further_spans(self, task: Task<'a>, body: impl FnOnce(Strip<'a>)) {
        if let Some(members) = task.members {
            let column = (members * u64::from(task.strip.spans) + task.member) * SPAN;
            self.every(Strip { column, spans: 1, ..task.strip }, members, body);
        }
    }

    fn every(self, first: Strip<'a>, members: Val<'a>, body: impl FnOnce(Strip<'a>)) {
        let (ir, step) = (self.context.block.ir, members * (u64::from(first.spans) * SPAN));
        ir.count(ir.var(first.column), first.row_length, step, |column| {
            body(Strip { column, ..first })
        });
    }
}
