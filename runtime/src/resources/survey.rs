//! Finds out which hardware the ranks run on.
//!
//! The ranks exchange reports of their hardware and their settings. Every rank computes its answers
//! from the same reports, so all ranks reach the same conclusions.

use std::hash::Hash;

use hocket_bootstrap::Group;
use hocket_plan::{Capability, MAX_LANES, Partition, Rank, Shape};
use hocket_topology::{Distance, Hardware, Site};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::inputs::Inputs;
use crate::config::Transport;
use crate::device::{Device, GpuProfile, Profile, Sharing};
use crate::error::{Result, usage};
use crate::machine::{Cards, Neighbours, Placement, Sysfs, gpu_card};
use crate::team::agree;

/// The most ranks that can run on the CPU of one host. Each rank needs a thread.
const MAX_CPU_RANKS: usize = 1024;
/// The most ranks that can share a GPU. Each rank needs one of the GPU's 32 hardware queues, and
/// some queues must be left for other streams.
const MAX_RANKS_ON_GPU: usize = 16;

/// What one rank tells all other ranks about itself.
#[derive(Serialize, Deserialize)]
pub struct Report {
    pub profile: Profile,
    pub placement: Option<Placement>,
    /// The checksum and the name of the topology that the rank was given.
    pub topology: Option<(u32, String)>,
    pub allows_peer_memory: bool,
    pub peer_distance: Distance,
    /// Whether the rank may use a NIC that is made for RDMA.
    pub has_rdma: bool,
    /// Whether the rank follows a file, which was made for particular domains.
    pub has_files: bool,
    pub allows_fabric: bool,
    pub function_blocks: u32,
    pub allows_shared_memory: bool,
    /// A description of the settings that must be the same on all ranks.
    pub settings: String,
}

pub struct Survey {
    pub reports: Vec<Report>,
    /// The ids of each rank's host and process.
    pub members: Vec<(u64, u64)>,
    pub nodes: Partition,
    /// The ranks' places in the topology that they were given.
    pub site: Option<Site>,
    /// What the ranks have detected, if each has a GPU of its own and NVML knows them all.
    pub cards: Option<Cards>,
}

/// Fails if this many ranks could never run on one host. `gpus` is the host's number of GPUs, or
/// `None` if the ranks run on the CPU.
pub fn check_ranks_on_host(ranks: usize, gpus: Option<usize>) -> Result<()> {
    match gpus {
        None if ranks > MAX_CPU_RANKS => {
            usage(format!("the CPU runs at most {MAX_CPU_RANKS} ranks, not {ranks}"))
        }
        Some(gpus) if ranks > MAX_RANKS_ON_GPU * gpus => usage(format!(
            "at most {MAX_RANKS_ON_GPU} ranks can share a GPU, and there are {ranks} for {gpus}; \
             the CPU back end runs more"
        )),
        _ => Ok(()),
    }
}

impl Survey {
    pub fn take(
        group: &Group,
        device: Result<&dyn Device>,
        inputs: &Inputs,
        sysfs: &Sysfs,
    ) -> Result<Self> {
        let (config, site, placement) = (&inputs.config, inputs.site.as_ref(), inputs.placement);
        let members = (0..group.ranks()).map(|rank| group.member(Rank(rank)));
        let members = members.map(|member| (member.host, member.process)).collect_vec();
        let has_hosts = !members.iter().map(|member| member.0).all_equal();
        let is_forced = config.transport.is_some();
        let with_fabric = has_hosts && (config.peer_memory_between_hosts || is_forced);
        let report = device.and_then(|device| device.profile(with_fabric));
        let report = report.and_then(|mut profile| {
            profile.gpu.iter_mut().for_each(|gpu| gpu.has_multicast &= config.nvls);
            config.status_address()?;
            let settings = format!(
                "Hocket {} on {}, transport {}, {} contexts, {} channels, {} signals, \
                 invariant mode {}",
                env!("CARGO_PKG_VERSION"),
                if profile.gpu.is_some() { "a GPU" } else { "the CPU" },
                config.transport.map_or("auto".into(), |forced| forced.to_string()),
                config.network.contexts.map_or("default".into(), |count| count.to_string()),
                config.channels.map_or("default".into(), |budget| format!("{budget:?} for")),
                config.signals()?,
                if config.is_invariant()? { "on" } else { "off" },
            );
            let topology = site.map(|site| (site.checksum() as u32, site.topology().name().into()));
            Ok(Report {
                profile,
                placement,
                topology,
                allows_peer_memory: config.peer_memory || is_forced,
                peer_distance: if is_forced { Distance::System } else { config.peer_distance },
                has_rdma: Transport::usual()
                    .any(|it| !config.network.avoided.contains(&it) && sysfs.has_nic_for(it)),
                has_files: !inputs.programs.files().is_empty(),
                allows_fabric: with_fabric,
                function_blocks: config.function_blocks.min(hocket_plan::MAX_LANES),
                allows_shared_memory: config.shared_memory || is_forced,
                settings,
            })
        });
        let reports = agree(group, "describe its hardware", report)?;
        if let Some((rank, other)) =
            reports.iter().find_position(|it| it.settings != reports[0].settings)
        {
            return usage(format!(
                "rank 0 has {}, but rank {rank} has {}",
                reports[0].settings, other.settings
            ));
        }
        let mut survey =
            Self { reports, members, nodes: Partition::default(), site: None, cards: None };
        survey.check_topologies()?;
        survey.nodes = survey.hosts_divided_by(|placement| placement.node);
        let gpus = survey.reports.iter().filter_map(|report| Some(report.placement?.gpu));
        survey.site = site.map(|site| site.subset(gpus.collect()));
        if group.ranks() > 1 && survey.has_own_gpus() {
            let own = survey.reports[group.rank().index()].profile.gpu;
            let own = group.pausing_timeouts(|| gpu_card(own?.address, sysfs));
            let gpus: Option<_> =
                group.allgather("describe its links", &own)?.into_iter().collect();
            survey.cards = gpus.map(|gpus| Cards { gpus, nics: Vec::new() });
        }
        Ok(survey)
    }

    /// Checks that either all ranks have the same topology or no rank has one. Also checks that the
    /// ranks of each of the topology's nodes are on one host.
    fn check_topologies(&self) -> Result<()> {
        let mut topologies = self.reports.iter().map(|report| report.topology.as_ref());
        let first = self.reports[0].topology.as_ref();
        let differs = |other: &Option<&(u32, _)>| other.map(|it| it.0) != first.map(|it| it.0);
        if let Some((rank, other)) = topologies.find_position(differs) {
            let [first, other] = [first, other].map(|topology| match topology {
                Some((checksum, name)) => format!("{name} (checksum {checksum:08x})"),
                None => "no topology".into(),
            });
            return usage(format!("rank 0 was given {first}, but rank {rank} {other}"));
        }
        let Some((_, name)) = first else { return Ok(()) };
        let node = |&rank: &usize| self.reports[rank].placement.map(|placement| placement.node);
        let mut pairs = (0..self.members.len()).sorted_by_key(node).tuple_windows();
        match pairs.find(|(a, b)| node(a) == node(b) && self.members[*a].0 != self.members[*b].0) {
            Some((a, b)) => usage(format!(
                "ranks {a} and {b} are in one node of {name}, but on different hosts; start the \
                 ranks in the topology's order"
            )),
            None => Ok(()),
        }
    }

    pub fn hosts_divided_by<K: Eq + Hash>(&self, key: impl Fn(Placement) -> K) -> Partition {
        let placements = self.reports.iter().map(|report| report.placement.map(&key));
        Partition::by(self.members.iter().map(|member| member.0).zip(placements))
    }

    pub fn gpus(&self) -> impl Iterator<Item = GpuProfile> + Clone {
        self.reports.iter().filter_map(|report| report.profile.gpu)
    }

    pub fn has_gpus(&self) -> bool {
        self.gpus().next().is_some()
    }

    pub fn has_own_gpus(&self) -> bool {
        self.has_gpus() && self.gpus().map(|gpu| gpu.uuid).all_unique()
    }

    /// Returns the number of ranks that share the GPU of `rank`. For a rank on the CPU, returns the
    /// number of ranks on its host. Fails if any GPU or host has too many ranks.
    pub fn ranks_on_device(&self, rank: Rank) -> Result<u32> {
        let gpu = |rank: usize| self.reports[rank].profile.gpu.map(|gpu| gpu.uuid);
        let sharing =
            (0..self.members.len()).counts_by(|rank| gpu(rank).ok_or(self.members[rank].0));
        check_ranks_on_host(
            sharing.values().copied().max().unwrap_or(0),
            self.has_gpus().then_some(1),
        )?;
        Ok(sharing[&gpu(rank.index()).ok_or(self.members[rank.index()].0)] as u32)
    }

    pub fn neighbours(&self, rank: Rank) -> Neighbours {
        let host = self.members[rank.index()].0;
        let ranks = self.members.iter().positions(|member| member.0 == host);
        let address = |other: usize| self.reports[other].profile.gpu.map(|gpu| gpu.address);
        let place = ranks.clone().filter(|&other| other < rank.index()).count();
        Neighbours { gpus: ranks.map(address).collect(), place }
    }

    /// Describes the hardware for the given domains. The properties that depend on the network are
    /// left for the caller to fill in.
    pub fn hardware(&self, domains: Partition, sharing: Sharing) -> Hardware {
        let ranks_by_gpu = self.gpus().counts_by(|gpu| gpu.uuid);
        let share =
            |gpu: GpuProfile| gpu.share.min(gpu.multiprocessors / ranks_by_gpu[&gpu.uuid] as u32);
        let blocks = self.gpus().map(share).min().map_or(MAX_LANES, Hardware::blocks_for);
        let gpus_in_domains =
            self.gpus().zip(0..).map(|(gpu, rank)| (gpu.uuid, domains.set_of(Rank(rank))));
        let is_on_one_gpu = gpus_in_domains.unique().count() == domains.count() as usize;
        let site = self.site(&domains, sharing);
        let has_neighbours = (domains.count() as usize) < self.members.len() || domains.is_whole();
        let shape = Shape { ranks: self.members.len() as u32, nodes: self.nodes.clone(), domains };
        let mut hardware = Hardware::new(shape, self.has_gpus());
        hardware.processes = self.members.iter().unique().count() as u32;
        hardware.name = self.reports[0].profile.name.clone();
        hardware.gpus = ranks_by_gpu.len() as u32;
        hardware.blocks = blocks;
        // The lines protocol needs a 128-byte store to arrive in one piece. That is so within one
        // GPU, and over NVLink, which the GPUs of a multicast object are known to have.
        hardware.keeps_lines_whole = match sharing {
            Sharing::Host => false,
            Sharing::Gpu => is_on_one_gpu || self.has_nvlink_for_lines(&hardware.domains),
            Sharing::Multicast => true,
        };
        hardware.has_slow_reads = self.has_own_gpus()
            && (sharing == Sharing::Host || site.as_ref().is_some_and(Site::uses_pcie));
        hardware.site = site;
        hardware.has_tma = self.has_gpus() && self.gpus().all(|gpu| gpu.capability.has_tma());
        hardware.capability = self.gpus().map(|gpu| gpu.capability).min();
        hardware.has_multicast = sharing == Sharing::Multicast;
        hardware.transports.extend(has_neighbours.then(|| sharing.to_string()));
        hardware
    }

    /// The ranks' places in the topology that they were given, or else in the one that they detect.
    pub fn site(&self, domains: &Partition, sharing: Sharing) -> Option<Site> {
        let detect = || self.cards.as_ref()?.site(&self.nodes, domains, sharing != Sharing::Host);
        self.site.clone().or_else(detect)
    }

    /// Whether NVLink joins all the GPUs of each domain, and they are GPUs between which NCCL
    /// trusts its LL128. Before Hopper, they must be of one generation.
    fn has_nvlink_for_lines(&self, domains: &Partition) -> bool {
        let capabilities = || self.gpus().map(|gpu| gpu.capability);
        let are_alike =
            capabilities().all_equal() || capabilities().all(|it| it >= Capability::HOPPER);
        let ranks = (0..self.members.len()).map(Rank::at);
        let domains = ranks.into_group_map_by(|&rank| domains.set_of(rank)).into_values();
        let mut pairs = domains.flat_map(|ranks| ranks.into_iter().tuple_combinations());
        let is_linked =
            |cards: &Cards| pairs.all(|(a, b)| cards.distance(a, b) == Distance::Nvlink);
        are_alike && self.cards.as_ref().is_some_and(is_linked)
    }
}
