//! Synthesizes an algorithm for a collective on a topology, and writes it as an ordinary program.
//!
//! A [`Problem`] offers five methods: packing spanning trees, a greedy search over time,
//! multi-commodity flow, shifting one rank's shortest paths, and a SAT solver. Every method assigns
//! each chunk a tree of routes. The result need not be trusted, because the program is compiled and
//! verified like any other.

mod budget;
mod error;
mod exact;
mod fabric;
mod flows;
mod forest;
mod frontier;
mod phase;
mod problem;
mod program;
mod search;
mod shifts;
mod solution;
mod translations;
mod trees;

pub use budget::Budget;
pub use error::Error;
pub use exact::{ExactLimits, Verdict};
pub use frontier::Point;
pub use problem::Problem;
pub use solution::{Method, Solution};
