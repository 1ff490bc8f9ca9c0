//! How a symmetry maps the places and the steps of a collective.
//!
//! A shift maps a place to the image of its rank. A slot usually keeps its number. In the caller's
//! buffers the piece rotates, and so does the part if the buffer has one for each rank. The
//! definition of every collective without a root is the same after such a mapping.

use std::ops::Deref;

use itertools::{Itertools, chain};
use smallvec::SmallVec;

use super::{AxisSet, Digit, Digits, Image, Shift, Symmetry};
use crate::sum::Term;
use crate::{Area, Collective, Lane, Place, Rank, Schedule, Step, Sum};

/// A symmetry together with the layout of a collective's buffers.
#[derive(Clone, Debug)]
pub struct Action {
    symmetry: Symmetry,
    input: Digits,
    output: Digits,
    scratch: Digits,
}

impl Deref for Action {
    type Target = Symmetry;

    fn deref(&self) -> &Symmetry {
        &self.symmetry
    }
}

impl Action {
    /// Applies `symmetry` to a collective whose parts have `pieces` chunks each.
    pub fn new(symmetry: Symmetry, collective: &Collective, pieces: u32) -> Self {
        let digits = |area| {
            let of_part = |it: Digit| Digit { stride: it.stride.saturating_mul(pieces), ..it };
            let parts = symmetry.rank_digits().into_iter().map(of_part);
            let parts = parts.filter(|_| collective.has_part_for_each_rank(area));
            chain(symmetry.piece_digits(), parts).sorted().collect()
        };
        let (input, output) = (digits(Area::Input), digits(Area::Output));
        Self { input, output, scratch: symmetry.slot_digits(), symmetry }
    }

    /// Returns the same action, with `axes` as the lowest digits of the slots.
    pub fn with_slots(&self, axes: AxisSet) -> Self {
        let symmetry = self.symmetry.with_slots(axes);
        Self { scratch: symmetry.slot_digits(), symmetry, ..self.clone() }
    }

    /// Returns the digits of a chunk's number in `area` that rotate.
    pub fn digits(&self, area: Area) -> &[Digit] {
        match area {
            Area::Input => &self.input,
            Area::Output => &self.output,
            Area::Scratch => &self.scratch,
            _ => &[],
        }
    }

    /// Returns the image of a chunk of `area`.
    #[inline]
    pub fn chunk(&self, area: Area, chunk: u32, shift: Shift) -> u32 {
        if shift == Shift::NONE { chunk } else { self.number(chunk, self.digits(area), shift) }
    }

    /// Returns the image of a place.
    #[inline]
    pub fn place(&self, Place { area, rank, chunk }: Place, shift: Shift) -> Place {
        Place { area, rank: self.rank(rank, shift), chunk: self.chunk(area, chunk, shift) }
    }

    /// Returns the place on a representative of which `place` is an image.
    #[inline]
    pub fn split_place(&self, Place { area, rank, chunk }: Place) -> Image<Place> {
        let Image { of: rank, shift } = self.split(rank);
        let chunk = self.chunk(area, chunk, self.inverse(shift));
        Image { of: Place { area, rank, chunk }, shift }
    }

    /// Replaces a representative's lane with its image.
    pub(crate) fn shift_lane(&self, lane: &mut Lane, shift: Shift) {
        let Lane { agree_first, steps, closing, agree_last } = lane;
        let rename = |rank: &mut Rank| *rank = self.rank(*rank, shift);
        for peers in [agree_first, agree_last] {
            peers.iter_mut().for_each(rename);
            peers.sort_unstable();
        }
        closing.iter_mut().for_each(|wait| rename(&mut wait.rank));
        for Step { waits, moves, signals } in steps {
            waits.iter_mut().for_each(|wait| rename(&mut wait.rank));
            signals.iter_mut().for_each(|signal| rename(&mut signal.to));
            signals.sort_unstable_by_key(|signal| signal.to);
            for one in moves {
                chain(&mut one.from, &mut one.to).for_each(|it| *it = self.place(*it, shift));
                let keeps_order = std::mem::take(&mut one.keeps_order);
                self.restore_order(&mut one.from, keeps_order, shift);
                let origins = one.fused.as_mut().and_then(|it| it.places.get_mut(..one.from.len()));
                origins.into_iter().for_each(|it| self.restore_order(it, keeps_order, shift));
                one.piece = self.piece(one.piece, shift);
            }
        }
    }
}

impl Sum {
    /// Returns the image of the sum under a shift.
    pub(crate) fn shifted(&self, action: &Action, shift: Shift) -> Self {
        let mut terms = SmallVec::<[Term; 8]>::new();
        for Term { chunk, ranks, times } in self.terms() {
            let (chunk, times) = (action.chunk(Area::Input, *chunk, shift), *times);
            let ranges = action.ranges(ranks.clone(), shift);
            terms.extend(ranges.into_iter().map(|ranks| Term { chunk, ranks, times }));
        }
        Self::tally(terms.iter().map(|term| (term, 1))).expect("a shift changes no count")
    }
}

impl Schedule {
    /// Returns the way in which the schedule's symmetry maps its places.
    pub fn action(&self) -> Action {
        Action::new(self.symmetry.clone(), &self.collective, self.pieces)
    }

    /// Returns the lanes of any rank. The schedule must be within bounds.
    pub fn lanes_of(&self, rank: Rank) -> Vec<Lane> {
        let (action, mut lanes) = (self.action(), self.ranks[self.symmetry.position(rank)].clone());
        lanes.iter_mut().for_each(|lane| action.shift_lane(lane, action.split(rank).shift));
        lanes
    }

    /// Returns the schedule with the lanes of the representatives of a smaller symmetry written
    /// out. Every shift of `symmetry` must be one of the schedule's own. Unless `symmetry` is
    /// trivial, the other ranks may then reduce their sources in another order.
    pub fn restricted_to(&self, symmetry: Symmetry) -> Self {
        let ranks = symmetry.representatives(self.collective.ranks);
        let ranks = ranks.map(|rank| self.lanes_of(rank)).collect();
        Self { symmetry, ranks, ..self.without_lanes() }
    }
}
