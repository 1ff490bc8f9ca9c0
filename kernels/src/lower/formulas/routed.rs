//! Finds a token in a place of a routed program, and accesses its rows in routed operands.
//!
//! A row that lies beyond its operand counts as missing, so no routing can make a kernel access
//! memory out of bounds.

use hocket_plan::Element;
use hocket_plan::abi::{Access, CHOICE_GROUP, SPAN_ELEMENTS, UNIT_ELEMENTS};
use inkwell::values::InstructionOpcode as Opcode;

use super::Context;
use super::runs::{Run, Runs};
use super::teams::{Strip, first_column, spans_for};
use crate::ir::Val;
use crate::lower::page::Page;
use crate::lower::parameters::{self, routing, typed_work};
use crate::lower::routing::{count_ones, token_step};

/// Turns a task's strip into that of the place at `position`. The result has no data unless the
/// place holds the task's token, and its row is counted from the place's address.
pub fn strip_in<'a>(
    context: Context<'_, 'a>,
    strip: Strip<'a>,
    position: u32,
    access: Access,
) -> Strip<'a> {
    let block = context.block;
    if !context.variant.is_routed() {
        return strip;
    }
    let mask = Page::of(block).get(strip.first_place + u64::from(position)).length();
    let strip = strip.only_if((mask >> strip.row).has(1));
    if !matches!(access, Access::Dense | Access::Packets | Access::Lines) {
        return Strip { row: strip.row * token_step(block, context.variant), ..strip };
    }
    let (earlier, columns) =
        ((block.ir.u32(1) << strip.row) - 1, typed_work!(block, slice_columns));
    let row = count_ones(block, mask & earlier);
    Strip { row, row_start: row * columns, earlier_spans: row * spans_for(columns), ..strip }
}

/// One thread's access to one token in a routed operand.
#[derive(Clone, Copy)]
pub struct Token<'k, 'a> {
    pub runs: Runs<'k, 'a>,
    /// The operand's position.
    pub operand: usize,
    /// The token's number among those of all ranks.
    pub number: Val<'a>,
    pub strip: Strip<'a>,
    pub thread: Val<'a>,
}

impl<'a> Token<'_, 'a> {
    /// Reads one of the token's items in the table of rows. Returns the row, and whether it exists.
    fn row(self, choice: Val<'a>, is_read: Val<'a>) -> (Val<'a>, Val<'a>) {
        let block = self.runs.context.block;
        let row = block.backend.load(self.item(choice), 4, is_read).lane(0) - 1;
        (row, row.below(routing!(block, operand_rows)))
    }

    fn item(self, choice: Val<'a>) -> Val<'a> {
        let block = self.runs.context.block;
        routing!(block, rows) + (self.number * routing!(block, row_width) + choice).wide() * 4
    }

    /// Runs `body` with each of the token's rows and the position of its choice, in order.
    fn for_each_row(self, body: impl FnOnce(Val<'a>, Val<'a>)) {
        let (block, ir) = (self.runs.context.block, self.runs.context.block.ir);
        let width = self.strip.has_data(0).select(routing!(block, row_width), 0);
        ir.count(ir.var(ir.u32(0)), width, ir.u32(CHOICE_GROUP), |first| {
            ir.keep_loop_rolled();
            let has_several = width.is_not(1);
            let halves =
                [0, 16].map(|it| block.backend.load(self.item(first) + it, 16, has_several));
            let items = halves.into_iter().flat_map(Val::split).zip(0..);
            let pending = ir.var(items.fold((!has_several).narrow(), |mask, (item, at)| {
                mask | item.is_not(0).narrow() << at
            }));
            ir.repeat_while(
                || pending.get().is_not(0),
                || {
                    ir.keep_loop_rolled();
                    let (before, less) = (pending.get(), pending.get() - 1);
                    let choice = first + count_ones(block, before ^ less) - 1;
                    pending.set(before & less);
                    let (row, exists) = self.row(choice, ir.bool(true));
                    ir.when(exists, || body(row, choice));
                },
            );
        });
    }

    /// Returns the thread's unit in each span of a row.
    fn units(self, row: Val<'a>, exists: Val<'a>) -> Vec<Run<'a>> {
        let (block, size) = (self.runs.context.block, u64::from(self.runs.element_bytes));
        let [address, _, row_stride, _] =
            parameters::operand(block, block.ir.u32(self.operand as u32));
        let column = first_column(block) + self.strip.column_of(self.thread);
        let first = address + row.wide() * row_stride + column.wide() * size;
        let unit = |span: u32| Run {
            start: first + u64::from(span * SPAN_ELEMENTS) * size,
            remaining: self.strip.only_if(exists).remaining(span, self.thread),
        };
        (0..self.strip.spans).map(unit).collect()
    }

    /// Reads the token's only row.
    pub fn load(self) -> Vec<Val<'a>> {
        let (row, exists) = self.row(self.runs.context.block.ir.u32(0), self.strip.has_data(0));
        self.runs.load(&self.units(row, exists))
    }

    /// Returns the bits of the weighted sum of the token's rows in f32.
    pub fn load_weighted(self, element: Element) -> Vec<Val<'a>> {
        let (context, block) = (self.runs.context, self.runs.context.block);
        let (ir, one) = (block.ir, block.ir.f32(1.0));
        let repeated = |number| Val::join(&[number; UNIT_ELEMENTS as usize]);
        let sums: Vec<_> = (0..self.strip.spans).map(|_| ir.var(repeated(ir.f32(0.0)))).collect();
        self.for_each_row(|row, choice| {
            let choices = routing!(block, choice_count);
            let is_weighted = routing!(block, is_weighted).is_not(0) & choice.below(choices);
            let address = routing!(block, weights) + (self.number * choices + choice).wide() * 4;
            let weight = block.backend.load(address, 4, is_weighted).lane(0).reinterpret(one.ty());
            let units = self.runs.load(&self.units(row, ir.bool(true)));
            let weight = repeated(is_weighted.select(weight, one));
            for (sum, words) in sums.iter().zip(units) {
                let product = context.widen(element, words).binary(Opcode::FMul, weight);
                sum.set(sum.get().binary(Opcode::FAdd, product));
            }
        });
        sums.iter().map(|sum| sum.get().reinterpret(ir.words(UNIT_ELEMENTS).ty())).collect()
    }

    /// Writes each span's words to all of the token's rows, with each span's scales if it has any.
    pub fn store(self, words: &[Val<'a>], scales: &[Val<'a>]) {
        let (block, thread) = (self.runs.context.block, self.thread);
        self.for_each_row(|row, _| {
            self.runs.store(&self.units(row, block.ir.bool(true)), words);
            for (scales, span) in scales.iter().zip(0..) {
                let own = thread.is(0).select(scales.lane(0), scales.lane(1));
                let exists = thread.below(2) & self.strip.has_data(span);
                block.backend.store(self.scale(row, span), Val::join(&[own]), 4, exists);
            }
        });
    }

    /// The address of a span's first scale in the first thread, and of its second in the second.
    fn scale(self, row: Val<'a>, span: u32) -> Val<'a> {
        let (block, length) = (self.runs.context.block, u64::from(Element::BLOCK));
        let start = first_column(block) + self.strip.part(span, 1).column;
        let (height, column) = (routing!(block, scale_rows), start / length + self.thread);
        let matrix = row / height;
        let columns = matrix.wide() * (typed_work!(block, row) / length).wide() + column.wide();
        routing!(block, scales) + (columns * height.wide() + (row - matrix * height).wide()) * 4
    }
}
