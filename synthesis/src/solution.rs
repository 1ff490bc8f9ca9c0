//! An algorithm that synthesis found, and the method that found it.

use crate::forest::Forest;

/// The method by which a solution was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Packing spanning trees.
    Trees,
    /// A greedy search of the time-expanded graph.
    Search {
        /// The number of time slots that the solution took. A slot is normally the longer of a
        /// chunk's time on the fastest route and the shortest latency.
        slots: u32,
    },
    /// Multi-commodity flow.
    Flow,
    /// Shifting the shortest paths of one rank to all ranks.
    Shifts,
    /// The SAT solver.
    Exact,
}

/// An algorithm that synthesis found.
#[derive(Clone, Debug)]
pub struct Solution {
    /// The method that found the algorithm.
    pub method: Method,
    /// The microseconds for which the busiest link is busy, per byte of the collective's size.
    pub us_per_byte: f64,
    /// The number of lanes, to which the steps are assigned in turn. More lanes keep the links
    /// busier if the steps load them unevenly, but add latency.
    pub lanes: u32,
    pub(crate) forests: Vec<Forest>,
}

impl Solution {
    /// The number of chunks into which each rank's share of the data is cut.
    pub fn chunks(&self) -> u32 {
        self.forests[0].chunks
    }

    /// The number of time slots, if the algorithm was found by [`Method::Search`].
    pub fn slots(&self) -> Option<u32> {
        if let Method::Search { slots } = self.method { Some(slots) } else { None }
    }

    /// The number of consecutive steps in the algorithm.
    pub fn steps(&self) -> u32 {
        self.forests.iter().map(Forest::steps).sum()
    }
}
