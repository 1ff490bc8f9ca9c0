//! Compact storage for the compiler's largest arrays. A schedule for thousands of ranks has tens of
//! millions of values, and each value has a few optional ids and a short list.

use std::ops::Range;

use nonmax::NonMaxU32;
use rayon::prelude::*;

/// Defines a 32-bit id type whose `Option` is also 32 bits.
macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(nonmax::NonMaxU32);

        impl $name {
            pub fn at(index: usize) -> Self {
                Self($crate::arena::narrow(index))
            }

            pub fn index(self) -> usize {
                self.0.get() as usize
            }
        }
    };
}
pub(crate) use id;

pub fn narrow(index: usize) -> NonMaxU32 {
    let narrow = u32::try_from(index).ok().and_then(NonMaxU32::new);
    narrow.expect("the limits on a trace keep ids within 32 bits")
}

id! {
    /// The position of one item in a [`Lists`].
    Link
}

/// A handle to one of the lists in a [`Lists`].
#[derive(Clone, Copy, Debug, Default)]
pub struct List(Option<Link>);

impl List {
    pub fn is_empty(self) -> bool {
        self.0.is_none()
    }
}

/// Many linked lists that share one allocation.
pub struct Lists<T>(Vec<(T, List)>);

impl<T> Default for Lists<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T: Copy + Eq> Lists<T> {
    pub fn with_capacity(items: usize) -> Self {
        Self(Vec::with_capacity(items))
    }

    pub fn push_front(&mut self, list: &mut List, item: T) {
        self.0.push((item, *list));
        *list = List(Some(Link::at(self.0.len() - 1)));
    }

    /// Removes the first occurrence of `item` from `list`, if there is one.
    pub fn remove(&mut self, list: &mut List, item: T) {
        let (mut previous, mut next) = (None::<Link>, *list);
        while let List(Some(link)) = next {
            let (own, rest) = self.0[link.index()];
            if own == item {
                *previous.map_or(list, |previous| &mut self.0[previous.index()].1) = rest;
                return;
            }
            (previous, next) = (Some(link), rest);
        }
    }

    pub fn iter(&self, list: List) -> impl Iterator<Item = T> + Clone {
        let first = |list: List| list.0.map(|link| self.0[link.index()]);
        std::iter::successors(first(list), move |&(_, rest)| first(rest)).map(|(item, _)| item)
    }
}

/// Appends blanks to `items` until `position` is a valid index. Touching so much memory for the
/// first time can take longer than the pass that fills it, so idle threads share the work.
pub fn grow_to_hold<T: Clone + Send>(
    items: &mut Vec<T>,
    position: usize,
    blank: impl FnOnce() -> T,
) {
    const HUGE_PAGE: usize = 2 << 20;
    if position >= items.len() {
        let ahead = (position + PAGE).min(16 * HUGE_PAGE / size_of::<T>());
        let blanks = rayon::iter::repeat_n(blank(), position + ahead - items.len());
        items.par_extend(blanks.with_min_len(HUGE_PAGE / size_of::<T>()));
    }
}

/// The most positions that a rank reserves at a time. If it were a power of two, ranks that advance
/// together would compete for the same cache sets.
const PAGE: usize = 251;

/// Allocates the positions of an array in pages, each of which belongs to one rank. The positions
/// that one rank gets are increasing.
///
/// A program follows a chunk from rank to rank, but most passes go through one rank at a time. If
/// items were stored in the program's order, those passes would miss the cache on every item.
pub struct Pages {
    /// For each rank, the unused positions of its last page.
    free: Vec<Range<usize>>,
    /// For each rank, all the pages that it has reserved.
    taken: Vec<Vec<Range<usize>>>,
    bound: usize,
}

impl Pages {
    /// `ranks` is the number of representatives, which the other methods name by their positions.
    pub fn new(ranks: usize) -> Self {
        Self { free: vec![0..0; ranks], taken: vec![Vec::new(); ranks], bound: 0 }
    }

    /// Allocates `count` consecutive positions for `rank`, and returns the first.
    pub fn take(&mut self, rank: usize, count: usize) -> usize {
        let free = &mut self.free[rank];
        if free.len() < count {
            // The first pages are small, because each rank of a large tree has only a few items.
            let page = PAGE.min(2 << self.taken[rank].len().min(8));
            *free = self.bound..self.bound + count.max(page);
            self.bound = free.end;
            self.taken[rank].push(free.clone());
        }
        free.start += count;
        free.start - count
    }

    /// Returns a number that is greater than every allocated position.
    pub fn bound(&self) -> usize {
        self.bound
    }

    /// Returns the positions of `rank`. This is only right if they were all taken one at a time,
    /// because a larger request can leave a gap at the end of a page.
    pub fn of(&self, rank: usize) -> impl Iterator<Item = usize> {
        let end = self.free[rank].start;
        self.taken[rank].iter().flat_map(move |page| page.start..page.end.min(end))
    }
}
