//! The assumptions that the simulator makes about a machine when it is given no topology.

use hocket_plan::{Rank, Shape};
use hocket_topology::{Hardware, NetworkKind, Topology};
use itertools::Itertools;

use crate::Error;

const H100_MULTIPROCESSORS: u32 = 132;

/// Describes ranks that run on `gpus` H100s, or on the CPU if `gpus` is zero. If there are fewer
/// GPUs than ranks, the domains are assumed to be joined by TCP.
pub fn assumed_hardware(shape: Shape, gpus: u32) -> Hardware {
    let mut hardware = Hardware::new(shape, gpus > 0);
    let has_own_gpus = gpus >= hardware.ranks;
    hardware.gpus = gpus;
    if gpus > 0 {
        hardware.blocks =
            Hardware::blocks_for(H100_MULTIPROCESSORS / hardware.ranks.div_ceil(gpus));
    }
    (hardware.keeps_lines_whole, hardware.has_tma) = (gpus > 0, gpus > 0);
    hardware.has_multicast =
        has_own_gpus && Hardware::gains_from_multicast(hardware.ranks, &hardware.domains);
    if !has_own_gpus && !hardware.domains.is_whole() {
        hardware.network = NetworkKind::Tcp;
    }
    hardware
}

/// Makes up a topology for some hardware, and returns it with the GPU of each rank.
///
/// Each domain becomes a node whose GPUs are linked as in a DGX H100. Ranks on the CPU share their
/// host's memory, which is modelled as one GPU.
pub fn assumed_topology(hardware: &Hardware) -> Result<(Topology, Vec<Rank>), Error> {
    let Hardware { ranks, domains, .. } = hardware;
    let members = (0..*ranks).map(Rank).into_group_map_by(|&rank| domains.set_of(rank));
    let ranks_per_processor = ranks.div_ceil(hardware.gpus.max(1)) as usize;
    let (mut nodes, mut rank_gpus, mut first) = (String::new(), vec![Rank(0); *ranks as usize], 0);
    let gpus_of = |domain: &u32| members[domain].len().div_ceil(ranks_per_processor);
    for (gpus, alike) in &(0..domains.count()).chunk_by(gpus_of) {
        let alike = alike.collect_vec();
        nodes += &nodes_like_dgx(alike[0], alike[alike.len() - 1], gpus - 1);
        for domain in alike {
            for (index, rank) in members[&domain].iter().enumerate() {
                rank_gpus[rank.index()] = Rank::at(first + index % gpus);
            }
            first += gpus;
        }
    }
    let text = format!("(version: 1, network: (), nodes: [{nodes}])");
    let topology = Topology::parse(text.as_bytes()).map_err(|it| Error(it.to_string()))?;
    Ok((topology, rank_gpus))
}

/// Returns the description of nodes like a DGX H100, with GPUs numbered from 0 to `last`.
fn nodes_like_dgx(first_node: u32, last_node: u32, last: usize) -> String {
    format!(
        r#"(
            names: "node[{first_node}-{last_node}]", gpus: "gpu[0-{last}]",
            nics: [(names: "nic[0-{last}]", bandwidth: "400 Gb/s")],
            switches: [(names: "nvswitch", multicast: true)],
            links: [
                (from: "gpu[0-{last}]", to: "nvswitch", kind: nvlink, bandwidth: "450 GB/s"),
                (from: "gpu[0-{last}]", to: "nic[0-{last}]", kind: pcie, bandwidth: "63 GB/s"),
            ],
        ),"#
    )
}
