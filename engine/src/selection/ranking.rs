//! Ranks the candidates for a call, while compiling and simulating as few of them as possible.
//!
//! 1. Each algorithm gets a rough estimate for one of its candidates.
//! 2. The algorithms with the best estimates are then estimated with all their candidates.
//! 3. The candidates with the best estimates are simulated at the call's real size.
//! 4. The simplest candidate that is nearly as fast as the fastest is chosen.
//! 5. That candidate gives up blocks for as long as it stays nearly as fast.

use hocket_plan::Protocol;
use hocket_runtime::{Query, Recipe};
use hocket_tuner::{Estimate, Launch, Limits, Model};
use itertools::{Itertools, chain};

use super::candidates::{self, Candidate, EligibleAlgorithm, Verdict};
use super::evaluation::{Compile, Entry, Evaluator, MachineCache, ScheduleSummary};
use super::simulator::refused;
use crate::{Error, Hardware, NetworkKind};

/// The number of algorithms that are estimated with all their candidates.
const FULLY_ESTIMATED_ALGORITHMS: usize = 4;
/// A candidate is dropped if its estimate is more than this many times the best estimate.
const MAX_ESTIMATE_RATIO: f64 = 2.5;
/// If a call's data takes this many times as long as its latency, packets and lines cannot make the
/// call faster, so only the bulk protocol is tried.
const LONG_CALL_RATIO: f64 = 4.0;
/// A more complex algorithm is chosen only if it is predicted to be faster by this fraction.
const PROGRAM_GAIN: f64 = 0.05;
/// More blocks are used only if they are predicted to be faster by this fraction. The other
/// multiprocessors are left to the program's own kernels.
const BLOCKS_GAIN: f64 = 0.05;
/// This replaces all the other gains for a call that keeps a link busy for [`LINK_BOUND`] of its
/// time. An error in the link's rate affects all its candidates alike, so small differences between
/// them are real. NCCL also runs such a call at the link's rate, so any loss would be a loss to
/// NCCL.
const LINK_BOUND_GAIN: f64 = 0.003;
const LINK_BOUND: f64 = 0.6;
/// This replaces [`PROGRAM_GAIN`] over TCP and for ranks that share a GPU. The simulator is less
/// accurate there, because blocks drift apart in ways that it does not model.
const ROUGH_PROGRAM_GAIN: f64 = 0.2;
/// Among equally complex candidates, a less preferred one is chosen only if it is predicted to be
/// faster by this fraction.
const SCHEDULE_GAIN: f64 = 0.01;
/// Between two protocols of one algorithm, a gain of this many microseconds is also enough.
/// Protocols differ only inside a domain, so a network's long times do not make their difference
/// less certain.
const PROTOCOL_GAIN_US: f64 = 0.07;

/// Returns every candidate that was considered. The chosen one comes first, and the others follow
/// in the order of their times.
pub(crate) fn ranked(
    cache: &MachineCache,
    query: &Query,
    algorithms: &[EligibleAlgorithm],
    compile: Compile,
) -> Vec<Candidate> {
    if let Some(filter) = query.tuning.filter.filter(|_| query.algorithm.is_none()) {
        let allowed = algorithms.iter().filter(|it| filter.allows(&it.name)).collect_vec();
        let candidates = ranked_unfiltered(cache, query, &allowed, compile);
        // A forced filter has no fall-back. If the best allowed candidate cannot run the call, it
        // is still returned, and the runtime reports why.
        match candidates.first().map(|best| &best.verdict) {
            Some(Verdict::Simulated(..)) => return candidates,
            Some(_) if filter.is_forced => return candidates,
            _ => tracing::debug!("no algorithm that {filter:?} allows can run the call"),
        }
    }
    ranked_unfiltered(cache, query, &algorithms.iter().collect_vec(), compile)
}

/// Ranks the candidates of the given algorithms, without regard to any filter.
fn ranked_unfiltered(
    cache: &MachineCache,
    query: &Query,
    algorithms: &[&EligibleAlgorithm],
    compile: Compile,
) -> Vec<Candidate> {
    let evaluator = Evaluator { cache, query, compile };
    let recipes = |eligible| candidates::recipes(&cache.machine, query, eligible).into_iter();
    let first = |eligible| {
        // For a long call, an algorithm may be worth considering only if it is pipelined.
        let order = |(_, Recipe { target, .. }): &(usize, Recipe)| {
            (target.protocol != Protocol::Bulk, !target.is_pipelined)
        };
        let (position, recipe) = recipes(eligible).enumerate().min_by_key(order)?;
        Some(evaluator.new_entry(eligible, position, recipe))
    };
    let mut entries = algorithms.iter().copied().filter_map(first).collect_vec();

    for index in shortlist(&mut entries).into_iter().take(FULLY_ESTIMATED_ALGORITHMS) {
        let Entry { eligible, position: known, summary, .. } = entries[index];
        let is_long = summary.is_some_and(|ScheduleSummary { rough, .. }| {
            rough.per_byte_us * query.bytes as f64 > LONG_CALL_RATIO * rough.latency_us
        });
        for (position, recipe) in recipes(eligible).enumerate() {
            if position != known && (!is_long || recipe.target.protocol == Protocol::Bulk) {
                entries.push(evaluator.new_entry(eligible, position, recipe));
            }
        }
    }

    // A schedule for many ranks takes seconds to compile, so fewer candidates are simulated.
    let simulations = match query.hardware.ranks {
        ..=32 => 16,
        33..=128 => 4,
        129..=256 => 2,
        _ => 1,
    };
    // Estimates may come from scaled-down machines, so every shortlisted candidate may fail on the
    // real machine. The next best candidates are then tried.
    while entries.iter().any(|it| it.estimate().is_some())
        && entries.iter().all(|it| it.time().is_none())
    {
        for index in shortlist(&mut entries).into_iter().take(simulations) {
            let simulated = evaluator.simulate(&entries[index]);
            entries[index].verdict =
                simulated.unwrap_or_else(|why| Verdict::RuledOut(why.to_string()));
        }
    }
    choose_and_sort(&evaluator, entries)
}

/// Returns the indices of the entries whose estimates are near the best, with the best first. It
/// first sorts the entries by preference, and marks those that repeat an earlier estimate.
fn shortlist(entries: &mut [Entry]) -> Vec<usize> {
    entries.sort_by_cached_key(Entry::preference);
    let rough = |entry: &Entry| entry.estimate().and(entry.summary).map(|it| it.rough);
    for index in 0..entries.len() {
        let own = rough(&entries[index]);
        if let Some(first) = entries[..index].iter().find(|it| own.is_some() && rough(it) == own) {
            entries[index].verdict = Verdict::Repeats(first.recipe.clone());
        }
    }
    let times = entries.iter().enumerate().filter_map(|(at, it)| Some((at, it.estimate()?)));
    let times = times.sorted_by(|a, b| a.1.total_cmp(&b.1)).collect_vec();
    times.iter().take_while(|it| it.1 <= MAX_ESTIMATE_RATIO * times[0].1).map(|it| it.0).collect()
}

fn is_link_bound(estimate: &Estimate) -> bool {
    estimate.busiest_link.is_some_and(|link| link.busy_us >= LINK_BOUND * estimate.time_us)
}

/// The longest that a call may take with fewer blocks, if it could run in `least_us`.
fn time_limit(estimate: &Estimate, least_us: f64) -> f64 {
    least_us * (1.0 + if is_link_bound(estimate) { LINK_BOUND_GAIN } else { BLOCKS_GAIN })
}

/// Puts the chosen entry first and sorts the others by time. `entries` must be in order of
/// preference, because the first one that is nearly as fast as all the others is chosen.
fn choose_and_sort(evaluator: &Evaluator, mut entries: Vec<Entry>) -> Vec<Candidate> {
    let Evaluator { cache, query, .. } = evaluator;
    let Hardware { gpus, network, ranks, .. } = cache.machine.hardware();
    let is_rough = (1..*ranks).contains(gpus) || *network == NetworkKind::Tcp;
    let program_gain = if is_rough { ROUGH_PROGRAM_GAIN } else { PROGRAM_GAIN };
    let is_near = |entry: &Entry| {
        let Verdict::Simulated(estimate @ Estimate { time_us: own, .. }, _) = entry.verdict else {
            return false;
        };
        let margin = |other: &Entry| match () {
            _ if !is_rough && is_link_bound(&estimate) => own * LINK_BOUND_GAIN,
            _ if other.complexity() != entry.complexity() => own * program_gain,
            _ if other.recipe.algorithm == entry.recipe.algorithm
                && other.recipe.target.protocol != entry.recipe.target.protocol =>
            {
                PROTOCOL_GAIN_US.min(own * SCHEDULE_GAIN)
            }
            _ => own * SCHEDULE_GAIN,
        };
        entries.iter().all(|other| other.time().is_none_or(|time| own - time <= margin(other)))
    };
    if let Some(chosen) = entries.iter().position(is_near) {
        entries[..=chosen].rotate_right(1);
        let least_us = entries.iter().filter_map(Entry::time).fold(f64::INFINITY, f64::min);
        evaluator.reduce_blocks(&mut entries[0], |own| time_limit(own, least_us));
        let time = |entry: &Entry| entry.time().or(entry.estimate()).unwrap_or(f64::INFINITY);
        entries[1..].sort_by_key(|entry| (entry.time().is_none(), time(entry).to_bits()));
    }
    let candidate = |Entry { recipe, verdict, .. }| {
        let slice_bytes = query.tuning.slice_bytes.unwrap_or(u64::MAX);
        let launch = match verdict {
            Verdict::Simulated(estimate, _) => estimate.launch,
            _ => Launch { blocks: 1, slice_bytes },
        };
        Candidate { choice: candidates::choice(query, recipe, launch), verdict }
    };
    entries.into_iter().map(candidate).collect()
}

/// Simulates a call of one algorithm with the launch that the selection would give it. `pipelined`
/// is a second form of the schedule, which is taken if the selection would prefer it.
pub fn as_selected<'m>(
    first: &'m Model,
    pipelined: Option<&'m Model>,
    bytes: u64,
    limits: Limits,
) -> Result<(&'m Model, Estimate), Error> {
    // All calls up to a power of two share one choice.
    let rounded = bytes.checked_next_power_of_two().unwrap_or(bytes);
    let fastest = |model: &'m Model| model.best_launch(rounded, limits).map(|it| (model, it));
    let mut all = chain([fastest(first)], pipelined.map(fastest)).collect_vec();
    let least_us = all.iter().flatten().map(|it| it.1.time_us).fold(f64::INFINITY, f64::min);
    let is_near = |own: &Estimate| {
        let gain = if is_link_bound(own) { LINK_BOUND_GAIN } else { PROGRAM_GAIN };
        own.time_us - least_us <= own.time_us * gain
    };
    let chosen = all.iter().position(|it| it.as_ref().is_ok_and(|it| is_near(&it.1)));
    let (model, estimate) = all.swap_remove(chosen.unwrap_or(0)).map_err(refused)?;
    let most_us = time_limit(&estimate, least_us);
    let launch = model.with_fewest_blocks((rounded, limits), estimate, most_us).launch;
    Ok((model, model.simulate(bytes, launch).map_err(refused)?))
}
