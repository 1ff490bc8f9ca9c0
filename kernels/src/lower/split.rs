//! Decides what each launch of a [split](Stages) call does. Only routed programs can be split, so
//! for all others these methods add no code.

use hocket_plan::abi::{Stages, flags};

use super::block::ThreadBlock;
use super::parameters::work;
use super::variant::Variant;
use crate::ir::Val;

#[derive(Clone, Copy)]
pub struct Split<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    pub is_possible: bool,
}

impl<'k, 'a> Split<'k, 'a> {
    pub fn new(block: ThreadBlock<'k, 'a>, variant: Variant) -> Self {
        Self { block, is_possible: variant.is_routed() }
    }

    pub fn runs(self, stages: Stages) -> Val<'a> {
        match self.is_possible {
            true => work!(self.block, stages).is(stages as u64),
            false => self.block.ir.bool(stages == Stages::All),
        }
    }

    pub fn first_tile(self) -> Val<'a> {
        match self.is_possible {
            true => self.runs(Stages::Receiving).select(work!(self.block, tiles) - 1, 0),
            false => self.block.ir.u32(0),
        }
    }

    /// Whether this launch runs the stage whose header has the tag `tag`.
    pub fn has_stage(self, tag: Val<'a>, tile: Val<'a>) -> Val<'a> {
        if !self.is_possible {
            return self.block.ir.bool(true);
        }
        let is_late = tag.has(flags::RECEIVES) & (tile + 1).is(work!(self.block, tiles));
        !is_late.select(self.runs(Stages::Sending), self.runs(Stages::Receiving))
    }

    /// Whether the network may still be sending the requests of a tile when the launch ends. On the
    /// CPU, only a running launch is sure to serve the network.
    pub fn leaves_requests(self, next_tile: Val<'a>) -> Val<'a> {
        match self.is_possible && !self.block.backend.is_resumable() {
            true => self.runs(Stages::Sending) & next_tile.is(work!(self.block, tiles)),
            false => self.block.ir.bool(false),
        }
    }
}
