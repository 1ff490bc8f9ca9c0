//! Proves that an assignment's images are what the program does on the other ranks.
//!
//! The program makes the assignment once for each shift along the axes that loops are running over,
//! with the indices that the [`Number`]s give. The trace holds it once, and means its images. The
//! two are the same if, along each axis, every list of ranks or chunks does one of two things:
//!
//! - It *follows* the axis, which means that each index is replaced by its image.
//! - It *stays*, which means that it does not change, but holds the image of each of its indices.
//!   The shift then permutes the positions of the list, and lists that are paired up position by
//!   position must be permuted alike.
//!
//! Along a free axis, the program makes the assignment only once, so that must be its own image.

use std::rc::Rc;

use hocket_plan::{AxisSet, Digit, Digits, Rank, Shift, Symmetry, Target, Trace};
use itertools::{Itertools, chain};
use rustc_hash::FxHashMap;

use super::expander::{Assignment, Expander};
use super::number::Number;
use super::value::{List, Region};

/// For each axis along which a list stays, the position of the image of each of its indices.
type Permutations = Vec<(usize, Vec<u32>)>;

/// Whether all of `indices` follow the axes on which the first one depends, and no others.
pub fn follows_alike(indices: &List, digits: &[Digit], symmetry: &Symmetry) -> bool {
    let axes = indices.numbers().next().unwrap_or_default().axes();
    indices.numbers().all(|index| index.follows(digits, axes, symmetry))
}

/// Returns how each axis permutes a list of indices whose `digits` rotate, or `None` if along some
/// axis the list neither follows nor stays.
fn permutations(indices: &List, digits: &[Digit], symmetry: &Symmetry) -> Option<Permutations> {
    let all: AxisSet = digits.iter().map(|digit| digit.axis).collect();
    // Most lists are one index, which cannot stay.
    if let List::Range { start, len: 1 } = indices {
        return start.follows(digits, all, symmetry).then(Vec::new);
    }
    follows_alike(indices, digits, symmetry).then_some(())?;
    let staying = all.without(indices.numbers().next().unwrap_or_default().axes());
    if staying.is_empty() {
        return Some(Vec::new());
    }
    let positions: FxHashMap<u32, u32> = match indices {
        List::Range { .. } => FxHashMap::default(),
        List::Items(..) => Some(FxHashMap::from_iter(indices.indices().zip(0..)))
            .filter(|positions| positions.len() as u64 == indices.len())?,
    };
    let position = |index: u32| match indices {
        List::Range { start, len } => {
            index.checked_sub(start.value as u32).filter(|&it| u64::from(it) < *len)
        }
        List::Items(..) => positions.get(&index).copied(),
    };
    let along = |axis| {
        let image = |index| position(symmetry.number(index, digits, symmetry.generator(axis)));
        Some((axis, indices.indices().map(image).collect::<Option<_>>()?))
    };
    staying.iter().map(along).collect()
}

/// Returns a digit for each term of an index.
fn digits_of(index: &Number) -> impl Iterator<Item = Digit> {
    let stride = |factor: i64| factor.abs().try_into().unwrap_or(u32::MAX);
    index.terms().iter().map(move |term| Digit { axis: term.axis, stride: stride(term.factor) })
}

impl Expander<'_> {
    /// Checks an assignment that reduces or copies to all its destinations. Returns the axes along
    /// which its images keep the order of the sources.
    pub(super) fn check_images(&mut self, assignment: &Assignment) -> Option<AxisSet> {
        let Assignment { sources, target, hints, .. } = assignment;
        self.store.free().is_empty().then_some(())?;
        let is_reduction = sources.len() > 1 || sources[0].rank_count() > 1;
        // Without a hint, the first destination reduces.
        let destinations = self.of_ranks(&target.ranks)?;
        (destinations.is_empty() || !is_reduction || hints.on.is_some()).then_some(())?;
        let follows =
            |region: &Rc<Region>| self.of_ranks(&region.ranks).is_some_and(|it| it.is_empty());
        if sources.iter().all(follows) {
            return self.check_chunks_and_hints(assignment).map(|()| AxisSet::default());
        }
        let ranks: List = sources.iter().flat_map(|source| source.ranks.iter()).collect();
        let permuted = self.of_ranks(&ranks)?;
        let keeps_order = permuted.iter().map(|&(axis, _)| axis).collect();
        let symmetry = self.symmetry();
        let digits = symmetry.highest_digits(keeps_order, ranks.len() as u32)?;
        let rotates = |(axis, images): &(usize, Vec<u32>)| {
            let image = |position| symmetry.number(position, &digits, symmetry.generator(*axis));
            (0..images.len() as u32).map(image).eq(images.iter().copied())
        };
        let is_like_first = |it: &Rc<Region>| {
            it.buffer == sources[0].buffer && it.chunks.numbers().eq(sources[0].chunks.numbers())
        };
        (permuted.iter().all(rotates) && sources.iter().all(is_like_first)).then_some(())?;
        self.check_chunks_and_hints(assignment).map(|()| keeps_order)
    }

    /// Checks an assignment that copies from each rank of its source to one rank of its target.
    /// Returns the positions of the pairs that have to be recorded.
    pub(super) fn check_pairs(&mut self, assignment: &Assignment) -> Option<Vec<u32>> {
        let (source, free) = (&assignment.sources[0], self.store.free());
        (self.of_ranks(&source.ranks)? == self.of_ranks(&assignment.target.ranks)?).then_some(())?;
        self.check_chunks_and_hints(assignment)?;
        let symmetry = self.symmetry();
        let is_first = |rank| symmetry.along(symmetry.split(Rank(rank)).shift, free) == Shift::NONE;
        Some(source.ranks.indices().positions(is_first).map(|it| it as u32).collect())
    }

    fn of_ranks(&self, ranks: &List) -> Option<Permutations> {
        permutations(ranks, &self.rank_digits, self.symmetry())
    }

    fn check_chunks_and_hints(&mut self, assignment: &Assignment) -> Option<()> {
        let (hints, all) = (&assignment.hints, self.symmetry().all_axes());
        let on = hints.on.iter().all(|on| on.follows(&self.rank_digits, all, self.symmetry()));
        (on && (!hints.via_nvls || self.suits_multicasts())).then_some(())?;
        let lane = hints.lane.follows(&self.guess.lanes, all, self.symmetry());
        let checked = self.check_chunks(assignment).filter(|()| lane);
        if checked.is_none() {
            self.suggest(assignment);
        }
        checked
    }

    fn check_chunks(&mut self, Assignment { sources, target, .. }: &Assignment) -> Option<()> {
        let of = |this: &Self, region: &Region| {
            permutations(&region.chunks, this.store.digits(region.buffer)?, this.symmetry())
        };
        let permuted = of(self, &sources[0])?;
        // The first write to a scratch buffer shows how its chunks correspond to the ranks.
        if self.store.digits(target.buffer).is_none() {
            let chunks = &target.chunks;
            let staying = permuted.iter().map(|(axis, images)| {
                let stride = chunks.index_at(images[0]).abs_diff(chunks.index_at(0));
                Digit { axis: *axis, stride }
            });
            let digits = chain(digits_of(&chunks.number_at(0)), staying).collect();
            self.store.set_digits(target.buffer, digits)?;
        }
        let is_alike = |region| of(self, region).is_some_and(|own| own == permuted);
        chain(&sources[1..], [target]).all(|region| is_alike(region)).then_some(())
    }

    /// Whether each axis is either inside the domains or between them, as a multicast needs.
    fn suits_multicasts(&mut self) -> bool {
        let (symmetry, Target { domains, ranks, .. }) = (&self.guess.machine.symmetry, self.target);
        *self
            .suits_multicasts
            .get_or_insert_with(|| symmetry.axes_within(domains, *ranks).is_some())
    }

    /// Proposes to try again with pieces and lanes that rotate as this assignment's indices do.
    fn suggest(&mut self, Assignment { sources, target, hints, .. }: &Assignment) {
        let Some(Trace { pieces, .. }) = self.trace else { return };
        let (mut guess, symmetry) = (self.guess.clone(), self.symmetry());
        let firsts = chain(sources.iter(), [target]).map(|it| it.chunks.number_at(0)).collect_vec();
        // What is left of a chunk's stride without the parts is the stride of a piece. The other
        // axes of a family are taken to be the neighbouring digits.
        let of_family = |Digit { axis, stride }| {
            let family = self.guess.machine.families.iter().find(|it| it.contains(axis))?;
            let (stride, own) = (u64::from(stride % pieces), u64::from(symmetry.axis(axis).ranks));
            let digit = |axis| {
                let stride = stride * u64::from(symmetry.axis(axis).ranks) / own;
                Some(Digit { axis, stride: stride.try_into().ok()? })
            };
            let digits: Digits = family.iter().map(digit).collect::<Option<_>>()?;
            (symmetry.axis(axis).pieces == 0 && symmetry.permutes(&digits, pieces))
                .then_some(digits)
        };
        let new = firsts.iter().flat_map(digits_of).filter_map(of_family).flatten();
        let new: Digits = new.unique_by(|digit| digit.axis).collect();
        guess.machine.symmetry = symmetry.with_pieces(&new);
        if guess.lanes.is_empty() {
            guess.lanes = hints.lane.digits(symmetry).unwrap_or_default();
        }
        if guess != self.guess && !self.suggestions.contains(&guess) {
            self.suggestions.push(guess);
        }
    }
}
