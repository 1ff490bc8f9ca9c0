//! Ranks the candidates for a call, while compiling and simulating as few of them as possible.
//!
//! 1. Each algorithm gets a rough estimate for one of its candidates. See [`first_entries`].
//! 2. The algorithms with the best estimates are then estimated with all their candidates.
//! 3. The candidates with the best estimates are simulated at the call's real size.
//! 4. The simplest candidate that is nearly as fast as the fastest is chosen.
//! 5. That candidate gives up blocks for as long as it stays nearly as fast.

use std::cmp::Reverse;
use std::convert::Infallible;
use std::num::NonZero;

use hocket_dsl::{Exceeded, Limits as TraceLimits};
use hocket_plan::abi::MAX_PLACES;
use hocket_plan::effort::{in_parallel, pass};
use hocket_plan::{Kind, MAX_CELLS, Protocol, Rank};
use hocket_runtime::{Query, Recipe};
use hocket_tuner::{Estimate, Launch, Limits, Model, SimulatedMachine};
use itertools::{Itertools, chain};

use super::candidates::{self, Candidate, EligibleAlgorithm, Verdict};
use super::evaluation::{Entry, Evaluator, MachineCache, ScheduleSummary};
use super::schedules::Schedules;
use super::simulator::refused;
use crate::{Error, Hardware, NetworkKind};

/// The number of algorithms that are estimated with all their candidates.
const FULLY_ESTIMATED_ALGORITHMS: usize = 4;
/// Further algorithms are not estimated with all their candidates once the traces of those that
/// have been add up to this size.
const FULLY_ESTIMATED_SIZE: usize = 1 << 15;

/// The most candidates that are simulated at a call's size. Further ones are not simulated once the
/// steps of those that have been add up to [`SIMULATED_STEPS`].
const SIMULATED_CANDIDATES: usize = 16;
const SIMULATED_STEPS: usize = 1 << 16;

/// At first, an algorithm is expanded only as long as its data makes at most this many hops.
const FIRST_HOPS: u32 = 1 << 8;

/// A built-in algorithm is left out if its trace is larger than this, unless no other can run the
/// call. Such an algorithm would take seconds to compile.
const MOST_CHUNKS: u64 = 1 << 21;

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
/// in the order of their times. The chosen one's schedule is added to `kept`.
pub(crate) fn ranked(
    cache: &MachineCache,
    query: &Query,
    algorithms: &[EligibleAlgorithm],
    kept: &Schedules,
) -> Vec<Candidate> {
    let evaluator = Evaluator::new(cache, query);
    let candidates = sorted(query, chosen_first(&evaluator, algorithms));
    // The other schedules would take much memory, and their models are all that later calls need.
    if let Some(Candidate { choice, .. }) = candidates.first()
        && let Some(compiled) = evaluator.schedules.known(&choice.recipe)
    {
        _ = kept.get(choice.recipe.clone(), || compiled);
    }
    candidates
}

/// Makes the same choice as [`ranked`], and then also simulates the candidates that had only an
/// estimate.
pub(crate) fn explained(
    cache: &MachineCache,
    query: &Query,
    algorithms: &[EligibleAlgorithm],
) -> Vec<Candidate> {
    let evaluator = Evaluator::new(cache, query);
    let mut entries = chosen_first(&evaluator, algorithms);
    let others = entries.iter().positions(|entry| entry.estimate().is_some()).collect_vec();
    simulate(&evaluator, &mut entries, &others);
    sorted(query, entries)
}

/// Returns the same candidates as [`ranked`], but the chosen one keeps its fastest launch.
pub(crate) fn compared(
    cache: &MachineCache,
    query: &Query,
    algorithms: &[EligibleAlgorithm],
) -> Vec<Candidate> {
    let evaluator = Evaluator { saves_blocks: false, ..Evaluator::new(cache, query) };
    sorted(query, chosen_first(&evaluator, algorithms))
}

fn chosen_first<'a>(
    evaluator: &Evaluator<'a>,
    algorithms: &'a [EligibleAlgorithm],
) -> Vec<Entry<'a>> {
    let query = evaluator.query;
    if let Some(filter) = query.tuning.filter.filter(|_| query.algorithm.is_none()) {
        let allowed = algorithms.iter().filter(|it| filter.allows(&it.name)).collect_vec();
        let entries = chosen_first_among(evaluator, &allowed);
        // A forced filter has no fall-back. If the best allowed candidate cannot run the call, it
        // is still returned, and the runtime reports why.
        match entries.first().map(|best| &best.verdict) {
            Some(Verdict::Simulated(..)) => return entries,
            Some(_) if filter.is_forced => return entries,
            _ => tracing::debug!("no algorithm that {filter:?} allows can run the call"),
        }
    }
    chosen_first_among(evaluator, &algorithms.iter().collect_vec())
}

/// Runs `work` for each item on all cores.
fn each<T: Sync, R: Send + Sync>(items: &[T], work: impl Fn(&T) -> R + Sync) -> Vec<R> {
    let cores = std::thread::available_parallelism().unwrap_or(NonZero::<usize>::MIN);
    let Ok(results) = in_parallel(items, cores, |item| Ok::<_, Infallible>(work(item)));
    results
}

fn recipes(evaluator: &Evaluator, eligible: &EligibleAlgorithm) -> Vec<(usize, Recipe)> {
    let all = candidates::recipes(&evaluator.cache.machine, evaluator.query, eligible);
    all.into_iter().enumerate().collect()
}

/// The size of the largest trace that is worth compiling.
///
/// Forwarding makes a schedule up to the machine's diameter times as large as its trace. Rings need
/// no forwarding, so that is counted only on a machine that is too large for them.
fn most_chunks(machine: &SimulatedMachine) -> u64 {
    let target = machine.hardware().target();
    match target.domains.is_whole() && u64::from(target.ranks).pow(2) > MOST_CHUNKS {
        true => {
            let diameter = machine.topology().step_bound(Kind::Broadcast, Rank(0));
            MOST_CHUNKS / u64::from(diameter.max(1))
        }
        false => MOST_CHUNKS,
    }
}

/// Estimates one candidate of each algorithm.
///
/// On a large machine a ring has very many steps, and takes long both to compile and to run. So the
/// algorithms with few hops are estimated first. The others are expanded only until their hops
/// alone take longer than the best estimate.
fn first_entries<'a>(
    evaluator: &Evaluator<'a>,
    algorithms: &[&'a EligibleAlgorithm],
) -> Vec<Entry<'a>> {
    let estimate = |algorithms: &[&'a EligibleAlgorithm], limits: TraceLimits| {
        // For a long call, an algorithm may be worth considering only if it is pipelined.
        let order = |(_, Recipe { target, .. }): &(usize, Recipe)| {
            (target.protocol != Protocol::Bulk, !target.is_pipelined)
        };
        let mut firsts = each(algorithms, |&eligible| {
            let first = recipes(evaluator, eligible).into_iter().min_by_key(order);
            let first = first.expect("every algorithm has a recipe");
            let limits =
                TraceLimits { chunks: limits.chunks.filter(|_| eligible.is_built_in), ..limits };
            let size = evaluator.trace_size(eligible, &first.1, limits).ok().and_then(Result::ok);
            (size, eligible, first, limits)
        });
        // The cores end together if the largest schedules are started first.
        firsts.sort_by_key(|first| Reverse(first.0));
        each(&firsts, |(_, eligible, first, limits)| {
            evaluator.new_entry(eligible, first.clone(), *limits)
        })
    };
    let sources = Some(MAX_PLACES as u64 - 1);
    let chunks = Some(most_chunks(&evaluator.cache.machine));
    let mut limits = TraceLimits { chunks, hops: Some(FIRST_HOPS), sources };
    let mut entries = estimate(algorithms, limits);
    loop {
        let best_us = entries.iter().filter_map(Entry::estimate).reduce(f64::min);
        // The limit is a power of two, so that calls of similar sizes share their traces.
        let hops =
            |us: f64| ((us / evaluator.cache.least_hop_us) as u32).checked_next_power_of_two();
        let hops = best_us.and_then(hops).map(|hops| hops.max(FIRST_HOPS));
        let exceeded = match limits.hops {
            Some(known) if hops.is_none_or(|hops| hops > known) => {
                limits.hops = hops;
                Exceeded::Hops
            }
            _ if best_us.is_none() && limits.chunks.is_some() => {
                limits.chunks = limits.chunks.map(|it| 4 * it).filter(|&it| it < MAX_CELLS);
                Exceeded::Chunks
            }
            _ => return entries,
        };
        let again = entries.extract_if(.., |entry| entry.size == Err(exceeded));
        let again = again.map(|entry| entry.eligible).collect_vec();
        entries.extend(estimate(&again, limits));
    }
}

/// Evaluates the candidates of the given algorithms, and puts the chosen one first.
fn chosen_first_among<'a>(
    evaluator: &Evaluator<'a>,
    algorithms: &[&'a EligibleAlgorithm],
) -> Vec<Entry<'a>> {
    let mut entries = pass("comparing algorithms", || first_entries(evaluator, algorithms));
    let best = shortlist(&mut entries).into_iter().take(FULLY_ESTIMATED_ALGORITHMS);
    let size = |index: usize| entries[index].size.unwrap_or_default();
    let others = affordable(best, FULLY_ESTIMATED_SIZE, size).into_iter().flat_map(|index| {
        let Entry { eligible, position: known, summary, limits, .. } = entries[index];
        let is_long = summary.is_some_and(|ScheduleSummary { rough, .. }| {
            rough.per_byte_us * evaluator.query.bytes as f64 > LONG_CALL_RATIO * rough.latency_us
        });
        let is_wanted = move |(position, recipe): &(usize, Recipe)| {
            *position != known && (!is_long || recipe.target.protocol == Protocol::Bulk)
        };
        let wanted = recipes(evaluator, eligible).into_iter().filter(is_wanted);
        wanted.map(move |recipe| (eligible, recipe, limits))
    });
    let (others, estimate) = (others.collect_vec(), Evaluator::new_entry);
    entries.extend(pass("comparing protocols", || {
        each(&others, |(eligible, recipe, limits)| {
            estimate(evaluator, eligible, recipe.clone(), *limits)
        })
    }));
    // The runtime may refuse every shortlisted candidate. The next best ones are then tried.
    while entries.iter().any(|it| it.estimate().is_some())
        && entries.iter().all(|it| it.time().is_none())
    {
        let best = shortlist(&mut entries).into_iter().take(SIMULATED_CANDIDATES);
        let steps = |index: usize| entries[index].summary.map_or(0, |it| it.steps);
        let best = affordable(best, SIMULATED_STEPS, steps);
        simulate(evaluator, &mut entries, &best);
    }
    choose(evaluator, &mut entries);
    entries
}

/// Takes indices until their costs have reached `budget`.
fn affordable(
    indices: impl Iterator<Item = usize>,
    budget: usize,
    cost: impl Fn(usize) -> usize,
) -> Vec<usize> {
    let mut spent = 0;
    let is_affordable = |&index: &usize| {
        spent += cost(index);
        spent < budget
    };
    indices.take_while_inclusive(is_affordable).collect()
}

fn simulate(evaluator: &Evaluator, entries: &mut [Entry], indices: &[usize]) {
    let verdicts =
        pass("simulating", || each(indices, |&index| evaluator.simulate(&entries[index])));
    for (&index, verdict) in indices.iter().zip(verdicts) {
        entries[index].verdict = verdict.unwrap_or_else(|why| Verdict::RuledOut(why.to_string()));
    }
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

/// Puts the chosen entry first. `entries` must be in order of preference, because the first one
/// that is nearly as fast as all the others is chosen.
fn choose(evaluator: &Evaluator, entries: &mut [Entry]) {
    let Hardware { gpus, network, ranks, .. } = evaluator.cache.machine.hardware();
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
    }
}

/// Sorts all entries but the first by time.
fn sorted(query: &Query, mut entries: Vec<Entry>) -> Vec<Candidate> {
    let time = |entry: &Entry| entry.time().unwrap_or(f64::INFINITY).to_bits();
    entries.get_mut(1..).unwrap_or_default().sort_by_key(time);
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
