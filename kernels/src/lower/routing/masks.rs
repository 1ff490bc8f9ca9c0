//! Finds the tokens that a place holds in a block's slice.
//!
//! In the page of a routed program, a place has a *mask* instead of a length, with a bit for each
//! token of the slice. A slot of scratch stores the tokens of its mask without gaps, so one put can
//! send exactly those.

use hocket_plan::Registered;
use hocket_plan::abi::{EntryKind, RoutedEntry};

use super::tables::{Choices, count_ones, rows_before};
use crate::ir::Val;
use crate::lower::block::ThreadBlock;
use crate::lower::parameters::{routing, typed_work, work};
use crate::lower::variant::Variant;

/// The number of tokens whose choices a thread reads before it uses the first of them.
const TOKENS_AT_ONCE: u32 = 4;

/// The difference between the numbers of consecutive tokens in a slice.
pub fn token_step<'a>(block: ThreadBlock<'_, 'a>, variant: Variant) -> Val<'a> {
    match variant.registered_routed() {
        Registered::NEITHER => work!(block, slices) >> typed_work!(block, sharing),
        _ => block.ir.u32(1),
    }
}

/// The number of a row's elements that a block has, given the index of the first of them.
pub fn own_columns<'a>(block: ThreadBlock<'_, 'a>, first: Val<'a>) -> Val<'a> {
    typed_work!(block, row).saturating_sub(first).min(typed_work!(block, slice_columns))
}

/// The tokens of one place in one slice.
pub struct SliceTokens<'a> {
    /// The place's part or slot.
    pub index: Val<'a>,
    /// The number of the slice's first token, among those of its home.
    pub first: Val<'a>,
    /// The same number among the tokens of all ranks.
    pub first_of_all: Val<'a>,
    /// Whether the place holds all tokens, wherever they are routed.
    pub has_all: Val<'a>,
    pub mask: Val<'a>,
    /// If peers address any operand: whether the place is in such an operand, and the row of its
    /// first token there.
    pub registered_row: Option<(Val<'a>, Val<'a>)>,
}

impl<'a> SliceTokens<'a> {
    /// `kind`, `index` and `detail` are those of an entry, without their types. If the entry is no
    /// place, nothing is read.
    pub fn find(
        block: ThreadBlock<'_, 'a>,
        variant: Variant,
        [kind, index, detail]: [Val<'a>; 3],
        (tile, slice): (Val<'a>, Val<'a>),
    ) -> Self {
        let (ir, step, capacity) =
            (block.ir, token_step(block, variant), routing!(block, capacity));
        let [is_place, is_callers] =
            [EntryKind::Counter, EntryKind::Scratch].map(|it| kind.below(it as u64));
        let below = |word: Val<'a>, shift: u32| word & ((1 << shift) - 1);
        let rank = |word, shift: u32| below(word >> u64::from(shift), RoutedEntry::RANK_BITS);
        let [first_rank, last_rank] =
            [RoutedEntry::FIRST_SHIFT, RoutedEntry::LAST_SHIFT].map(|shift| rank(detail, shift));
        let has_all = last_rank.below(first_rank);

        let (most, in_chunk) =
            (typed_work!(block, slice_granules), typed_work!(block, chunk_granules).narrow());
        let chunk_start = below(detail, RoutedEntry::FIRST_SHIFT) * in_chunk;
        let registered = variant.registered_routed();
        let first = chunk_start
            + match registered {
                Registered::NEITHER => tile * most * step + (slice >> typed_work!(block, sharing)),
                _ => (tile * work!(block, slices) + slice) * most,
            };
        let end = (is_callers & has_all).select(routing!(block, tokens), capacity);
        let remaining = end.min(chunk_start + in_chunk).saturating_sub(first);
        let count = is_place.select(((remaining + step - 1) / step).min(most), 0);
        let first_of_all = rank(index, RoutedEntry::HOME_SHIFT) * capacity + first;

        let mask = ir.var(has_all.select(((ir.u64(1) << count.wide()) - 1).narrow(), 0));
        let own = routing!(block, own_experts);
        let (first_expert, experts) = (first_rank * own, (last_rank - first_rank + 1) * own);
        let searched = has_all.select(ir.u32(0), count);
        ir.count(ir.var(ir.u32(0)), searched, ir.u32(TOKENS_AT_ONCE), |start| {
            ir.keep_loop_rolled();
            ir.for_each(routing!(block, groups), |group| {
                ir.keep_loop_rolled();
                let load = |offset: u32| {
                    let row = start + u64::from(offset);
                    (row, Choices::load(block, first_of_all + row * step, group, row.below(count)))
                };
                for (row, choices) in Vec::from_iter((0..TOKENS_AT_ONCE).map(load)) {
                    let is_routed = choices.are_among(first_expert, experts).reduce(|a, b| a | b);
                    let bit = is_routed.expect("a group has choices").narrow();
                    mask.set(mask.get() | bit << row);
                }
            });
        });
        let index = below(index, RoutedEntry::HOME_SHIFT);
        let registered_row = (registered != Registered::NEITHER).then(|| {
            let is_side =
                |own: EntryKind, is_registered| kind.is(own as u64) & ir.bool(is_registered);
            let is_registered = is_side(EntryKind::Input, registered.input)
                | is_side(EntryKind::Output, registered.output);
            let row = rows_before(block, first_rank, first_of_all, is_registered & count.is_not(0));
            // The operand's own rank reports that its rows do not fit.
            let fits = routing!(block, operand_rows).at_least(row + count_ones(block, mask.get()));
            mask.set((fits | !is_registered).select(mask.get(), 0));
            (is_registered, row)
        });
        Self { index, first, first_of_all, has_all, mask: mask.get(), registered_row }
    }
}
