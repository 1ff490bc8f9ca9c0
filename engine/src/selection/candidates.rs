//! Lists the *candidates* for a call: the ways in which each algorithm could run it.
//!
//! The candidates of one algorithm differ in their protocol, their direction, whether data is
//! staged for the network, and whether they are pipelined. This module also has the fixed rules for
//! the engine and the number of threads, which the simulator does not decide.

use hocket_plan::abi::{MAX_THREADS, MIN_THREADS};
use hocket_plan::{Direction, Engine, NicReach, Operator, Protocol, Registered, Target};
use hocket_runtime::{Choice, Hardware, Query, Recipe};
use hocket_tuner::{Bottleneck, Estimate, Launch, Limits, SimulatedMachine, Switching};
use itertools::{Itertools, chain, iproduct};

use super::simulator;
use crate::Algorithm;

/// The bytes that a block of [`MIN_THREADS`] threads moves in one pass.
const SMALL_BLOCK_BYTES: u64 = 2 << 10;
/// A shorter call has too few tiles for its phases to overlap.
const LEAST_PIPELINED_BYTES: u64 = 4 << 20;

/// An algorithm that the selection may choose for a call.
pub(crate) struct EligibleAlgorithm {
    pub algorithm: Algorithm,
    /// The name under which the library finds the algorithm, including any settings.
    pub name: String,
    pub is_built_in: bool,
}

/// One way of running a call that the selection considered.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// The recipe and the launch. The launch is only a placeholder unless the candidate was
    /// simulated.
    pub choice: Choice,
    /// What the selection found out about the candidate.
    pub verdict: Verdict,
}

/// How far a candidate got in the selection, and with what result.
#[derive(Clone, Debug)]
pub enum Verdict {
    /// The candidate was simulated at the call's size.
    Simulated(Estimate, Bottleneck),
    /// The candidate has only this rough estimate, in microseconds. It was too slow to be
    /// simulated.
    Estimated(f64),
    /// The candidate was skipped, because this simpler recipe has exactly the same rough estimate.
    Repeats(Recipe),
    /// The candidate cannot run the call, for this reason.
    RuledOut(String),
}

/// Whether the machine has a multicast switch that the call may use.
pub(crate) fn has_switch(query: &Query) -> bool {
    query.has_multicast && query.tuning.allows_switch()
}

/// What the multicast switch does for a call.
pub(crate) fn switching(query: &Query) -> Switching {
    match has_switch(query) {
        true => simulator::switching(query.data_type, query.operator),
        false => Switching::None,
    }
}

/// The limits that a call puts on its launch.
pub(crate) fn limits(query: &Query) -> Limits {
    let tuning = query.tuning;
    let min_blocks = tuning.min_blocks.unwrap_or(1);
    let limits = Limits { min_blocks, blocks: tuning.blocks, ..Limits::up_to(query.max_blocks) };
    // The copy engines take whole chunks, or as much as the scratch holds.
    let whole = (tuning.engine == Some(Engine::Copy)).then_some(u64::MAX);
    Limits { slice_bytes: tuning.slice_bytes.or(whole), ..limits }
}

/// The target that a call is compiled for if it uses the bulk protocol.
pub(crate) fn target(machine: &SimulatedMachine, query: &Query) -> Target {
    let mut target = machine.hardware().target();
    (target.root, target.direction) = (query.root, query.tuning.direction.or(target.direction));
    target.is_pipelined = query.tuning.pipeline == Some(true);
    (target.registered, target.in_place) = (query.registered, query.in_place);
    target.lanes = query.tuning.blocks.unwrap_or(query.max_blocks);
    // A premultiplied sum scales the input as it is read, which a NIC cannot do.
    if query.operator == Operator::PreMulSum {
        target.nic_reach = target.nic_reach.min(NicReach::Windows);
    }
    target
}

/// Lists the recipes by which an algorithm could run a call. If two are equally fast, the earlier
/// one is preferred.
pub(crate) fn recipes(
    machine: &SimulatedMachine,
    query: &Query,
    eligible: &EligibleAlgorithm,
) -> Vec<Recipe> {
    let (Query { hardware, tuning, .. }, bulk) = (query, target(machine, query));
    let is_stored = eligible.algorithm.compiled().is_some();
    let protocols = match tuning.protocol {
        Some(forced) => vec![forced],
        _ if is_stored || tuning.engine.is_some_and(|engine| engine != Engine::Threads) => {
            vec![Protocol::Bulk]
        }
        // A fence costs nothing on a CPU, so the protocols that avoid fences gain nothing.
        _ if hardware.gpus == 0 => vec![Protocol::Bulk],
        _ if hardware.keeps_lines_whole => {
            vec![Protocol::Packets, Protocol::Lines, Protocol::Bulk]
        }
        _ => vec![Protocol::Packets, Protocol::Bulk],
    };
    // Staging in scratch lets all chunks of one statement cross the network as one message.
    let can_stage = !is_stored && !hardware.domains.is_whole();
    let reaches = chain([bulk.nic_reach], can_stage.then_some(NicReach::Scratch)).dedup();
    let with = |(nic_reach, &protocol)| {
        let mut target = bulk.clone();
        (target.nic_reach, target.protocol) = (nic_reach, protocol);
        // Packets and lines always pass through scratch, so one schedule serves every kind of
        // buffer.
        if protocol != Protocol::Bulk {
            (target.registered, target.in_place) = (Registered::NEITHER, true);
        }
        target
    };
    // Pulling needs no fence, but it may read an input once for each peer, so both directions are
    // tried. Across a network, the gain is too small to justify compiling two more schedules.
    let tries_directions = !is_stored
        && bulk.direction.is_none()
        && hardware.domains.is_whole()
        && protocols.contains(&Protocol::Bulk);
    let directed =
        [Direction::Pull, Direction::Push].into_iter().filter(|_| tries_directions).map(|it| {
            let mut target = bulk.clone();
            target.direction = Some(it);
            target
        });
    let targets = chain(iproduct!(reaches, &protocols).map(with), directed).collect_vec();
    let tries_pipelines = !is_stored
        && tuning.pipeline.is_none()
        && tuning.engine != Some(Engine::Copy)
        && may_pipeline(hardware, query.bytes);
    let pipelined = targets.iter().filter(|it| tries_pipelines && it.protocol == Protocol::Bulk);
    let pipelined = pipelined.map(|target| {
        let mut target = target.clone();
        target.is_pipelined = true;
        target
    });
    let EligibleAlgorithm { name, is_built_in, .. } = eligible;
    let recipe = |target| Recipe { algorithm: name.clone(), is_built_in: *is_built_in, target };
    chain(targets.iter().cloned(), pipelined).map(recipe).collect()
}

/// Whether pipelining could make a call of this size faster. A rank on the CPU runs one lane at a
/// time, and ranks that share a GPU have no link to keep busy.
pub fn may_pipeline(hardware: &Hardware, bytes: u64) -> bool {
    bytes > LEAST_PIPELINED_BYTES / 2 && hardware.gpus == hardware.ranks
}

/// Completes a recipe and a launch with an engine and a number of threads.
pub(crate) fn choice(
    query: &Query,
    recipe: Recipe,
    Launch { blocks, slice_bytes }: Launch,
) -> Choice {
    let engine = query.tuning.engine.unwrap_or_else(|| engine(query, recipe.target.protocol));
    let blocks = if engine == Engine::Copy { 1 } else { blocks };
    let is_small = query.bytes / u64::from(blocks) <= SMALL_BLOCK_BYTES;
    let threads = query.tuning.threads.unwrap_or(if is_small { MIN_THREADS } else { MAX_THREADS });
    Choice { recipe, engine, blocks, threads, slice_bytes }
}

/// Decides whether the kernel's threads or the TMA copy the data.
///
/// The TMA keeps more bytes in flight, which helps if there are few blocks. However, its buffers
/// take cache away from any reduction in the same kernel. The gain is a few percent, which is too
/// little for the simulator to predict.
fn engine(query: &Query, protocol: Protocol) -> Engine {
    let only_copies = protocol == Protocol::Bulk && query.kind.is_some_and(|kind| !kind.reduces());
    if query.hardware.has_tma && only_copies && query.max_blocks <= 4 && query.bytes >= 1 << 20 {
        Engine::Tma
    } else {
        Engine::Threads
    }
}
