//! Finds spanning trees that together reach the cut bound, by the method of ForestColl.
//!
//! With `k` trees from each root, each link carries a whole number of trees. Bisection finds the
//! least time in which the links can carry all the trees. This is repeated for growing `k` until
//! the time meets the bound.

mod cuts;
mod packing;
mod switches;

use itertools::Itertools;

use crate::Budget;
use crate::forest::Forest;
use crate::phase::Phase;
use packing::Packing;
use switches::Switches;

/// If the bound is not met, a larger number of trees is chosen only if it is faster by this
/// fraction.
const MIN_GAIN: f64 = 0.005;

struct Planner<'a> {
    phase: &'a Phase<'a>,
    switches: Switches<'a>,
    /// The least microseconds per byte of a part that the cut bound allows.
    bound: f64,
}

impl Planner<'_> {
    fn roots(&self, chunks: u32) -> Vec<u64> {
        let mut roots = vec![0; self.phase.fabric.ranks()];
        self.phase.demands.iter().for_each(|it| roots[it.source.rank.index()] = chunks.into());
        roots
    }

    /// Returns the time that the links need with `chunks` trees from each root, as a multiple of
    /// the bound.
    fn stretch(&mut self, chunks: u32) -> f64 {
        let (roots, least) = (self.roots(chunks), self.bound * f64::from(chunks));
        let mut is_enough = |stretch: f64| self.switches.allow(least * stretch, &roots);
        let (mut short, mut long) = (1.0, 1.0);
        while !is_enough(long) {
            (short, long) = (long, long + (long - 1.0_f64).max(0.01));
        }
        while long - short > 1e-4 * short {
            let middle = (short + long) / 2.0;
            *(if is_enough(middle) { &mut long } else { &mut short }) = middle;
        }
        long
    }

    fn forest(&mut self, chunks: u32, budget: &Budget) -> Option<Forest> {
        let roots = self.roots(chunks);
        let least = self.bound * f64::from(chunks) * self.stretch(chunks);
        let mut extra = 0.0;
        loop {
            let capacities = self.switches.divide(least * (1.0 + extra), &roots, budget)?;
            if let Some(packing) = Packing::new(&self.phase.fabric, &capacities, &roots) {
                return Some(Forest {
                    translations: None,
                    chunks,
                    trees: packing.pack(self.phase, chunks, budget)?,
                });
            }
            extra = (2.0 * extra).max(MIN_GAIN);
        }
    }
}

/// Finds a forest for each phase, with at most `most` trees from each root. Returns `None` if the
/// deadline passes first. `bounds` gives each phase's least microseconds per byte of a part.
pub fn find(phases: &[Phase], bounds: &[f64], most: u32, budget: &Budget) -> Option<Vec<Forest>> {
    let planner =
        |(phase, &bound)| Planner { phase, switches: Switches::new(&phase.fabric), bound };
    let mut planners = phases.iter().zip(bounds).map(planner).collect_vec();
    let (mut chunks, mut best) = (1, f64::INFINITY);
    for count in (1..=most).take_while(|_| !budget.is_spent()) {
        let stretch = planners.iter_mut().map(|planner| planner.stretch(count)).fold(1.0, f64::max);
        if stretch == 1.0 {
            chunks = count;
            break;
        } else if stretch < best * (1.0 - MIN_GAIN) {
            (chunks, best) = (count, stretch);
        }
    }
    planners.iter_mut().map(|planner| planner.forest(chunks, budget)).collect()
}
