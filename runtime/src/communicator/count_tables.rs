//! The memory that a communicator keeps for uneven calls.

use std::ops::Range;

use crate::calls::View;
use crate::device::Memory;
use crate::error::{Result, usage};

/// What a communicator keeps from one uneven call to the next, so that a warm call allocates
/// nothing.
#[derive(Default)]
pub struct CountTables {
    /// A captured graph may use any of these, so a larger table does not replace a smaller one.
    pub(super) tables: Vec<Memory>,
    /// The words that the host copies to the start of a table.
    pub(super) words: Vec<u64>,
    /// The addresses of a call's parts, each with whether the call writes it.
    parts: Vec<(Range<u64>, bool)>,
}

impl CountTables {
    pub fn bytes(&self) -> u64 {
        self.tables.iter().map(|table| table.bytes).sum()
    }

    /// Checks that no output overlaps another part, unless it is this rank's own input.
    pub fn check_overlaps(&mut self, [inputs, outputs]: [&[View]; 2], rank: usize) -> Result<()> {
        let own = |parts: &[View]| parts[rank.min(parts.len() - 1)].addresses();
        let inputs = inputs.iter().map(View::addresses).enumerate();
        let is_in_place = |position| position == rank.min(inputs.len() - 1);
        let read = inputs.clone().filter(|(at, it)| !is_in_place(*at) || *it != own(outputs));
        self.parts.clear();
        self.parts.extend(read.map(|it| (it.1, false)));
        self.parts.extend(outputs.iter().map(|it| (it.addresses(), true)));
        self.parts.retain(|it| !it.0.is_empty());
        self.parts.sort_unstable_by_key(|it| it.0.start);
        let (mut any_end, mut written_end) = (0, 0);
        for (addresses, is_written) in &self.parts {
            if addresses.start < if *is_written { any_end } else { written_end } {
                return usage("a part of the output overlaps another part");
            }
            any_end = addresses.end.max(any_end);
            written_end = if *is_written { addresses.end } else { written_end };
        }
        Ok(())
    }
}
