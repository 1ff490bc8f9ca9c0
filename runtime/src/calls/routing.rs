//! A routing in a rank's memory.

use std::ops::Range;

use hocket_plan::abi::{RoutingLayout, VECTOR_BYTES};
use hocket_plan::{DataType, Experts};

use super::buffer::View;
use crate::error::{Error, Result, usage};

/// Says which ranks each token goes to, and in which rows this rank keeps the tokens that it gets.
/// [`Communicator::route`](crate::Communicator::route) makes one. It lies in memory that the caller
/// owns, and serves any number of calls.
#[derive(Clone, Copy)]
pub struct Routing<'a> {
    pub(crate) experts: Experts,
    pub(crate) ranks: u32,
    pub(crate) memory: View<'a>,
    pub(crate) is_weighted: bool,
}

impl<'a> Routing<'a> {
    /// Describes the routing that `memory` holds, or will hold when the calls that use it run.
    /// `is_weighted` says whether it has been [weighed](crate::Communicator::weigh).
    pub fn in_memory(
        experts: Experts,
        ranks: u32,
        memory: View<'a>,
        is_weighted: bool,
    ) -> Result<Self> {
        let words = RoutingLayout::new(experts, ranks).map_err(Error::Usage)?.words();
        let is_aligned = memory.address().is_multiple_of(VECTOR_BYTES);
        match memory.data_type() == DataType::I32 && memory.len() >= words && is_aligned {
            true => Ok(Self { experts, ranks, memory, is_weighted }),
            false => usage(format!("this routing needs {words} i32s that are aligned to 16 bytes")),
        }
    }

    /// The number of rows that this rank gets, or that each of its experts gets, as i32s.
    pub fn counts(&self) -> View<'a> {
        self.table(self.layout().counts)
    }

    pub(crate) fn check_ranks(&self, ranks: u32) -> Result<()> {
        match self.ranks == ranks {
            true => Ok(()),
            false => usage(format!("the routing is for {} ranks, not {ranks}", self.ranks)),
        }
    }

    pub(crate) fn layout(&self) -> RoutingLayout {
        RoutingLayout::new(self.experts, self.ranks).expect("it has been checked")
    }

    pub(crate) fn table(&self, words: Range<usize>) -> View<'a> {
        self.memory.part(words)
    }
}
