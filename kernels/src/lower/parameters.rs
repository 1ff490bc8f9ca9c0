//! Reads the parameters that a kernel was launched with.
//!
//! Each use emits a new load. Parameters are cheap to read, so the lowering reads one where it is
//! needed and does not hold it in a register.

use std::mem::offset_of;

use hocket_plan::abi::{CollectiveLaunch, FusedLaunch, ListLaunch, OperandMemory, Tensor};

use super::block::ThreadBlock;
use crate::ir::Val;

/// Reads a field of the launch's [`hocket_plan::abi::Work`].
macro_rules! work {
    ($block:expr, $field:ident) => {
        $crate::lower::parameters::field(
            $block,
            std::mem::offset_of!(hocket_plan::abi::Work, $field),
            size_of_val(&hocket_plan::abi::Work::default().$field),
        )
    };
}
pub(super) use work;

/// Reads an element of an array in the launch's [`hocket_plan::abi::Work`].
macro_rules! work_element {
    ($block:expr, $array:ident[$index:expr]) => {{
        let bytes = size_of_val(&hocket_plan::abi::Work::default().$array[0]);
        let start = std::mem::offset_of!(hocket_plan::abi::Work, $array);
        $crate::lower::parameters::field($block, start + $index * bytes, bytes)
    }};
}
pub(super) use work_element;

/// Reads a field of the launch's [`hocket_plan::abi::TypedWork`].
macro_rules! typed_work {
    ($block:expr, $field:ident) => {
        $crate::lower::parameters::field(
            $block,
            std::mem::offset_of!(hocket_plan::abi::CollectiveLaunch, typed.$field),
            size_of_val(&hocket_plan::abi::TypedWork::default().$field),
        )
    };
}
pub(super) use typed_work;

/// Reads a field of the launch's [`hocket_plan::abi::RoutingWork`].
macro_rules! routing {
    ($block:expr, $field:ident) => {
        $crate::lower::parameters::field(
            $block,
            std::mem::offset_of!(hocket_plan::abi::CollectiveLaunch, typed.routing.$field),
            size_of_val(&hocket_plan::abi::RoutingWork::default().$field),
        )
    };
}
pub(super) use routing;

/// Brings the parameters into the cache, apart from long lists. The first read of each cache line
/// would otherwise delay the call, one line after another.
pub fn prefetch(block: ThreadBlock, bytes: u32) {
    const LINE_BYTES: usize = 64;
    let most = size_of::<CollectiveLaunch>().max(offset_of!(FusedLaunch, segments));
    let lines = (0..most.min(bytes as usize)).step_by(LINE_BYTES);
    let words = lines.map(|offset| field(block, offset, 4));
    block.backend.spill(words.reduce(|a, b| a ^ b).expect("there are parameters"));
}

/// Reads the [`OperandMemory`] of the operand at `index`, as its four words.
pub fn operand<'a>(block: ThreadBlock<'_, 'a>, index: Val<'a>) -> [Val<'a>; 4] {
    let start = index * size_of::<OperandMemory>() as u64
        + offset_of!(CollectiveLaunch, typed.operands) as u64;
    let fields = [
        offset_of!(OperandMemory, address),
        offset_of!(OperandMemory, part_stride),
        offset_of!(OperandMemory, granule_stride),
        offset_of!(OperandMemory, element_stride),
    ];
    fields.map(|field| read(block, start + field as u64, 8))
}

/// Reads the start and the end of the tensors of the operand at `index`, which is a list.
pub fn list<'a>(block: ThreadBlock<'_, 'a>, index: usize) -> [Val<'a>; 2] {
    [0, 4].map(|half| field(block, offset_of!(CollectiveLaunch, typed.lists) + 8 * index + half, 4))
}

/// Reads the field at `offset` of the [`Tensor`] at `index`.
pub fn tensor<'a>(block: ThreadBlock<'_, 'a>, index: Val<'a>, offset: usize) -> Val<'a> {
    let start = offset_of!(ListLaunch, tensors) + offset;
    read(block, index * size_of::<Tensor>() as u64 + start as u64, 8)
}

/// Reads the word of the argument at `index`.
pub fn argument<'a>(block: ThreadBlock<'_, 'a>, index: u8) -> Val<'a> {
    field(block, offset_of!(CollectiveLaunch, typed.arguments) + 8 * usize::from(index), 8)
}

/// Reads a field of the transfer kernel's [`hocket_plan::abi::TransferLaunch`], given its size.
macro_rules! launch {
    ($block:expr, $field:ident, $bytes:literal) => {
        $crate::lower::parameters::field(
            $block,
            std::mem::offset_of!(hocket_plan::abi::TransferLaunch, $field),
            $bytes,
        )
    };
}
pub(super) use launch;

/// Reads an integer whose offset in the parameters is known at compile time.
pub fn field<'a>(block: ThreadBlock<'_, 'a>, offset: usize, bytes: usize) -> Val<'a> {
    read(block, block.ir.u32(offset as u32), bytes)
}

/// Reads an integer whose offset in the parameters is computed at run time.
pub fn read<'a>(block: ThreadBlock<'_, 'a>, offset: Val<'a>, bytes: usize) -> Val<'a> {
    let ty = block.ir.u64(0).resize(8 * bytes as u32).ty();
    block.ir.at(block.backend.parameters(), offset, ty).get()
}
