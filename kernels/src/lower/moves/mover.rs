//! Chooses how a batch of moves is run: through the switch, by TMA, or by the block's threads.
//!
//! A specialised kernel has code for the exact shape of each of its moves. The general kernel has
//! code for only a few shapes, each with any number of places, and picks among them at run time.

use std::collections::BTreeSet;

use hocket_plan::abi::{Fan, Format, KernelSpec, MoveShape, Routine, flags, reduction_code};
use hocket_plan::{DataType, Element, Operator, Sides};

use super::layout::Unit;
use super::places::{FlagSource, Places};
use super::reduce::Reducer;
use super::reduce_general::{self, GeneralReducer};
use super::segments::Segments;
use super::{shifting, tma};
use crate::ir::Val;
use crate::lower::arithmetic::{Reduction, Scalars};
use crate::lower::block::ThreadBlock;
use crate::lower::call_state::CallState;
use crate::lower::formulas::{Context, FormulaMover};
use crate::lower::multicast::Multicast;
use crate::lower::page::{Batch, Page, Resolved};
use crate::lower::parameters::work;
use crate::lower::variant::Variant;
use crate::lower::wait::Waiter;

/// The reductions that training jobs apply to long messages. A job whose GPU is never idle cannot
/// load a specialised kernel, so the general kernel has a specialised loop for each of these.
const COMMON_REDUCTIONS: [Reduction; 5] = [
    (DataType::F32, Operator::Sum),
    (DataType::Bf16, Operator::Sum),
    (DataType::F16, Operator::Sum),
    (DataType::F32, Operator::Avg),
    (DataType::Bf16, Operator::Avg),
];

/// Emits batches of moves.
pub struct Mover<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    variant: Variant<'k>,
    waiter: &'k Waiter<'k, 'a>,
    flags: FlagSource<'k, 'a>,
    /// The factor of a pre-multiplied sum.
    factor: Val<'a>,
}

impl<'k, 'a> Mover<'k, 'a> {
    pub fn for_schedule(
        block: ThreadBlock<'k, 'a>,
        variant: Variant<'k>,
        waiter: &'k Waiter<'k, 'a>,
        call: &'k CallState<'k, 'a>,
        factor: Val<'a>,
    ) -> Self {
        Self { block, variant, waiter, flags: FlagSource::Clock(call), factor }
    }

    pub fn for_transfers(
        block: ThreadBlock<'k, 'a>,
        variant: Variant<'k>,
        waiter: &'k Waiter<'k, 'a>,
    ) -> Self {
        Self { block, variant, waiter, flags: FlagSource::Page, factor: block.ir.u64(0) }
    }

    /// Runs a batch whose moves have one of `shapes`. `code` is the [`MoveShape::code`] in the
    /// stage's header.
    pub fn run_any_of(&self, shapes: &BTreeSet<MoveShape>, code: Val<'a>, batch: Batch<'a>) {
        let run_own = || shapes.iter().for_each(|&shape| self.run_if_matches(shape, code, batch));
        let (ir, aligned) = (self.block.ir, Mover { variant: self.variant.aligned(), ..*self });
        let is_switched =
            |shape: &&MoveShape| aligned.multicast().sides(**shape) != Sides::default();
        let switched: Vec<_> = shapes.iter().filter(is_switched).collect();
        if self.variant.is_aligned() || switched.is_empty() {
            return run_own();
        }
        // Even in a call that is not aligned, most slices may be fit for the switch.
        let (page, is_fit) = (Page::of(self.block), ir.var(ir.bool(false)));
        ir.when(code.has(3 << MoveShape::MULTICAST_SHIFT), || {
            let [from, to] =
                [batch.first, batch.first + batch.sources].map(|it| page.get(it).tag());
            is_fit.set(from.has(flags::MULTICAST_FROM) | to.has(flags::MULTICAST_TO));
        });
        let run_aligned =
            || switched.iter().for_each(|it| aligned.run_if_matches(**it, code, batch));
        ir.if_else(is_fit.get(), run_aligned, run_own);
    }

    fn run_if_matches(&self, shape: MoveShape, code: Val<'a>, batch: Batch<'a>) {
        let ir = self.block.ir;
        if self.variant.is_general() {
            ir.when(self.covers(shape, code, batch.sources), || self.run_general(shape, batch));
        } else {
            ir.when(code.is(u64::from(shape.code())), || self.run(shape, batch));
        }
    }

    /// Runs a batch whose moves have the given shape.
    pub fn run(&self, shape: MoveShape, batch: Batch<'a>) {
        let routine = shape.routine.zip(self.variant.shape().typing());
        match routine.map(|(position, typing)| &typing.routines[position as usize].1) {
            None => self.run_plain(shape, batch),
            Some(&Routine::Plain(element)) => {
                // Scaled blocks are only copied, and their lengths are whole words.
                let data_type = match element {
                    Element::ScaledFp8 => DataType::U32,
                    _ => element.data_type(self.variant.reduction().0),
                };
                let spec = KernelSpec { data_type, ..self.variant.spec().clone() };
                let variant = Variant::new(&spec, self.variant.is_aligned());
                Mover { variant, ..*self }.run_plain(shape, batch);
            }
            Some(Routine::Formula { formula, from, to, own }) => {
                let FlagSource::Clock(call) = self.flags else {
                    unreachable!("only a schedule has formulas")
                };
                let (&Self { block, variant, waiter, factor, .. }, half) = (self, call.half());
                let flag = self.flags.flag(block, batch, batch.first);
                let context = Context { block, variant, waiter, flag, half, factor };
                FormulaMover::new(context, formula, (from, own.as_ref()), to).run(batch);
            }
        }
    }

    fn run_plain(&self, shape: MoveShape, batch: Batch<'a>) {
        let (block, variant) = (self.block, self.variant);
        let (segments, multicast) = (Segments::new(block, variant, shape), self.multicast());
        let open = |index| {
            block.mark_source(batch.entry_of(index));
            let places = Places::new(block, variant, self.waiter, self.flags, shape, batch, index);
            let rounds_products = variant.shape().typing().is_some();
            (places, Scalars { ranks: work!(block, ranks), factor: self.factor, rounds_products })
        };
        let move_all = || {
            segments.for_each(batch, open, |places, &scalars, units, only| {
                self.move_units(shape, places, scalars, units, only)
            })
        };
        if multicast.sides(shape) != Sides::default() {
            multicast.multimem().fence_aliases();
            move_all();
            return multicast.multimem().fence_aliases();
        }
        if variant.is_copy(shape) && block.backend.tma().is_some() {
            return tma::copy(block, batch);
        }
        // A kernel that returns from a wait resumes at the start of the stage, and would repeat the
        // stage's writes. So it waits for all flagged sources before it writes anything.
        let polls =
            shape.format != Format::Bare && !matches!(shape.sources, Fan::Few { flagged: 0, .. });
        if polls && block.backend.is_resumable() {
            segments.for_each(batch, open, |places, _, units, _| places.await_sources(units));
        }
        move_all();
    }

    fn multicast(&self) -> Multicast<'k, 'a> {
        Multicast::new(self.block, self.variant)
    }

    /// Moves one thread's units. If `only` is given, that is the only destination to write.
    fn move_units(
        &self,
        shape: MoveShape,
        places: &Places<'_, 'a>,
        scalars: Scalars<'a>,
        units: &[Unit<'a>],
        only: Option<Resolved<'a>>,
    ) {
        let (block, multicast) = (self.block, self.multicast());
        let (switched, is_general) = (multicast.sides(shape), self.variant.is_general());
        let specialised = Reducer::new(block, places, self.variant.reduction(), scalars);
        let general = GeneralReducer::new(block, places, scalars);
        let results = match shape.sources {
            _ if switched.from && is_general => general.in_switch(multicast.multimem(), units),
            _ if switched.from => specialised.in_switch(multicast.multimem(), units),
            Fan::Few { flagged, bare } => specialised.unrolled(flagged, bare, units),
            Fan::Many if is_general => general.looped(units),
            Fan::Many => specialised.looped(units),
        };
        // A misaligned load also reads the bytes of the warp's other threads, which a call in place
        // is about to overwrite.
        if shifting::is_needed(block, &units[0]) && units[0].width.bytes() == 16 {
            block.backend.sync_warp();
        }
        match only {
            _ if switched.to => places.write_multicast(multicast.multimem(), units, &results),
            Some(destination) => places.write_only(destination, units, &results),
            None => places.write_all(units, &results),
        }
    }

    /// Whether the general kernel's code for `shape` is the one that runs the moves with the given
    /// [`MoveShape::code`] and number of sources.
    fn covers(&self, shape: MoveShape, code: Val<'a>, sources: Val<'a>) -> Val<'a> {
        let (block, multicast) = (self.block, self.multicast());
        let lacks_lines = shape.format == Format::Lines && block.backend.warp_size() == 1;
        if lacks_lines || multicast.sides(shape) != shape.multicast {
            return block.ir.bool(false);
        }
        let format = code >> u64::from(MoveShape::FORMAT_SHIFT) & 3;
        let has_format = code.is_not(0) & format.is(shape.format as u64);
        if shape.format != Format::Bare {
            return has_format;
        }
        let [from, to] = multicast.is_enabled();
        let from = from & code.has(2 << MoveShape::MULTICAST_SHIFT);
        let to = to & code.has(1 << MoveShape::MULTICAST_SHIFT);
        let is_copy = reduce_general::only_copies(block, sources) & !from & !to;
        has_format
            & from.is(u64::from(shape.multicast.from))
            & to.is(u64::from(shape.multicast.to))
            & is_copy.is(u64::from(!shape.reduces()))
    }

    /// Runs a batch in the general kernel, with a specialised loop if the call has one of the
    /// [`COMMON_REDUCTIONS`].
    fn run_general(&self, shape: MoveShape, batch: Batch<'a>) {
        let (ir, is_aligned) = (self.block.ir, self.variant.is_aligned());
        let is_plain = shape.format == Format::Bare && shape.multicast == Sides::default();
        let is_done = ir.var(ir.bool(false));
        if is_aligned && is_plain && shape.reduces() {
            let cases = COMMON_REDUCTIONS.map(|how| (reduction_code(how.0, how.1), how));
            ir.switch(work!(self.block, reduction), cases, |(data_type, operator)| {
                let spec = KernelSpec::new(self.variant.shape().clone(), data_type, operator);
                Mover { variant: Variant::new(&spec, is_aligned), ..*self }.run(shape, batch);
                is_done.set(ir.bool(true));
            });
        }
        ir.when(!is_done.get(), || self.run(shape, batch));
    }
}
