//! Finds the solutions that are worth comparing.

use clap::ValueEnum;
use hocket::Error;
use hocket_synthesis::{Budget, Problem, Solution};
use itertools::Itertools;

/// The size of the call that is optimised if no size is given.
pub const DEFAULT_BYTES: u64 = 1 << 30;
/// With more ranks than this, the other methods are not tried if `shifts` comes near the bound.
/// Their programs have no symmetry, and so take long to simulate.
const MOST_RANKS_FOR_ALL_METHODS: u32 = 128;
/// The numbers of chunks that the search is tried with.
const SEARCH_CHUNKS: [u32; 4] = [1, 2, 4, 8];
/// A search may examine every pair of ranks in every slot. Once it has made this many examinations,
/// more chunks are not tried.
const MOST_PAIR_SLOTS: u64 = 1 << 21;
/// The limits on the number of chunks that tree packing is tried with.
const TREE_LIMITS: [u32; 3] = [1, 8, u32::MAX];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Method {
    /// Pack spanning trees, for the highest rate
    Trees,
    /// Search the time-expanded graph, for small and middle sizes
    Search,
    /// Balance flows of whole chunks, for any collective
    Flow,
    /// Shift one rank's shortest paths to all, on a ring, a torus or a hypercube
    Shifts,
}

/// The values of `--method`, `--chunks` and `--size`, which decide what is tried.
pub struct Request {
    pub method: Option<Method>,
    pub chunks: Option<u32>,
    /// The size of the call, or `None` if only the rate matters.
    pub size: Option<u64>,
    pub ranks: u32,
}

pub fn refused(error: hocket_synthesis::Error) -> Error {
    Error::Usage(error.to_string())
}

/// Runs the methods of synthesis that suit the request. The result has at least one solution.
pub fn find(request: &Request, problem: &Problem, budget: &Budget) -> Result<Vec<Solution>, Error> {
    let most = request.chunks.unwrap_or(u32::MAX).min(problem.most_chunks());
    let wants_shifts = request.method.is_none_or(|method| method == Method::Shifts);
    let mut shifted = if wants_shifts { problem.shifts(most) } else { Vec::new() };
    let is_enough = request.method.is_some()
        || problem.check_size().is_err()
        || request.ranks > MOST_RANKS_FOR_ALL_METHODS
            && shifted.iter().any(|solution| problem.is_near_bound(solution));
    if is_enough && !shifted.is_empty() {
        return Ok(shifted);
    }
    problem.check_size().map_err(refused)?;
    let search = |chunks| problem.search(chunks, request.size.unwrap_or(DEFAULT_BYTES));
    let searches = || {
        let wanted = |&chunks: &u32| chunks == 1 || chunks <= most && !budget.is_spent();
        let was_quick = |solution: &Solution| {
            let pairs = u64::from(request.ranks).pow(2);
            solution.slots().is_some_and(|slots| pairs * u64::from(slots) <= MOST_PAIR_SLOTS)
        };
        SEARCH_CHUNKS.into_iter().take_while(wanted).map(search).take_while_inclusive(was_quick)
    };
    let trees = || {
        let limits = &TREE_LIMITS[if request.size.is_some() { 0 } else { TREE_LIMITS.len() - 1 }..];
        let all = limits.iter().map(|&limit| limit.min(most)).dedup();
        all.map_while(|limit| problem.trees(limit)).dedup_by(|a, b| a.chunks() == b.chunks())
    };
    let mut solutions = match (request.method, problem.is_shared()) {
        (Some(Method::Shifts), _) => {
            let why = "`shifts` needs a collective without a root, and a machine that looks the \
                       same from every rank and has ranks that are not linked";
            return Err(Error::Usage(why.into()));
        }
        (Some(Method::Flow), _) if request.chunks.is_some() => vec![problem.flow(most)],
        (Some(Method::Flow), _) | (None, false) => problem.flows(most),
        (Some(_), false) => {
            let why = "ranks want different data here, so `flow` is the method";
            return Err(Error::Usage(why.into()));
        }
        (Some(Method::Search), true) if request.chunks.is_some() => vec![search(most)],
        (Some(Method::Search), true) => searches().collect(),
        (None, true) if request.size.is_some() => searches().chain(trees()).collect(),
        (None | Some(Method::Trees), true) => trees().collect(),
    };
    // Flows are tried too if no solution is near the bound. Tree packing counts whole chunks on
    // each link, so it does badly where a route splits its traffic unevenly.
    let is_short = || !solutions.iter().any(|solution| problem.is_near_bound(solution));
    if request.method.is_none() && problem.is_shared() && !budget.is_spent() && is_short() {
        solutions.extend(problem.flows(most).pop());
    }
    // Tree packing gives nothing if the time runs out before it ends. One search is quick, so it
    // serves as the fall-back.
    if solutions.is_empty() {
        solutions.push(search(1));
    }
    shifted.extend(solutions);
    Ok(shifted)
}
