//! Records what each reduction of a correct schedule combines, by running one tile.
//!
//! That gives the number of inputs in each source. An average scales its partial sums according to
//! these counts, so that no partial sum overflows. It also gives the order of reduction.

use std::ops::Range;

use super::events::{Event, Events};
use super::order::Order;
use crate::{Area, AxisSet, Formula, Image, Move, Place, Shift};

/// What a cell holds: an image of a representative's input chunk or of a reduction's result.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Held {
    Input(Place),
    Result(u32),
}

/// A [`Held`] in one word. An input has the number of its cell, and the results follow the cells.
/// Zero means nothing, so both are counted from 1.
type Packed = u32;

struct Reduction {
    /// The positions of the sources in [`Reductions::sources`].
    sources: Range<u32>,
    keeps_order: AxisSet,
    /// The number of inputs that the result includes.
    terms: u32,
}

pub(super) struct Reductions<'a> {
    pub events: &'a Events<'a>,
    /// The sources of all reductions. Those of one representative are in the schedule's order.
    sources: Vec<Image<Packed>>,
    /// For each representative, the position in `sources` at which its own end.
    ends: Vec<u32>,
    all: Vec<Reduction>,
    cells: Vec<(Packed, Shift)>,
    /// The most terms in any reduction.
    pub most_terms: u32,
}

impl<'a> Reductions<'a> {
    pub fn of(events: &'a Events<'a>, order: &Order) -> Self {
        let (mut ends, mut count) = (vec![0; events.schedule.ranks.len()], 0);
        let mut starts = Vec::with_capacity(events.all().len());
        for lane in &events.lanes {
            for step in &lane.lane.steps {
                starts.push(count);
                count += step.moves.iter().map(Move::reduced_sources).sum::<usize>() as u32;
            }
            ends[events.action.position(lane.rank)] = count;
        }
        let sources = vec![Image::default(); count as usize];
        let mut own =
            Self { events, sources, ends, all: Vec::new(), cells: Vec::new(), most_terms: 0 };
        if count > 0 {
            own.cells = vec![(0, Shift::NONE); events.cells()];
            for (Event(event), _, moves) in events.walk(&order.events, |_| true) {
                moves.iter().fold(starts[event as usize], |start, one| own.run(one, start));
            }
        }
        own
    }

    /// Runs a move whose sources are recorded from `start` on. Returns where they end.
    fn run(&mut self, one: &Move, start: u32) -> u32 {
        let end = start + one.reduced_sources() as u32;
        let (mut terms, mut copied) = (0_u32, Some(self.packed(one.from[0])));
        for (position, &place) in (start as usize..end as usize).zip(&one.from) {
            self.sources[position] = self.packed(place);
            // Saturating is harmless, because no average has so many terms.
            terms = terms.saturating_add(self.terms_of(self.sources[position].of));
            copied = None;
        }
        let formula = self.events.schedule.formula_of(one);
        let of_nodes = formula.map(|formula| (formula, self.terms_of_nodes(formula, start..end)));
        let mut result = copied;
        for (position, &place) in one.to.iter().enumerate() {
            if let Some((formula, all)) = &of_nodes {
                (terms, result) = (all[formula.result(position).index()], None);
            }
            let result = *result.get_or_insert_with(|| {
                self.most_terms = self.most_terms.max(terms);
                self.all.push(Reduction {
                    sources: start..end,
                    keeps_order: one.keeps_order,
                    terms,
                });
                Image::from((self.cells.len() + self.all.len()) as u32)
            });
            let Image { of: cell, shift } = self.events.locate(place);
            self.cells[cell] = (result.of, self.events.action.unshifted(result, shift).shift);
        }
        end
    }

    /// Returns the number of terms in each node of a formula.
    fn terms_of_nodes(&mut self, formula: &Formula, sources: Range<u32>) -> Vec<u32> {
        let sources = sources.map(|position| self.terms_of(self.sources[position as usize].of));
        let all = formula.count_terms(sources, 1, u32::saturating_add);
        self.most_terms = all.iter().copied().fold(self.most_terms, u32::max);
        all
    }

    fn packed(&self, place: Place) -> Image<Packed> {
        let Image { of: cell, shift: owner } = self.events.locate(place);
        let (of, shift) = match place.area {
            Area::Input => (cell as u32 + 1, Shift::NONE),
            _ => self.cells[cell],
        };
        self.events.action.shifted(Image { of, shift }, owner)
    }

    fn result(&self, packed: Packed) -> Option<u32> {
        packed.checked_sub(self.cells.len() as u32 + 1)
    }

    fn terms_of(&self, packed: Packed) -> u32 {
        self.result(packed).map_or(1, |result| self.all[result as usize].terms)
    }

    /// Whether nothing is reduced.
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Returns the reduction whose result `place` holds at the end, if it holds one.
    pub fn result_at(&self, place: Place) -> Option<Image<u32>> {
        let Image { of, shift } = self.packed(place);
        Some(Image { of: self.result(of)?, shift })
    }

    /// Returns the sources of a reduction in order, with the axes along which it keeps that order.
    pub fn sources(&self, Image { of, shift }: Image<u32>) -> (Vec<Image<Held>>, AxisSet) {
        let (action, Reduction { sources, keeps_order, .. }) =
            (&self.events.action, &self.all[of as usize]);
        let unpack = |source: &Image<Packed>| {
            let input = || Held::Input(self.events.input_place(source.of as usize - 1));
            let of = self.result(source.of).map_or_else(input, Held::Result);
            Image { of, shift: action.add(source.shift, shift) }
        };
        let own = &self.sources[sources.start as usize..sources.end as usize];
        let mut sources: Vec<_> = own.iter().map(unpack).collect();
        action.restore_order(&mut sources, *keeps_order, shift);
        (sources, *keeps_order)
    }

    /// Returns, for each representative, the number of inputs in each source of its reductions.
    pub fn terms(&self) -> Vec<Vec<u32>> {
        let starts = std::iter::once(&0).chain(&self.ends);
        let own = |(&start, &end): (&u32, &u32)| {
            let sources = &self.sources[start as usize..end as usize];
            sources.iter().map(|source| self.terms_of(source.of)).collect()
        };
        starts.zip(&self.ends).map(own).collect()
    }
}
