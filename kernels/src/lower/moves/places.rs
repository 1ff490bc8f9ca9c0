//! Reads the sources of one move and writes its destinations, whatever their formats are.

use std::ops::Range;

use hocket_plan::abi::{EntryKind, Fan, Format, MoveShape, flags};

use super::layout::{Unit, Width};
use super::{bare, flagged, shifting};
use crate::backend::Multimem;
use crate::ir::{Val, Var};
use crate::lower::block::ThreadBlock;
use crate::lower::call_state::CallState;
use crate::lower::page::{Batch, Page, Resolved};
use crate::lower::sync_words::FLAG_BIT;
use crate::lower::variant::Variant;
use crate::lower::wait::{Scope, Waiter};

/// Where a move gets the flag that marks its packets or lines as new.
#[derive(Clone, Copy)]
pub enum FlagSource<'k, 'a> {
    /// In a schedule, the flag is the clock at the start of the tile.
    Clock(&'k CallState<'k, 'a>),
    /// Each lane of a transfer counts its own packets, so the flag is stored in the page. It
    /// replaces the length of the move's destination.
    Page,
}

impl<'a> FlagSource<'_, 'a> {
    /// The flag of the move whose first source is at index `first` of the page.
    pub fn flag(self, block: ThreadBlock<'_, 'a>, batch: Batch<'a>, first: Val<'a>) -> Val<'a> {
        match self {
            Self::Clock(call) => (call.clock_at(batch.tile) | FLAG_BIT).narrow(),
            Self::Page => Page::of(block).get(first + 1).length(),
        }
    }
}

/// The places of one move. They are numbered from zero, with the sources before the destinations.
pub struct Places<'k, 'a> {
    block: ThreadBlock<'k, 'a>,
    waiter: &'k Waiter<'k, 'a>,
    is_unrolled: bool,
    /// Whether the cache is told to evict the caller's buffers first, and so to keep the scratch.
    has_policies: bool,
    shape: MoveShape,
    batch: Batch<'a>,
    /// The index in the page of the first source.
    first: Val<'a>,
    flag: Val<'a>,
    first_source: Resolved<'a>,
}

impl<'k, 'a> Places<'k, 'a> {
    /// The places of move number `index` in a batch.
    pub fn new(
        block: ThreadBlock<'k, 'a>,
        variant: Variant,
        waiter: &'k Waiter<'k, 'a>,
        flags: FlagSource<'k, 'a>,
        shape: MoveShape,
        batch: Batch<'a>,
        index: Val<'a>,
    ) -> Self {
        let first = batch.first + index * (batch.sources + batch.destinations);
        let flag = flags.flag(block, batch, first);
        let (first_source, is_unrolled) = (Page::of(block).get(first), variant.is_unrolled());
        // The other moves are short, or have no registers to spare.
        let has_policies =
            variant.is_long() && shape.format == Format::Bare && variant.is_aligned();
        Self { block, waiter, is_unrolled, has_policies, shape, batch, first, flag, first_source }
    }

    /// The entry of the first source. Its length and its tag describe the whole move.
    pub fn first_source(&self) -> Resolved<'a> {
        self.first_source
    }

    pub fn source_count(&self) -> Val<'a> {
        self.batch.sources
    }

    pub fn get(&self, index: Val<'a>) -> Resolved<'a> {
        Page::of(self.block).get(self.first + index)
    }

    pub fn destination(&self, index: Val<'a>) -> Resolved<'a> {
        self.get(self.batch.sources + index)
    }

    /// The numbers in `range` as constants, for use as indices of places.
    pub fn indices(&self, range: Range<u8>) -> Vec<Val<'a>> {
        range.map(|index| self.block.ir.u32(index.into())).collect()
    }

    /// The position that the last source takes in the order of the reduction. The other sources are
    /// reduced in the order in which they are numbered.
    pub fn last_source_position(&self) -> Val<'a> {
        self.batch.sources - 1 - (self.first_source.tag() >> u64::from(flags::LAST_TURN_SHIFT))
    }

    /// The tag that `Arithmetic::finish` needs for this move's result.
    pub fn result_tag(&self) -> Val<'a> {
        let divisor = u64::from(flags::DIVISOR_MASK << flags::DIVISOR_SHIFT);
        self.first_source.tag() & u64::from(flags::COMPLETES)
            | self.destination(self.block.ir.u32(0)).tag() & divisor
    }

    /// Waits until the units of every flagged source have arrived, and discards their data.
    pub fn await_sources(&self, units: &[Unit<'a>]) {
        self.block.ir.for_each(self.batch.sources, |index| {
            self.by_format(self.get(index), || drop(self.read_flagged(&[index], units)), || {});
        });
    }

    /// Polls flagged sources until all their units have arrived. Returns each source's data.
    pub fn read_flagged(&self, sources: &[Val<'a>], units: &[Unit<'a>]) -> Vec<Vec<Val<'a>>> {
        let (block, format) = (self.block, self.shape.format);
        let addresses = self.addresses_in_registers(sources);
        let mut received = Vec::new();
        if !sources.is_empty() {
            if format == Format::Lines {
                // A line's flag vouches for its data only if its eight threads load at the same
                // time.
                block.backend.sync_warp();
            }
            self.waiter.wait(Scope::Warp, || {
                let (mut has_all, mut late_source) = (block.ir.bool(true), sources[0]);
                for (&index, address) in sources.iter().zip(&addresses) {
                    let address = address.unwrap_or_else(|| self.reload_address(index));
                    let poll = |unit| flagged::poll(block, format, address, unit, self.flag);
                    let (data, arrivals): (Vec<_>, Vec<_>) = units.iter().map(poll).unzip();
                    let has_arrived =
                        arrivals.into_iter().reduce(|a, b| a & b).expect("there are units");
                    has_all = has_all & has_arrived;
                    late_source = has_arrived.select(late_source, index);
                    received.push(data);
                }
                (has_all, self.batch.page_start + self.first + late_source)
            });
        }
        received
    }

    /// Reads bare sources, and returns each source's data.
    pub fn read_bare(&self, sources: &[Val<'a>], units: &[Unit<'a>]) -> Vec<Vec<Val<'a>>> {
        let (block, ir) = (self.block, self.block.ir);
        if !shifting::is_needed(block, &units[0]) {
            let read = |(&index, address): (_, Option<_>)| {
                let address = address.unwrap_or_else(|| self.reload_address(index));
                let policy = self.policy(self.get(index));
                bare::read(block, bare::Place { address, policy }, units)
            };
            return sources.iter().zip(self.addresses_in_registers(sources)).map(read).collect();
        }
        let mut any_skew = ir.u32(0);
        let load = |&index: &Val<'a>| {
            let address = self.reload_address(index);
            any_skew = any_skew | shifting::skew(address, &units[0]);
            let place = bare::Place { address, policy: None };
            bare::read(block, place, units).into_iter().map(|unit| ir.var(unit)).collect()
        };
        let data: Vec<Vec<Var>> = sources.iter().map(load).collect();
        // The sources usually have the same alignment, and then this one branch skips all shifting.
        ir.when(any_skew.is_not(0), || {
            for (&index, data) in sources.iter().zip(&data) {
                shifting::finish_read(block, self.reload_address(index), units, data);
            }
        });
        data.iter().map(|source| source.iter().map(|unit| unit.get()).collect()).collect()
    }

    /// Reads a source whose format is known only at run time.
    pub fn read_into(&self, index: Val<'a>, units: &[Unit<'a>], data: &[Var<'a>]) {
        let keep = |values: Vec<Val<'a>>| {
            data.iter().zip(values).for_each(|(data, value)| _ = data.set(value))
        };
        self.by_format(
            self.get(index),
            || keep(self.read_flagged(&[index], units).remove(0)),
            || keep(self.read_bare(&[index], units).remove(0)),
        );
    }

    /// Writes `data` to every destination.
    pub fn write_all(&self, units: &[Unit<'a>], data: &[Val<'a>]) {
        let (block, format) = (self.block, self.shape.format);
        let write_flagged = |place: Resolved<'a>| {
            flagged::write(block, format, place.address, units, data, self.flag)
        };
        let write_bare = |place: Resolved<'a>| bare::write(block, self.written(place), units, data);
        match self.shape.destinations {
            // The code for stores that may be misaligned is too long to repeat for many places.
            Fan::Few { flagged, bare }
                if matches!(units[0].width, Width::Whole(_))
                    || format != Format::Bare && flagged + bare <= 2 =>
            {
                for index in self.indices(0..flagged) {
                    write_flagged(self.destination(index));
                }
                for index in self.indices(flagged..flagged + bare) {
                    write_bare(self.destination(index));
                }
            }
            _ => block.ir.for_each(self.batch.destinations, |index| {
                let place = self.destination(index);
                self.by_format(place, || write_flagged(place), || write_bare(place));
            }),
        }
    }

    /// Writes `data` to one bare destination, which the units must be aligned to.
    pub fn write_only(&self, destination: Resolved<'a>, units: &[Unit<'a>], data: &[Val<'a>]) {
        bare::write_unshifted(self.block, self.written(destination), units, data);
    }

    /// Writes `data` to every destination through the switch. The first destination has the address
    /// of the multicast group.
    pub fn write_multicast(
        &self,
        multimem: &dyn Multimem<'a>,
        units: &[Unit<'a>],
        data: &[Val<'a>],
    ) {
        let group = self.destination(self.block.ir.u32(0)).address;
        for (unit, &data) in units.iter().zip(data) {
            multimem.store_to_all(unit.offset.within(group), data, unit.has_data);
        }
    }

    fn policy(&self, place: Resolved<'a>) -> Option<Val<'a>> {
        let cache = self.block.backend.cache_policies().filter(|_| self.has_policies)?;
        Some(cache.policy(place.is_callers()))
    }

    fn written(&self, place: Resolved<'a>) -> bare::Place<'a> {
        bare::Place { address: place.address, policy: self.policy(place) }
    }

    fn reload_address(&self, index: Val<'a>) -> Val<'a> {
        Page::of(self.block).reload_address(self.first + index)
    }

    /// Loads the addresses of sources in advance, if there are registers to hold them. A looped
    /// kernel needs registers for its loops, so it reloads the addresses of more than four sources.
    fn addresses_in_registers(&self, sources: &[Val<'a>]) -> Vec<Option<Val<'a>>> {
        let has_room = sources.len() <= 4 || self.is_unrolled;
        sources.iter().map(|&index| has_room.then(|| self.get(index).address)).collect()
    }

    /// Runs `flagged` or `bare`, for a place whose format is known only at run time.
    fn by_format(&self, place: Resolved<'a>, flagged: impl FnOnce(), bare: impl FnOnce()) {
        match self.shape.format {
            Format::Bare => bare(),
            Format::Packets => self.block.ir.if_else(place.is(EntryKind::Packets), flagged, bare),
            Format::Lines => self.block.ir.if_else(place.is(EntryKind::Lines), flagged, bare),
        }
    }
}
