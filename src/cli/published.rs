//! Reads a folder of published results of nccl-tests, with the machine that each came from.

use std::path::Path;
use std::sync::Arc;

use hocket::{Algorithm, Error, Hardware, Rank};
use hocket_topology::Site;
use hocket_tuner::nccl_tests::Table;
use itertools::Itertools;

use super::files::{read_results, unreadable};
use super::nccl_table::read_run;

/// The most channels that NCCL uses.
pub const BLOCKS: u32 = 32;
/// Smaller sizes are ignored, because NCCL's time for them is mostly the latency of its launch and
/// its protocols.
const LEAST_BYTES: u64 = 32 << 20;
const GPUS_IN_A_NODE: u32 = 8;

/// One program of nccl-tests, run on one machine.
pub struct Published {
    pub file: String,
    /// The program's name, such as `all_reduce`.
    pub collective: String,
    pub settings: String,
    pub hardware: Hardware,
    /// The microseconds for each size.
    pub times: Vec<(u64, f64)>,
}

/// Reads the results that the folder's `index.tsv` lists, and keeps those with long enough calls.
pub fn read_folder(folder: &Path) -> Result<Vec<Published>, Error> {
    let index = read_results(&folder.join("index.tsv"))?;
    let entries = index.lines().skip(1).filter(|entry| !entry.trim().is_empty());
    entries.map(|entry| read(folder, entry)).filter_ok(|it| !it.times.is_empty()).collect()
}

fn read(folder: &Path, entry: &str) -> Result<Published, Error> {
    let Some((file, collective, hardware, settings)) = entry.split('\t').next_tuple() else {
        let columns = "a line needs a file, a collective, hardware and settings";
        return Err(unreadable(&folder.join("index.tsv"), columns));
    };
    let mut table = read_run(&folder.join(file), collective)?;
    // The comparison allows 1%, because nccl-tests rounds sizes down to a multiple of the ranks.
    table.times.retain(|&(bytes, _)| bytes.saturating_add(bytes / 100) >= LEAST_BYTES);
    let (hardware, times) = (self::hardware(hardware, &table)?, table.times);
    let [file, collective, settings] = [file, collective, settings].map(String::from);
    Ok(Published { file, collective, settings, hardware, times })
}

/// The hardware to simulate for a table of results. It has one DGX node for each of the table's
/// hosts, and the ranks use the first GPUs of each node.
fn hardware(description: &str, table: &Table) -> Result<Hardware, Error> {
    let preset = if description.contains("A100") { "dgx-a100" } else { "dgx-h100" };
    let (nodes, mut used) = (table.nodes.count(), vec![0; table.nodes.count() as usize]);
    let gpu_of = |rank| {
        let node = table.nodes.set_of(Rank(rank));
        let gpu = used[node as usize];
        used[node as usize] += 1;
        (gpu < GPUS_IN_A_NODE).then_some(Rank(node * GPUS_IN_A_NODE + gpu))
    };
    let members: Option<Vec<Rank>> = (0..table.ranks).map(gpu_of).collect();
    let members = members.ok_or(Error::Usage(format!("a {preset} has {GPUS_IN_A_NODE} GPUs")))?;
    let topology = Arc::new(hocket::load_topology(&format!("{preset}:{nodes}"))?);
    Ok(Hardware::at(Site::whole(topology.clone()).subset(members.into()), topology.capability()))
}

/// The pattern of nccl-tests' `sendrecv`, in which every rank sends to the next.
pub fn send_to_next() -> Result<Algorithm, Error> {
    let text = "collective sendrecv: input[1] -> output[1] {
        for r in all { output[(r + 1) % ranks] = input[r] }
    }";
    Algorithm::parse("sendrecv.coll", text)
}
