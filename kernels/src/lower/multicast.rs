//! Decides whether the sources or the destinations of a move go through the NVLink switch (NVLS).
//!
//! A side of a move that does not go through the switch uses the address of each member of the
//! group instead. Both ways access the same memory, so the ranks need not agree on which one they
//! use. The switch takes only whole, aligned vectors. So a call with an odd length does without it
//! for its last slice, and a call with misaligned buffers for all its slices.

use hocket_plan::Sides;
use hocket_plan::abi::{EntryKind, MoveShape, flags};

use super::arithmetic::{Reduction, reductions};
use super::block::ThreadBlock;
use super::parameters::{work, work_element};
use super::variant::Variant;
use crate::backend::{Multimem, switch_reduces};
use crate::ir::Val;

/// The reductions that the switch can perform, each with its code.
pub fn switch_reductions() -> impl Iterator<Item = (u32, Reduction)> {
    reductions().filter(|&(_, (data_type, operator))| switch_reduces(data_type, operator))
}

/// How one entry point uses the switch.
#[derive(Clone, Copy)]
pub struct Multicast<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    multimem: Option<&'k dyn Multimem<'a>>,
    /// The sides for which this entry point contains code that uses the switch.
    supported: Sides,
    is_general: bool,
}

impl<'k, 'a> Multicast<'k, 'a> {
    pub fn new(block: ThreadBlock<'k, 'a>, variant: Variant) -> Self {
        let is_wanted = variant.uses_multicast() && variant.is_aligned();
        let multimem = block.backend.multimem().filter(|_| is_wanted);
        let ((data_type, operator), is_general) = (variant.reduction(), variant.is_general());
        let may_reduce = is_general || switch_reduces(data_type, operator);
        let supported = Sides { from: multimem.is_some() && may_reduce, to: multimem.is_some() };
        Self { block, multimem, supported, is_general }
    }

    pub fn is_supported(self) -> bool {
        self.multimem.is_some()
    }

    /// The switch's instructions. They exist if any move has [`sides`](Self::sides) that use them.
    pub fn multimem(self) -> &'k dyn Multimem<'a> {
        self.multimem.expect("a side of the move goes through the switch")
    }

    /// The sides that go through the switch in the code for moves of this shape.
    pub fn sides(self, shape: MoveShape) -> Sides {
        let (wanted, supported) = (shape.multicast, self.supported);
        Sides { from: wanted.from && supported.from, to: wanted.to && supported.to }
    }

    /// Whether this call uses the switch for sources, and whether it does for destinations, in the
    /// moves that allow it. Only the general kernel decides this at run time.
    pub fn is_enabled(self) -> [Val<'a>; 2] {
        let (block, ir, Sides { from, to }) = (self.block, self.block.ir, self.supported);
        if !self.is_general || !to {
            return [from, to].map(|side| ir.bool(side));
        }
        let matches =
            switch_reductions().map(|(code, _)| work!(block, reduction).is(u64::from(code)));
        let is_wanted = work!(block, uses_multicast).is_not(0);
        [is_wanted & matches.fold(ir.bool(false), |any, is| any | is), is_wanted]
    }

    /// Whether a place with this tag stands for a whole group, and this call uses the switch for
    /// it.
    pub fn is_switched(self, tag: Val<'a>) -> Val<'a> {
        let [from, to] = self.is_enabled();
        from & tag.has(flags::MULTICAST_FROM) | to & tag.has(flags::MULTICAST_TO)
    }

    /// Returns the multicast address of a place, given the address of this rank's copy of it.
    pub fn address(self, tag: Val<'a>, own: Val<'a>) -> Val<'a> {
        let block = self.block;
        let shift = |index: usize, base| work_element!(block, multicast[index]) - base;
        let is = |kind: EntryKind| (tag & u64::from(flags::KIND)).is(kind as u64);
        own + is(EntryKind::Input).select(
            shift(0, work!(block, input)),
            is(EntryKind::Output)
                .select(shift(1, work!(block, output)), shift(2, work!(block, workspace))),
        )
    }
}
