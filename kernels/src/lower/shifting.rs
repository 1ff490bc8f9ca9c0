//! Misaligned vectors on a GPU: every access is aligned, and the bytes are shifted in registers.
//!
//! ```text
//! aligned loads   |   thread 0    |   thread 1    | ... |   thread 31   |    beyond     |
//! wanted data          |   thread 0    |   thread 1    | ... |   thread 31   |
//!                 |skew|
//! ```
//!
//! Each thread takes its missing bytes from the next. The last takes them from the first thread's
//! next unit, or else from one more vector, which is loaded a word to a thread to save registers.

use inkwell::IntPredicate;

use super::Kernel;
use super::access::{Unit, Width};
use crate::ir::Val;

/// The shifted units, which come before any other.
fn shifted<'u, 'a>(units: &'u [Unit<'a>]) -> &'u [Unit<'a>] {
    &units[..units.partition_point(|unit| matches!(unit.width, Width::Shifted))]
}

impl<'a> Kernel<'_, 'a> {
    /// How far past an aligned address a place's vectors start.
    fn skew(&self, place: Val<'a>, unit: &Unit<'a>) -> Val<'a> {
        (place.narrow() + unit.body_start) & 15
    }

    /// Whether the aligned vector that starts with `remaining` bytes to go holds any that are
    /// wanted. No other is read, so no read leaves the allocation.
    fn is_wanted(&self, remaining: Val<'a>, skew: Val<'a>) -> Val<'a> {
        (remaining + skew).compare(IntPredicate::SGT, 0)
    }

    pub(super) fn read_aligned(&self, place: Val<'a>, unit: &Unit<'a>) -> Val<'a> {
        let skew = self.skew(place, unit);
        self.target.load(
            place - skew.wide() + unit.offset,
            16,
            self.is_wanted(unit.remaining, skew),
        )
    }

    pub(super) fn read_beyond(&self, place: Val<'a>, units: &[Unit<'a>]) -> Option<Val<'a>> {
        let last = shifted(units).last()?;
        let (lane, skew) = (self.lane(), self.skew(place, last));
        let to_end = (self.ir.u32(self.target.warp_size()) - lane) * 16;
        let address = place - skew.wide() + last.offset + (to_end + lane * 4).wide();
        let is_wanted = (lane * 4).below(skew) & self.is_wanted(last.remaining - to_end, skew);
        Some(self.target.load(address, 4, is_wanted))
    }

    /// This is apart from `read`, so that all places' loads are in flight before any is waited for.
    pub(super) fn settle(
        &self,
        place: Val<'a>,
        units: &[Unit<'a>],
        mut loaded: Vec<Val<'a>>,
    ) -> Vec<Val<'a>> {
        let vectors = shifted(units).len();
        let Some(beyond) = loaded.pop_if(|_| vectors > 0) else { return loaded };
        let (ir, lane, skew) = (self.ir, self.lane(), self.skew(place, &units[0]));
        let data: Vec<_> = loaded.iter().map(|&unit| ir.var(unit)).collect();
        ir.when(skew.is_not(0), || {
            let beyond = Val::join(
                &[0, 1, 2, 3].map(|word| self.target.word_of(ir.u32(word), beyond.lane(0))),
            );
            for index in 0..vectors {
                let next_unit = if index + 1 < vectors { loaded[index + 1] } else { beyond };
                let offered = lane.is(0).select(next_unit, loaded[index]);
                data[index].set(self.shift(loaded[index], self.vector_of(lane + 1, offered), skew));
            }
        });
        data.iter().map(|unit| unit.get()).collect()
    }

    fn vector_of(&self, lane: Val<'a>, vector: Val<'a>) -> Val<'a> {
        let words = vector.split().into_iter().map(|word| self.target.word_of(lane, word));
        Val::join(&words.collect::<Vec<_>>())
    }

    /// Each thread writes the aligned vector that its data starts in, with bytes from the previous
    /// thread. Those at the warp's two ends write their loose elements one by one.
    pub(super) fn write_shifted(&self, place: Val<'a>, units: &[Unit<'a>], data: &[Val<'a>]) {
        let Some(first) = shifted(units).first() else { return };
        let (lane, skew) = (self.lane(), self.skew(place, first));
        let each = || {
            shifted(units).iter().zip(data).map(|(unit, &data)| (unit, place + unit.offset, data))
        };
        let aligned = || {
            each().for_each(|(unit, address, data)| {
                self.target.store(address, data, 16, unit.has_data)
            })
        };
        self.ir.either(skew.is(0), aligned, || {
            let (in_first_vector, is_first) = (self.ir.u32(16) - skew, lane.is(0));
            for (unit, address, data) in each() {
                let is_last =
                    lane.is(u64::from(self.target.warp_size() - 1)) | unit.remaining.below(32);
                let vector = self.shift(self.vector_of(lane - 1, data), data, in_first_vector);
                self.target.store(address - skew.wide(), vector, 16, unit.has_data & !is_first);
                self.write_elements(address, data, |start| {
                    unit.has_data & start.below(in_first_vector).select(is_first, is_last)
                });
            }
        });
    }

    /// The 16 bytes that start `skew` bytes into `low` and go on in `high`.
    fn shift(&self, low: Val<'a>, high: Val<'a>, skew: Val<'a>) -> Val<'a> {
        let mut words = [low.split(), high.split()].concat();
        for by in [2, 1].into_iter().filter(|by| 4 * by >= self.element_bytes()) {
            let moved = words.iter().zip(&words[by as usize..]);
            words = moved.map(|(&near, &far)| skew.has(4 * by).select(far, near)).collect();
        }
        let word = |index: usize| match self.element_bytes() {
            4.. => words[index],
            _ => self.ir.intrinsic("llvm.fshr", &[words[index + 1], words[index], skew * 8]),
        };
        Val::join(&[0, 1, 2, 3].map(word))
    }
}
