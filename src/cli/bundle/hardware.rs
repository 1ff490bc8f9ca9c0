//! The hardware that a bundle is made for. A topology describes the links, and flags describe the
//! rest.

use clap::{Args, ValueEnum};
use hocket::{Error, Hardware, NicReach, Rank};
use hocket_engine::record::Recorded;
use hocket_plan::Capability;
use hocket_plan::{MAX_LANES, Sizes};
use hocket_runtime::Site;
use hocket_topology::Topology;
use itertools::Itertools;

use super::command_line::{Flags, flag, switch};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Backend {
    Cuda,
    Cpu,
}

#[derive(Clone, Copy, ValueEnum, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Reach {
    /// Only scratch, as with TCP and GPUs, or RDMA before Hopper
    Scratch,
    /// Registered buffers too
    Windows,
    /// Plain buffers too, as with TCP and the CPU
    All,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Hardware that a topology does not describe")]
pub struct Processors {
    /// What the ranks run on. CPU kernels are compiled for this machine's CPU [default: cuda]
    #[arg(long, value_enum)]
    backend: Option<Backend>,
    /// Compute capabilities to compile for. Algorithms are chosen for the lowest [default: 90 with
    /// NVLS, or else 70,80,90]
    #[arg(long = "capability", value_delimiter = ',')]
    capabilities: Vec<Capability>,
    /// The most thread blocks that a rank may use [default: 64 on a GPU]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_LANES)))]
    max_blocks: Option<u32>,
    /// The memory that the network can read and write directly [default: windows on the CPU or from
    /// capability 90 on, otherwise scratch]
    #[arg(long, value_enum)]
    nic_reach: Option<Reach>,
    /// The ranks share one GPU
    #[arg(long)]
    one_gpu: bool,
}

impl Processors {
    /// A copy of these flags, in which those that were not given are inferred from recorded calls.
    pub fn as_recorded(&self, calls: &[Recorded]) -> Self {
        let most_gpus = calls.iter().map(|it| it.gpus).max();
        let backend = self.backend.or((most_gpus == Some(0)).then_some(Backend::Cpu));
        let shares = most_gpus == Some(1) && calls.iter().any(|it| it.ranks() > 1);
        let has_network =
            |it: &&Recorded| it.domains.as_ref().unwrap_or(&it.shape).each().len() > 1;
        let least_reach = calls.iter().filter(has_network).map(|it| it.nic_reach).min();
        let nic_reach = self.nic_reach.or(least_reach.map(|it| match it {
            NicReach::Scratch => Reach::Scratch,
            NicReach::Windows => Reach::Windows,
            NicReach::OwnBuffers => Reach::All,
        }));
        let one_gpu = self.one_gpu || (shares && backend != Some(Backend::Cpu));
        Self { backend, nic_reach, one_gpu, ..self.clone() }
    }

    fn is_cpu(&self) -> bool {
        self.backend == Some(Backend::Cpu)
    }

    pub fn check(&self) -> Result<(), Error> {
        match self.is_cpu() && (self.one_gpu || !self.capabilities.is_empty()) {
            true => Err(Error::Usage("--capability and --one-gpu are not for the CPU".into())),
            false => Ok(()),
        }
    }

    /// The compute capabilities to compile for, in increasing order. There are none for the CPU.
    pub fn capabilities(&self, topology: &Topology) -> Vec<Capability> {
        match &self.capabilities[..] {
            _ if self.is_cpu() => Vec::new(),
            [] if topology.has_multicast(Rank(0)) => vec![Capability::HOPPER],
            [] => vec![Capability::VOLTA, Capability::AMPERE, Capability::HOPPER],
            listed => listed.iter().copied().sorted().dedup().collect(),
        }
    }

    /// The hardware that a communicator would detect if its ranks were these GPUs of the topology.
    pub fn hardware(&self, site: &Site, members: &[Rank]) -> Hardware {
        let (capabilities, site) =
            (self.capabilities(site.topology()), site.subset(members.into()));
        let least = capabilities.first().copied();
        let mut hardware = Hardware::at(site, least.unwrap_or(Capability::HOPPER));
        hardware.has_tma = capabilities.into_iter().all(Capability::has_tma);
        if self.is_cpu() {
            let Hardware { site, nic_reach, .. } = hardware.clone();
            hardware = Hardware::new(hardware.shape(), false);
            (hardware.site, hardware.nic_reach) = (site, nic_reach);
        }
        if self.one_gpu {
            (hardware.gpus, hardware.keeps_lines_whole) = (1, true);
            (hardware.has_multicast, hardware.has_slow_reads) = (false, false);
        }
        hardware.blocks = self.max_blocks.unwrap_or(hardware.blocks);
        hardware.nic_reach = match self.nic_reach.filter(|_| !hardware.domains.is_whole()) {
            Some(Reach::All) => NicReach::OwnBuffers,
            Some(Reach::Windows) => NicReach::Windows,
            Some(Reach::Scratch) => NicReach::Scratch,
            None => hardware.nic_reach,
        };
        hardware
    }

    /// The flags that would reproduce this hardware.
    pub fn flags(&self, topology: &Topology) -> Flags {
        let flags = [
            flag("--backend", self.backend.filter(|_| self.is_cpu())),
            flag("--capability", self.capabilities(topology).into_iter().map(Capability::number)),
            flag("--max-blocks", self.max_blocks),
            flag("--nic-reach", self.nic_reach),
            switch("--one-gpu", self.one_gpu),
        ];
        flags.into_iter().flatten().collect()
    }
}

/// Chooses GPUs of the topology for a communicator of this shape. Each node of the shape takes the
/// first GPUs of the first unused node that has enough of them.
pub fn place(shape: &Sizes, topology: &Topology) -> Result<Vec<Rank>, Error> {
    let node_of = |&rank: &Rank| topology.nodes().set_of(rank);
    let by_node = (0..topology.ranks()).map(Rank).into_group_map_by(node_of);
    let mut free = by_node.into_values().sorted().collect_vec();
    let mut members = Vec::new();
    for &size in shape.each() {
        let too_large = || Error::Usage(format!("the shape {shape} does not fit in the topology"));
        let node = free.iter().position(|gpus| gpus.len() >= size).ok_or_else(too_large)?;
        members.extend(&free.remove(node)[..size]);
    }
    Ok(members.into_iter().sorted().collect())
}
