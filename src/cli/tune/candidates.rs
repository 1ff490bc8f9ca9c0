//! Lists the ways of running a call that are worth timing. Each is a [`Pick`], the form in which a
//! row of a selection table states a choice.

use hocket::{Engine, Hardware};
use hocket_engine::selection::{Candidate, Verdict};
use hocket_plan::abi::{MAX_THREADS, MIN_THREADS};
use hocket_plan::table::Pick;
use hocket_runtime::{Choice, Query};
use itertools::chain;
use strum::VariantArray;

/// A built-in algorithm is not timed if it is predicted to take more than this many times as long
/// as the fastest candidate.
const MAX_PREDICTED_SLOWDOWN: f64 = 8.0;
const SLICES: [u64; 4] = [32 << 10, 128 << 10, 512 << 10, 2 << 20];

/// The schedules to time, taken from the candidates of the default selection. The picks leave the
/// launch parameters open, so the runtime chooses them for each schedule.
pub fn schedules(candidates: &[Candidate]) -> Vec<Pick> {
    let time = |candidate: &Candidate| match candidate.verdict {
        Verdict::Simulated(estimate, _) => Some(estimate.time_us),
        Verdict::Estimated(time_us) => Some(time_us),
        _ => None,
    };
    let limit =
        MAX_PREDICTED_SLOWDOWN * candidates.iter().filter_map(time).fold(f64::MAX, f64::min);
    let is_worth_it = |it: &&Candidate| {
        !it.choice.recipe.is_built_in || time(it).is_some_and(|time_us| time_us <= limit)
    };
    candidates.iter().filter(is_worth_it).map(|it| schedule_of(&it.choice)).collect()
}

fn schedule_of(Choice { recipe, .. }: &Choice) -> Pick {
    let (algorithm, set) = hocket_engine::table::split_name(&recipe.algorithm);
    let (protocol, direction) = (Some(recipe.target.protocol), recipe.target.direction);
    let (algorithm, pipeline) = (Some(algorithm.into()), Some(recipe.target.is_pipelined));
    Pick { algorithm, set, protocol, direction, pipeline, ..Pick::default() }
}

/// A pick that fixes both the schedule and the launch parameters of `choice`.
pub fn fully_specified(choice: &Choice, hardware: &Hardware) -> Pick {
    let has_kernel = choice.engine != Engine::Copy;
    Pick {
        engine: Some(choice.engine),
        blocks: has_kernel.then_some(choice.blocks),
        threads: (has_kernel && hardware.gpus > 0).then_some(choice.threads),
        slice: Some(choice.slice_bytes).filter(|&bytes| bytes != u64::MAX),
        ..schedule_of(choice)
    }
}

/// Variations of a pick, each of which changes one launch parameter. Some may be unable to run.
pub fn launches(query: &Query, pick: &Pick) -> Vec<Pick> {
    let has_gpus = query.hardware.gpus > 0;
    let only_copies = query.kind.is_some_and(|kind| !kind.reduces());
    let engines = Engine::VARIANTS.iter().filter(|_| has_gpus && only_copies);
    // Launch parameters that suit one engine may not suit another, so they are chosen again.
    let without_launch = Pick { blocks: None, threads: None, slice: None, ..pick.clone() };
    let engines = engines.map(|&it| Pick { engine: Some(it), ..without_launch.clone() });

    let blocks = pick.blocks.into_iter().filter(|_| has_gpus);
    let blocks = blocks.flat_map(|own| [own.div_ceil(2), (2 * own).min(query.max_blocks)]);
    let blocks = blocks.map(|it| Pick { blocks: Some(it), ..pick.clone() });
    let threads = pick.threads.into_iter().flat_map(|_| [MIN_THREADS, MAX_THREADS]);
    let threads = threads.map(|it| Pick { threads: Some(it), ..pick.clone() });
    let share = query.bytes / u64::from(pick.blocks.unwrap_or(1));
    let slices = SLICES.into_iter().filter(|&it| it <= share);
    let slices = slices.map(|it| Pick { slice: Some(it), ..pick.clone() });
    chain!(engines, blocks, threads, slices).collect()
}
