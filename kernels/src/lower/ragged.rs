//! The bare side of a flagged move, whose units are fixed by the format and may be misaligned or
//! cut short. A GPU reads such a unit by shifting. It is written in the largest aligned pieces, and
//! only its loose ends go element by element.

use super::Kernel;
use super::layout::{Unit, Width};
use crate::ir::Val;

impl<'a> Kernel<'_, 'a> {
    fn is_whole(&self, place: Val<'a>, unit: &Unit<'a>) -> Val<'a> {
        let bytes = unit.width.bytes();
        let must_be_zero = if self.target.needs_alignment() { bytes - 1 } else { 0 };
        !self.skew(place, unit).has(must_be_zero) & unit.remaining.at_least(u64::from(bytes))
    }

    /// For a target that can read at any address.
    pub(super) fn read_ragged(&self, place: Val<'a>, unit: &Unit<'a>) -> Val<'a> {
        let (ir, target, bytes) = (self.ir, self.target, unit.width.bytes());
        let (address, is_whole) = (unit.offset.within(place), self.is_whole(place, unit));
        let mut words = target.load(address, bytes, unit.has_data & is_whole).split();
        for start in (0..bytes).step_by(self.element_bytes() as usize) {
            let is_wanted = unit.has_data & !is_whole & ir.u32(start).below(unit.remaining);
            let element = target.load(address + u64::from(start), self.element_bytes(), is_wanted);
            for (word, part) in words[start as usize / 4..].iter_mut().zip(element.split()) {
                *word = *word | part << u64::from(start % 4 * 8);
            }
        }
        Val::join(&words)
    }

    pub(super) fn write_ragged(&self, place: Val<'a>, unit: &Unit<'a>, data: Val<'a>) {
        let (address, is_whole) = (unit.offset.within(place), self.is_whole(place, unit));
        self.target.store(address, data, unit.width.bytes(), unit.has_data & is_whole);
        self.ir.when(unit.has_data & !is_whole, || match unit.width {
            // Lines come here only at the end of a slice.
            Width::Ragged(8) if self.target.needs_alignment() && self.element_bytes() < 4 => {
                self.write_by_words(place, unit, data)
            }
            _ => {
                self.write_elements(address, data, |start| self.ir.u32(start).below(unit.remaining))
            }
        });
    }

    fn write_by_words(&self, place: Val<'a>, unit: &Unit<'a>, data: Val<'a>) {
        let (ir, address) = (self.ir, unit.offset.within(place));
        // The aligned words inside the unit lie between these two of its bytes.
        let length = unit.remaining.min(u64::from(unit.width.bytes()));
        let first = (ir.u32(0) - self.skew(place, unit)) & 3;
        let last = first + (length.excess_over(first) & !3);
        let words = data.split();
        for (index, &low) in words.iter().enumerate() {
            let high = words[(index + 1).min(words.len() - 1)];
            let word = Val::join(&[self.straddling(low, high, first)]);
            let start = first + 4 * index as u64;
            self.target.store(address + start.wide(), word, 4, start.below(last));
        }
        self.write_elements(address, data, |start| {
            let start = ir.u32(start);
            start.below(length) & (start.below(first) | start.at_least(last))
        });
    }
}
