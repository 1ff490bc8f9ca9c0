//! How one thread reads and writes its units of a place, in each format and at any alignment.
//!
//! ```text
//! packets   | data | flag | data | flag |                4 bytes each; one thread's 16-byte store
//! lines     | 16 | 16 | 16 | 16 | 16 | 16 | 16 | flag |   eight stores that arrive as one
//! ```

use hocket_plan::abi::Format;

use super::Kernel;
use super::layout::{Unit, Width};
use crate::ir::Val;

impl<'a> Kernel<'_, 'a> {
    /// Reads a unit of a flagged place once. Returns its data, and whether that is this tile's.
    pub(super) fn poll(
        &self,
        format: Format,
        place: Val<'a>,
        unit: &Unit<'a>,
        flag: Val<'a>,
    ) -> (Val<'a>, Val<'a>) {
        let stored = self.target.load_flagged(unit.stored_offset.within(place), unit.is_stored);
        let (data, has_come) = match format {
            Format::Lines => (stored, stored.lane(3).is(flag) | !self.carries_flag()),
            _ => (
                Val::join(&[stored.lane(0), stored.lane(2)]),
                stored.lane(1).is(flag) & stored.lane(3).is(flag),
            ),
        };
        (data, has_come | !unit.is_stored)
    }

    pub(super) fn send(
        &self,
        format: Format,
        place: Val<'a>,
        units: &[Unit<'a>],
        data: &[Val<'a>],
        flag: Val<'a>,
    ) {
        if format == Format::Lines {
            self.target.converge();
        }
        for (unit, data) in units.iter().zip(data) {
            let words = data.split();
            let stored = match format {
                Format::Lines => {
                    [words[0], words[1], words[2], self.carries_flag().select(flag, words[3])]
                }
                _ => [words[0], flag, words[1], flag],
            };
            let is_sent = unit.is_stored & !self.target.has_failed();
            self.target.store_flagged(
                unit.stored_offset.within(place),
                Val::join(&stored),
                is_sent,
            );
        }
    }

    /// Issues the loads of a bare place. [`Kernel::settle`] turns them into its data.
    pub(super) fn read(&self, place: Val<'a>, units: &[Unit<'a>]) -> Vec<Val<'a>> {
        let target = self.target;
        let read = |unit: &Unit<'a>| match unit.width {
            Width::Whole(bytes) => target.load(unit.offset.within(place), bytes, unit.is_read),
            _ if self.shifts(unit) => self.read_aligned(place, unit, false),
            _ => self.read_ragged(place, unit),
        };
        units.iter().map(read).collect()
    }

    /// Writes a bare place, which `is_lined_up` if the units were laid out for it.
    pub(super) fn write(
        &self,
        place: Val<'a>,
        units: &[Unit<'a>],
        data: &[Val<'a>],
        is_lined_up: bool,
    ) {
        let write = |from: usize, to: usize| {
            for (unit, &data) in units[from..to].iter().zip(&data[from..]) {
                match unit.width {
                    Width::Ragged(_) => self.write_ragged(place, unit, data),
                    width => self.target.store(
                        unit.offset.within(place),
                        data,
                        width.bytes(),
                        unit.has_data,
                    ),
                }
            }
        };
        let is_vector = |unit: &&Unit<'a>| self.shifts(unit) && unit.width.bytes() == 16;
        let vectors = if is_lined_up { 0 } else { units.iter().take_while(is_vector).count() };
        if vectors > 0 {
            let shifted = || self.write_shifted(place, &units[..vectors], &data[..vectors]);
            self.ir.either(self.skew(place, &units[0]).is(0), || write(0, vectors), shifted);
        }
        write(vectors, units.len());
    }

    pub(super) fn write_elements(
        &self,
        address: Val<'a>,
        data: Val<'a>,
        is_wanted: impl Fn(u32) -> Val<'a>,
    ) {
        let (words, bytes) = (data.split(), self.element_bytes());
        for start in (0..4 * words.len() as u32).step_by(bytes as usize) {
            let element = Val::join(&words[start as usize / 4..][..bytes.div_ceil(4) as usize]);
            let element = element >> u64::from(start % 4 * 8);
            self.target.store(address + u64::from(start), element, bytes, is_wanted(start));
        }
    }
}
