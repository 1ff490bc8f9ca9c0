//! The default choice of algorithm, protocol and launch for a call.
//!
//! The thresholds were measured with ranks sharing one H100, and on a two-core CPU.

use hocket_plan::abi::{MAX_THREADS, MIN_THREADS};
use hocket_plan::{Kind, Protocol, Registered};
use hocket_runtime::{Choice, Query, Recipe};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

pub fn select(query: &Query) -> Choice {
    let Query { hardware, tuning, .. } = *query;
    let protocol = tuning.protocol.unwrap_or_else(|| protocol(query));
    // Flagged data goes through scratch anyway, so one schedule serves every kind of buffer.
    let (registered, in_place) = match protocol {
        Protocol::Bulk => (query.registered, query.in_place),
        _ => (Registered::NEITHER, true),
    };
    let recipe = Recipe {
        algorithm: query.algorithm.map_or_else(|| algorithm(query, protocol), String::from),
        ranks: hardware.ranks,
        nodes: hardware.nodes,
        root: query.root,
        registered,
        in_place,
        protocol,
        direction: tuning.direction,
        lanes: tuning.blocks.unwrap_or(query.max_blocks),
    };
    let blocks = tuning.blocks.unwrap_or_else(|| blocks(query, protocol));
    let threads =
        if query.bytes / u64::from(blocks) <= 4 * KIB { MIN_THREADS } else { MAX_THREADS };
    Choice {
        blocks,
        threads: tuning.threads.unwrap_or(threads),
        slice_bytes: tuning.slice_bytes.unwrap_or_else(|| slice_bytes(query, &recipe, blocks)),
        recipe,
    }
}

fn protocol(query: &Query) -> Protocol {
    match query.bytes {
        // A CPU's fence costs nothing, so flags gain nothing.
        _ if query.hardware.gpus == 0 => Protocol::Bulk,
        bytes if bytes <= 128 * KIB => Protocol::Packets,
        bytes if bytes <= MIB && query.hardware.keeps_lines_whole => Protocol::Lines,
        _ => Protocol::Bulk,
    }
}

fn algorithm(query: &Query, protocol: Protocol) -> String {
    let kind = query.kind.expect("a call names a standard collective or an algorithm");
    let sent = query.bytes * u64::from(query.hardware.ranks - 1);
    match kind {
        Kind::AllReduce if protocol != Protocol::Bulk && sent <= 256 * KIB => {
            "allreduce_one_shot".into()
        }
        kind => format!("{kind}_direct"),
    }
}

fn blocks(query: &Query, _protocol: Protocol) -> u32 {
    match query.hardware.gpus {
        0 => 1,
        _ => (query.bytes / (2 * KIB)).clamp(1, query.max_blocks.into()) as u32,
    }
}

/// Staged data should be read again while it is still in the cache.
fn slice_bytes(query: &Query, recipe: &Recipe, blocks: u32) -> u64 {
    let ranks = u64::from(query.hardware.ranks);
    match query.hardware.gpus {
        _ if recipe.registered == Registered::BOTH => u64::MAX,
        0 => 128 * KIB,
        _ => 16 * MIB / (ranks * ranks * u64::from(blocks)),
    }
}
