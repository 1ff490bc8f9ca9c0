//! Symmetries, which let one rank stand for many that do the same work.
//!
//! A rank's number is read as a row of digits. On nodes of eight GPUs, for example, one digit is
//! the position in the node and another is the node. An *axis* is a digit that may be rotated. A
//! *shift* rotates every axis by some amount, and so maps each rank to another rank, which is its
//! *image*. An exclusive or is a shift too, whose axes are single bits.
//!
//! A rank whose digit is zero on every axis is a *representative*. Every rank is the image of
//! exactly one representative under exactly one shift. So it is enough to store what the
//! representatives do. Anything else is named by an [`Image`], which is a stored item and a shift.

mod action;
mod axis;
mod machine;

use std::ops::Range;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::{MAX_RANKS, Partition, Rank};
pub use action::Action;
pub use axis::{Axis, AxisSet, Digit, Digits};
pub use machine::Families;

/// An amount of rotation for each axis of a symmetry. Each amount has a field of bits.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    bytemuck::Pod,
    bytemuck::Zeroable,
)]
#[repr(transparent)]
pub struct Shift(u32);

impl Shift {
    /// The shift that moves nothing.
    pub const NONE: Self = Self(0);
}

/// The image under a shift of an item that is stored for a representative.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Image<T> {
    /// The representative's item.
    pub of: T,
    /// The shift from the representative to the rank that is meant.
    pub shift: Shift,
}

impl<T> From<T> for Image<T> {
    fn from(of: T) -> Self {
        Self { of, shift: Shift::NONE }
    }
}

/// An axis with the position and the mask of its amount in a [`Shift`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Field {
    axis: Axis,
    offset: u32,
    mask: u32,
}

impl Field {
    fn amount(&self, shift: Shift) -> u32 {
        shift.0 >> self.offset & self.mask
    }

    fn wrap(&self, sum: u32) -> u32 {
        if sum >= self.axis.size { sum - self.axis.size } else { sum }
    }

    /// Rotates the digit of `number` that has this stride.
    fn rotate(&self, number: u32, stride: u32, shift: Shift) -> u32 {
        match self.amount(shift) {
            0 => number,
            amount => {
                let digit = number / stride % self.axis.size;
                number - digit * stride + self.wrap(digit + amount) * stride
            }
        }
    }
}

/// The axes along which ranks are treated alike. The default has no axis, so that every rank
/// represents only itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<Axis>", into = "Vec<Axis>")]
pub struct Symmetry(Vec<Field>);

impl TryFrom<Vec<Axis>> for Symmetry {
    type Error = String;

    fn try_from(axes: Vec<Axis>) -> Result<Self, String> {
        let (mut fields, mut offset, mut span) = (Vec::new(), 0, 1);
        for axis in axes {
            let Axis { size, ranks, .. } = axis;
            if size < 2 || ranks < span || !ranks.is_multiple_of(span) {
                return Err("the axes must be separate digits of a rank, the lowest first".into());
            }
            let reach = size.checked_mul(ranks).filter(|&reach| reach <= MAX_RANKS);
            span = reach.ok_or_else(|| format!("an axis spans more than {MAX_RANKS} ranks"))?;
            fields.push(Field { axis, offset, mask: size.next_power_of_two() - 1 });
            offset += size.next_power_of_two().ilog2();
        }
        Ok(Self(fields))
    }
}

impl From<Symmetry> for Vec<Axis> {
    fn from(symmetry: Symmetry) -> Self {
        symmetry.axes().collect()
    }
}

impl Symmetry {
    /// Returns the axes, with the lowest digit first.
    pub fn axes(&self) -> impl ExactSizeIterator<Item = Axis> + DoubleEndedIterator + Clone {
        self.0.iter().map(|field| field.axis)
    }

    /// Returns the axis at this position.
    pub fn axis(&self, axis: usize) -> Axis {
        self.0[axis].axis
    }

    /// The set of all axes.
    pub fn all_axes(&self) -> AxisSet {
        AxisSet((1 << self.0.len()) - 1)
    }

    /// The number of different shifts along `axes`.
    pub fn order_of(&self, axes: AxisSet) -> u32 {
        axes.iter().map(|axis| self.axis(axis).size).product()
    }

    /// Returns the same symmetry, but rotating these digits of the pieces.
    pub fn with_pieces(&self, digits: &[Digit]) -> Self {
        let mut fields = self.0.clone();
        digits.iter().for_each(|digit| fields[digit.axis].axis.pieces = digit.stride);
        Self(fields)
    }

    /// Whether there is no axis.
    pub fn is_trivial(&self) -> bool {
        self.0.is_empty()
    }

    /// The number of ranks that each representative stands for, including itself.
    pub fn order(&self) -> u32 {
        self.axes().map(|axis| axis.size).product()
    }

    /// Returns the same symmetry, with `axes` as the lowest digits of the slots.
    pub fn with_slots(&self, axes: AxisSet) -> Self {
        let (mut fields, mut stride) = (self.0.clone(), 1);
        for axis in axes.iter() {
            fields[axis].axis.slots = stride;
            stride *= fields[axis].axis.size;
        }
        Self(fields)
    }

    /// Fails unless every shift permutes this many ranks, pieces and slots.
    pub fn check(&self, ranks: u32, pieces: u32, slots: u32) -> Result<(), String> {
        let all = [
            (self.rank_digits(), ranks, "ranks"),
            (self.piece_digits(), pieces, "pieces"),
            (self.slot_digits(), slots, "slots"),
        ];
        match all.iter().find(|(digits, count, _)| !self.permutes(digits, *count)) {
            Some((_, count, what)) => Err(format!("the symmetry does not divide {count} {what}")),
            None => Ok(()),
        }
    }

    /// Whether `digits` do not overlap, and rotating them keeps the numbers below `count`.
    pub fn permutes(&self, digits: &[Digit], count: u32) -> bool {
        let mut rising = digits.iter().sorted_by_key(|digit| digit.stride);
        let span = rising.try_fold(1_u32, |span, &Digit { axis, stride }| {
            (stride > 0 && stride.is_multiple_of(span)).then_some(())?;
            stride.checked_mul(self.axis(axis).size)
        });
        span.is_some_and(|span| count.is_multiple_of(span))
    }

    /// Returns the digits of a rank's number that rotate.
    pub fn rank_digits(&self) -> Digits {
        self.digits_with(|axis| axis.ranks)
    }

    /// Returns the digits of a piece's number that rotate.
    pub fn piece_digits(&self) -> Digits {
        self.digits_with(|axis| axis.pieces)
    }

    /// Returns the digits of a slot's number that rotate.
    pub fn slot_digits(&self) -> Digits {
        self.digits_with(|axis| axis.slots)
    }

    fn digits_with(&self, stride: fn(Axis) -> u32) -> Digits {
        let all = self.axes().map(stride).enumerate().map(|(axis, stride)| Digit { axis, stride });
        all.filter(|digit| digit.stride > 0).collect()
    }

    /// Returns the shift that rotates one axis by one. Every shift is a sum of these.
    pub fn generator(&self, axis: usize) -> Shift {
        Shift(1 << self.0[axis].offset)
    }

    /// Returns the generator of each axis.
    pub fn generators(&self) -> impl Iterator<Item = Shift> + Clone {
        (0..self.0.len()).map(|axis| self.generator(axis))
    }

    /// Returns the shift that is `first` followed by `second`, in either order.
    #[inline]
    pub fn add(&self, first: Shift, second: Shift) -> Shift {
        if first == Shift::NONE || second == Shift::NONE {
            return Shift(first.0 | second.0);
        }
        let sum = |it: &Field| it.wrap(it.amount(first) + it.amount(second)) << it.offset;
        Shift(self.0.iter().map(sum).sum())
    }

    /// Returns the shift that undoes `shift`.
    #[inline]
    pub fn inverse(&self, shift: Shift) -> Shift {
        if shift == Shift::NONE {
            return shift;
        }
        let opposite = |it: &Field| it.wrap(it.axis.size - it.amount(shift)) << it.offset;
        Shift(self.0.iter().map(opposite).sum())
    }

    /// Returns the part of `shift` that is along `axes`.
    pub fn along(&self, shift: Shift, axes: AxisSet) -> Shift {
        Shift(axes.iter().map(|axis| shift.0 & self.0[axis].mask << self.0[axis].offset).sum())
    }

    /// Shifts an image further.
    #[inline]
    pub fn shifted<T>(&self, image: Image<T>, by: Shift) -> Image<T> {
        Image { of: image.of, shift: self.add(image.shift, by) }
    }

    /// Returns an image as the representative sees it, if the rank at shift `from` sees it as
    /// `image`.
    #[inline]
    pub fn unshifted<T>(&self, image: Image<T>, from: Shift) -> Image<T> {
        self.shifted(image, self.inverse(from))
    }

    /// Returns the representative of `rank`, with the shift that maps it to `rank`.
    #[inline]
    pub fn split(&self, rank: Rank) -> Image<Rank> {
        let mut image = Image::from(rank);
        for Field { axis, offset, .. } in &self.0 {
            let digit = rank.0 / axis.ranks % axis.size;
            image.of.0 -= digit * axis.ranks;
            image.shift.0 |= digit << offset;
        }
        image
    }

    /// Returns the image of any rank.
    #[inline]
    pub fn rank(&self, rank: Rank, shift: Shift) -> Rank {
        if shift == Shift::NONE {
            return rank;
        }
        Rank(self.0.iter().fold(rank.0, |rank, it| it.rotate(rank, it.axis.ranks, shift)))
    }

    /// Returns the image of a piece.
    #[inline]
    pub fn piece(&self, piece: u32, shift: Shift) -> u32 {
        if shift == Shift::NONE {
            return piece;
        }
        let rotating = self.0.iter().filter(|it| it.axis.pieces > 0);
        rotating.fold(piece, |piece, it| it.rotate(piece, it.axis.pieces, shift))
    }

    /// Returns the image of a number whose `digits` rotate.
    #[inline]
    pub fn number(&self, number: u32, digits: &[Digit], shift: Shift) -> u32 {
        digits.iter().fold(number, |number, it| self.0[it.axis].rotate(number, it.stride, shift))
    }

    /// Returns the position of the representative of `rank` among all representatives.
    #[inline]
    pub fn position(&self, rank: Rank) -> usize {
        let without_digit =
            |rank: u32, Axis { size, ranks, .. }| rank / (ranks * size) * ranks + rank % ranks;
        self.axes().rev().fold(rank.0, without_digit) as usize
    }

    /// Returns the representative at this position.
    pub fn representative(&self, position: usize) -> Rank {
        let with_digit =
            |rank: u32, Axis { size, ranks, .. }| rank / ranks * ranks * size + rank % ranks;
        Rank(self.axes().fold(position as u32, with_digit))
    }

    /// Returns the representatives among `ranks` ranks, in ascending order.
    pub fn representatives(&self, ranks: u32) -> impl ExactSizeIterator<Item = Rank> + Clone {
        (0..(ranks / self.order()) as usize).map(|position| self.representative(position))
    }

    /// Returns the digits of the positions in a list of `len` items, such that `axes` are the
    /// highest digits. Returns `None` if the sizes of the axes do not divide `len`.
    pub fn highest_digits(&self, axes: AxisSet, len: u32) -> Option<Digits> {
        let mut stride = len;
        let digit = |axis: usize| {
            let size = self.0.get(axis)?.axis.size;
            stride = Some(stride / size).filter(|&it| it > 0 && it * size == stride)?;
            Some(Digit { axis, stride })
        };
        axes.iter().rev().map(digit).collect()
    }

    /// Puts the sources of a shifted reduction back in order. See [`crate::Move::keeps_order`].
    pub fn restore_order<T: Copy>(&self, sources: &mut [T], keeps_order: AxisSet, shift: Shift) {
        if self.along(shift, keeps_order) != Shift::NONE {
            let digits = self.highest_digits(keeps_order, sources.len() as u32);
            let digits = digits.expect("the axes divide the sources");
            for (position, source) in (0..).zip(sources.to_vec()) {
                sources[self.number(position, &digits, shift) as usize] = source;
            }
        }
    }

    /// Returns the image of a range of ranks, as ranges in no particular order.
    pub(crate) fn ranges(&self, ranks: Range<u32>, shift: Shift) -> SmallVec<[Range<u32>; 4]> {
        let mut ranges: SmallVec<[_; 4]> = smallvec![ranks];
        for field in self.0.iter().filter(|field| field.amount(shift) > 0) {
            let span = field.axis.ranks * field.axis.size;
            let distance = field.amount(shift) * field.axis.ranks;
            for Range { start, end } in std::mem::take(&mut ranges) {
                // The spans that the range covers completely are mapped onto themselves.
                let first_whole = start.next_multiple_of(span).min(end);
                let after_whole = (end - end % span).max(first_whole);
                ranges.push(first_whole..after_whole);
                for part in [start..first_whole, after_whole..end] {
                    let limit = part.start - part.start % span + span;
                    let (start, end) = (part.start + distance, part.end + distance);
                    ranges.push(start.min(limit)..end.min(limit));
                    ranges.push(start.max(limit) - span..end.max(limit) - span);
                }
            }
            ranges.retain(|range| range.start < range.end);
        }
        ranges
    }

    /// Returns the axes that keep every rank in its set of `partition`. Returns `None` unless all
    /// ranks of a set have the same shift along the other axes.
    pub fn axes_within(&self, partition: &Partition, ranks: u32) -> Option<AxisSet> {
        let all = || (0..ranks).map(Rank);
        let stays = |by| all().all(|rank| !partition.separates(rank, self.rank(rank, by)));
        let within: AxisSet = self.generators().positions(stays).collect();
        let across = |rank| self.along(self.split(rank).shift, self.all_axes().without(within));
        let first = |rank| partition.beside(rank, ranks).next().map(across);
        all().all(|rank| first(rank) == Some(across(rank))).then_some(within)
    }

    /// Whether every shift maps each set of `partition` onto a set.
    pub fn preserves(&self, partition: &Partition, ranks: u32) -> bool {
        partition.is_whole()
            || self.generators().all(|shift| {
                let mut images = vec![None; partition.count() as usize];
                (0..ranks).map(Rank).all(|rank| {
                    let image = partition.set_of(self.rank(rank, shift));
                    *images[partition.set_of(rank) as usize].get_or_insert(image) == image
                })
            })
    }
}

impl std::fmt::Display for Symmetry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let are_bits = |a: &Axis, b: &Axis| a.size == 2 && b.size == 2 && b.ranks == 2 * a.ranks;
        let axes = self.axes().collect_vec();
        let mut words = axes.chunk_by(are_bits).map(|run| match run {
            [Axis { size, ranks: 1, .. }] => format!("rotation of {size} ranks"),
            [Axis { size, ranks, .. }] => format!("rotation of {size} runs of {ranks} ranks"),
            _ if run[0].ranks == 1 => format!("XOR of {} ranks", 1 << run.len()),
            _ => format!("XOR of {} runs of {} ranks", 1 << run.len(), run[0].ranks),
        });
        f.write_str(&if self.is_trivial() { "none".into() } else { words.join(", ") })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn symmetry(axes: &[(u32, u32)]) -> Result<Symmetry, String> {
        let axis = |&(size, ranks)| Axis::new(size, ranks);
        axes.iter().map(axis).collect_vec().try_into()
    }

    #[test]
    fn every_rank_is_one_image_and_ranges_follow_their_ranks() {
        let all = [&[(3, 1), (4, 6)][..], &[(2, 1), (2, 2), (2, 4)], &[(6, 2)], &[(48, 1)], &[]];
        for symmetry in all.map(|axes| symmetry(axes).unwrap()) {
            let representatives = symmetry.representatives(48).collect_vec();
            for rank in (0..48).map(Rank) {
                let Image { of, shift } = symmetry.split(rank);
                assert_eq!(representatives[symmetry.position(rank)], of);
                assert_eq!(symmetry.rank(of, shift), rank);
                assert_eq!(symmetry.rank(rank, symmetry.inverse(shift)), of);
                let twice = symmetry.rank(of, symmetry.add(shift, shift));
                assert_eq!(twice, symmetry.rank(rank, shift));
                for (start, end) in (0..=48).tuple_combinations() {
                    let images = (start..end).map(|it| symmetry.rank(Rank(it), shift).0);
                    let ranges = symmetry.ranges(start..end, shift).into_iter().flatten();
                    assert!(ranges.sorted().eq(images.sorted()));
                }
            }
        }
    }

    #[test]
    fn axes_that_overlap_or_do_not_divide_are_refused() {
        for axes in
            [&[(4, 1), (2, 2)][..], &[(2, 4), (2, 1)], &[(1, 1)], &[(2, 0)], &[(2, 1 << 31)]]
        {
            assert!(symmetry(axes).is_err(), "{axes:?}");
        }
        assert!(symmetry(&[(4, 2)]).unwrap().check(12, 1, 0).is_err());
    }
}
