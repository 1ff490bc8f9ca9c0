//! Runs the moves that are not plain: those that apply a formula, or whose places are not dense.
//!
//! A slice is cut into rows, and a row into *spans* of 256 elements. Each thread of a warp has a
//! *unit* of 8 elements in a span. A warp holds a *strip* of one or more consecutive spans in its
//! registers, and the warps of a block that work on one row are a *team*. A move that has no use
//! for rows treats each strip as a row.
//!
//! | Module | What it is for |
//! | --- | --- |
//! | `mover` | The entry to this module: runs a formula phase by phase |
//! | `teams` | Dividing rows among teams, and a row among a team's warps |
//! | `totals` | Reducing along a row |
//! | `evaluation` | Computing the nodes of the formula for one span |
//! | `scaling` | The operators `avg` and `premulsum` |
//! | `accesses` | Reading and writing the units of one place |
//! | `flagged` | Accessing packets and lines |
//! | `routed` | Finding a token in a place of a routed program |
//! | `runs` | Accessing bytes that may be misaligned, or lie in a list of tensors |
//! | `warp` | Running code in all threads of a warp, which the CPU does one after another |

mod accesses;
mod evaluation;
mod flagged;
mod mover;
mod routed;
mod runs;
mod scaling;
mod teams;
mod totals;
mod warp;

pub use mover::FormulaMover;
pub use teams::first_column;

use crate::ir::Val;
use crate::lower::block::ThreadBlock;
use crate::lower::parameters::typed_work;
use crate::lower::variant::Variant;
use crate::lower::wait::Waiter;

/// What all parts of this module need to know about the kernel and the tile.
#[derive(Clone, Copy)]
pub struct Context<'k, 'a> {
    pub block: ThreadBlock<'k, 'a>,
    pub variant: Variant<'k>,
    pub waiter: &'k Waiter<'k, 'a>,
    /// The flag that marks packets and lines as new.
    pub flag: Val<'a>,
    /// The half of the workspace that the call uses.
    pub half: Val<'a>,
    /// The factor of a pre-multiplied sum.
    pub factor: Val<'a>,
}

impl<'k, 'a> Context<'k, 'a> {
    fn warp(self) -> warp::Warp<'k, 'a> {
        warp::Warp(self.block)
    }

    /// Whether other blocks have other spans of this block's row.
    fn shares_rows(self) -> Val<'a> {
        match self.block.backend.is_resumable() {
            true => self.block.ir.bool(false),
            false => typed_work!(self.block, sharing).is_not(0),
        }
    }
}
