//! Builds the description of one node from a list of its GPUs and NICs.
//!
//! NCCL's XML, the vendors' tools and a running system all show a node as such a list, so their
//! readers share this module.

use std::collections::BTreeMap;
use std::num::NonZeroU16;

use hocket_plan::Capability;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use crate::description::{Description, Links, Network, Nics, Nodes, Switches};
use crate::error::{Result, quoted, refuse};
use crate::names::{Names, ranges};
use crate::{Bandwidth, Card, Gpu, LinkKind, Pci, Peer, Role, Topology};

/// The most NVLinks that a GPU has, up to Blackwell.
pub(super) const MOST_NVLINKS: u16 = 18;

pub(super) const NVSWITCH: &str = "nvswitch";

const ASSUMED_PCIE: Bandwidth = Bandwidth(31_500);
const ASSUMED_NIC: Bandwidth = Bandwidth::gigabytes(25);
const ASSUMED_SMP: Bandwidth = Bandwidth::gigabytes(40);

/// The GPUs and network ports of one node. The GPUs become ranks in the order listed.
#[derive(Clone, Debug, Default)]
pub struct Host {
    /// The node's GPUs and network ports.
    pub cards: Vec<Card>,
    /// Notes for the user about what could not be found out.
    pub notes: Vec<String>,
}

fn switch_name(gpu: &Gpu) -> Option<String> {
    gpu.is_linked_to(&Peer::Switch).then(|| match gpu.switch {
        0 => NVSWITCH.into(),
        number => format!("{NVSWITCH}{number}"),
    })
}

impl Host {
    /// Builds a topology that consists of this one node.
    pub fn topology(&self) -> Result<Topology> {
        Topology::new(self.describe()?)
    }

    pub(super) fn describe(&self) -> Result<Description> {
        let (mut node, mut notes) = (Nodes::one(self.gpus().count()), self.notes.clone());
        let cpus = self.cards.iter().map(|card| card.cpu).sorted().dedup().collect_vec();
        let cpu = |card: &Card| format!("cpu{}", cpus.partition_point(|&cpu| cpu < card.cpu));
        node.cpus = Names::numbered("cpu", cpus.len());
        self.add_gpu_links(&mut node, &mut notes, cpu)?;
        self.add_nvswitches(&mut node, &mut notes);
        self.add_c2c(&mut node, &mut notes, cpu);
        self.add_pcie(&mut node, &mut notes, cpu);
        if cpus.len() > 1 {
            let between =
                Links::new(node.cpus.clone(), node.cpus.clone(), LinkKind::Smp, ASSUMED_SMP);
            node.links.push(Links { all_pairs: true, ..between });
            notes.push(format!("The rate between CPUs is not given: assumed {ASSUMED_SMP}."));
        }
        let capability = self.gpus().map(|(_, gpu)| gpu.capability).min().flatten();
        let network = Some(Network::default());
        Ok(Description { notes, capability, network, ..Description::of(vec![node]) })
    }

    fn gpus(&self) -> impl Iterator<Item = (&Card, &Gpu)> {
        self.cards.iter().filter_map(|card| Some((card, card.gpu()?)))
    }

    fn add_pcie(&self, node: &mut Nodes, notes: &mut Vec<String>, cpu: impl Fn(&Card) -> String) {
        let (mut gpus, mut unknown_links, mut unknown_nics) = (0, 0, 0);
        let mut link = |name: &str, parent: &str, pci: &Pci| {
            unknown_links += usize::from(pci.bandwidth.is_none());
            let bandwidth = pci.bandwidth.unwrap_or(ASSUMED_PCIE);
            node.links.push(Links::new(name, parent, LinkKind::Pcie, bandwidth));
        };
        let mut switches = FxHashMap::default();
        for card in &self.cards {
            let mut parent = cpu(card);
            for pci in &card.switches {
                let name = format!("pcie{}", switches.len());
                let known = switches.entry((parent.clone(), &pci.bus)).or_insert_with(|| {
                    link(&name, &parent, pci);
                    name
                });
                parent = known.clone();
            }
            match card.role {
                Role::Gpu(Gpu { c2c, .. }) => {
                    // If a GPU has C2C, a PCIe link that goes straight to the CPU carries no data.
                    if c2c.is_none() || !card.switches.is_empty() {
                        link(&format!("gpu{gpus}"), &parent, &card.pci);
                    }
                    gpus += 1;
                }
                Role::Nic(speed) => {
                    let name = format!("nic{}", node.nics.len());
                    link(&name, &parent, &card.pci);
                    unknown_nics += usize::from(speed.is_none());
                    let bandwidth = speed.unwrap_or(ASSUMED_NIC);
                    node.nics.push(Nics { names: name.into(), bandwidth });
                }
            }
        }
        if !switches.is_empty() {
            node.switches.push(Switches::named(Names::numbered("pcie", switches.len())));
        }
        for (count, what, assumed) in
            [(unknown_links, "PCIe links", ASSUMED_PCIE), (unknown_nics, "NICs", ASSUMED_NIC)]
        {
            if count > 0 {
                notes.push(format!(
                    "No rate is given for {count} of the {what}: assumed {assumed}."
                ));
            }
        }
    }

    fn add_c2c(&self, node: &mut Nodes, notes: &mut Vec<String>, cpu: impl Fn(&Card) -> String) {
        for (rank, (card, gpu)) in self.gpus().enumerate() {
            if let Some((bandwidth, count)) = gpu.c2c {
                let link = Links::new(format!("gpu{rank}"), cpu(card), LinkKind::Smp, bandwidth);
                node.links.push(Links { count: Some(count), ..link });
            }
        }
        if self.gpus().any(|(_, gpu)| gpu.c2c.is_some()) {
            notes.push("The `smp` links between GPUs and CPUs are NVLink-C2C.".into());
        }
    }

    fn add_nvswitches(&self, node: &mut Nodes, notes: &mut Vec<String>) {
        let switches = self.gpus().map(|(_, gpu)| switch_name(gpu)).collect_vec();
        let multicast =
            self.gpus().all(|(_, gpu)| gpu.capability.is_some_and(Capability::has_multimem));
        for name in switches.iter().flatten().unique() {
            node.switches.push(Switches { multicast, ..Switches::named(name) });
        }
        let outside = switches.iter().positions(Option::is_none).map(|rank| rank as u32);
        if (1..switches.len()).contains(&outside.clone().count()) {
            notes.push(format!("No NVLink to the switch is given for GPU {}.", ranges(outside)));
        }
    }

    fn add_gpu_links(
        &self,
        node: &mut Nodes,
        notes: &mut Vec<String>,
        cpu: impl Fn(&Card) -> String,
    ) -> Result<()> {
        let gpus = self.gpus().collect_vec();
        if let Some(bus) = gpus.iter().map(|(card, _)| &card.pci.bus).duplicates().next() {
            refuse!("two GPUs have the address {}: give the file of one node", quoted(bus));
        }
        let ranks: FxHashMap<_, _> = gpus.iter().map(|(card, _)| &card.pci.bus).zip(0..).collect();
        let mut counts = BTreeMap::<(usize, String), u16>::new();
        let (mut circular, mut dangling) = (Vec::new(), Vec::new());
        for (rank, (card, gpu)) in gpus.iter().enumerate() {
            for &(ref peer, count) in gpu.peers.iter().filter(|(_, count)| *count > 0) {
                let to = match peer {
                    Peer::Switch => switch_name(gpu).unwrap_or_default(),
                    Peer::Cpu => cpu(card),
                    Peer::Gpu(bus) => match ranks.get(bus) {
                        Some(&other) if other != rank => format!("gpu{other}"),
                        other => {
                            let lost = if other.is_some() { &mut circular } else { &mut dangling };
                            lost.push((rank, count));
                            continue;
                        }
                    },
                };
                let total = counts.entry((rank, to)).or_default();
                *total = total.saturating_add(count);
            }
        }
        for (&(rank, ref to), &count) in &counts {
            let (name, gpu) = (format!("gpu{rank}"), gpus[rank].1);
            let other = to.strip_prefix("gpu").and_then(|other| other.parse::<usize>().ok());
            let one_way =
                other.is_some_and(|other| counts.get(&(other, name.clone())) != Some(&count));
            if one_way || other.is_none_or(|other| rank < other) {
                let link = Links::new(name, to, gpu.kind, gpu.bandwidth);
                node.links.push(Links { count: NonZeroU16::new(count), one_way, ..link });
            }
        }
        notes.extend(left_out(&circular, "name the GPU itself as their far end, and not its peer"));
        notes.extend(left_out(&dangling, "end at a GPU that is not listed"));
        Ok(())
    }
}

fn left_out(links: &[(usize, u16)], reason: &str) -> Option<String> {
    let counts = links.iter().map(|&(rank, count)| (rank, u32::from(count)));
    let by_gpu = counts.into_grouping_map().sum();
    let each = by_gpu.values().sorted().dedup().join(" or ");
    let gpus = by_gpu.len();
    (gpus > 0).then(|| format!("Left out {each} links on each of {gpus} GPUs: they {reason}."))
}
