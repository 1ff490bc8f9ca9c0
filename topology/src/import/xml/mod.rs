//! Reads the XML that NCCL and RCCL write to `NCCL_TOPO_DUMP_FILE`.
//!
//! It also reads the partial files that cloud providers ship, which list only the PCI tree.
//! Messages call such a file a *skeleton*.

mod element;
mod pcie_tree;

use std::num::NonZeroU16;
use std::str::FromStr;

use itertools::Itertools;
use rustc_hash::FxHashSet;

use self::element::{Element, start_of};
pub use self::pcie_tree::PcieTree;
use super::host::MOST_NVLINKS;
use super::{Card, Gpu, Host, Pci, Peer, Role, trays};
use crate::Bandwidth;
use crate::description::Description;
use crate::error::{Error, Result, quoted, refuse};

const AMAZON: &str = "0x1d0f";
/// The start of an NVSwitch's address if the host cannot see the switch.
const HIDDEN_SWITCH: &str = "fffffff";
const FULL_FILE: &str = "For the whole node, run NCCL on it with NCCL_TOPO_DUMP_FILE set";

/// Returns the offset at which NCCL's XML starts, if the text contains it.
pub(super) fn start(text: &str) -> Option<usize> {
    let root = start_of("<system", text)?;
    Some(start_of("<!--", &text[..root]).unwrap_or(root))
}

/// Reads the XML at the offset `start`. If NVLink spans several hosts, the file lists them all, and
/// the attribute `host_hash` tells them apart.
pub(super) fn read(text: &str, start: usize) -> Result<Description> {
    let root = element::parse(text, start)?;
    if root.name != "system" {
        refuse!("its root element is {}, and a topology's is `system`", quoted(&root.name));
    }
    let hash = |cpu: &Element| {
        cpu.get("host_hash").to_lowercase().trim_start_matches(['0', 'x']).to_owned()
    };
    let mut hosts = root.children("cpu").into_group_map_by(|cpu| hash(cpu));
    // A `cpu` element that the user added has no hash. It belongs to the only other host.
    if hosts.len() == 2 && hosts.contains_key("") {
        hosts = [(String::new(), root.children("cpu").collect())].into();
    }
    let hosts = hosts.into_values().sorted_by_key(|cpus| cpus[0].offset);
    let mut readers: Vec<HostReader> =
        hosts.map(|cpus| HostReader::read(text, &cpus)).try_collect()?;
    let empty = readers.extract_if(.., |reader| reader.gpus.is_empty()).collect_vec();
    if readers.is_empty() {
        let unclassed: usize = empty.iter().map(|reader| reader.unclassed).sum();
        refuse!(
            "it has no `gpu` element, and {unclassed} PCI devices with no class, so it does not \
             say which are GPUs and which are NICs, nor any link's rate; no preset can be matched \
             to it. {FULL_FILE}"
        );
    }
    let mut notes = Vec::new();
    if !empty.is_empty() {
        notes.push(format!("Left out {} hosts that have no GPU.", empty.len()));
    }
    readers.sort_by_key(|reader| reader.ranks().next().unwrap_or(i64::MAX));
    if !readers.iter().flat_map(HostReader::ranks).is_sorted() {
        notes.push("The hosts' ranks are interleaved: renumbered host by host.".into());
    }
    trays::describe(&readers.into_iter().map(HostReader::finish).collect_vec(), notes)
}

fn pci(element: &Element) -> Pci {
    let bus = match element.get("busid") {
        "" => element.offset.to_string(),
        bus => bus.to_lowercase(),
    };
    Pci { bus, bandwidth: Bandwidth::of_pcie(element.get("link_speed"), element.get("link_width")) }
}

/// Collects the GPUs and NICs of one host while its elements are visited.
#[derive(Default)]
struct HostReader<'a> {
    text: &'a str,
    /// The GPUs, each with its rank and its device number if the file gives them.
    gpus: Vec<([Option<i64>; 2], Card)>,
    nics: Vec<Card>,
    port_names: Vec<&'a str>,
    /// The number of GPUs that are known only by their PCI class.
    bare_gpus: usize,
    unclassed: usize,
    /// The number of GPUs that are listed several times, once for each of their ranks.
    divided_gpus: usize,
    /// The number of `pcilink` elements, each of which is one end of a link between PCIe switches.
    side_links: usize,
    has_efa: bool,
    /// If a GPU repeats its switch links for each peer, the number that it lists and the real
    /// number.
    overstated: Option<(usize, u16)>,
}

impl<'a> HostReader<'a> {
    fn read(text: &'a str, cpus: &[&'a Element]) -> Result<Self> {
        let mut reader = Self { text, ..Self::default() };
        for cpu in cpus {
            // Sockets that have no number must still get different numbers.
            let number = reader.number(cpu, "numaid")?.filter(|&number| number >= 0);
            reader.visit(cpu, number.unwrap_or(i64::MIN + cpu.offset as i64), &[])?;
        }
        reader.gpus.sort_by_key(|(order, card)| (order[0].is_none(), *order, card.pci.bus.clone()));
        Ok(reader)
    }

    fn ranks(&self) -> impl Iterator<Item = i64> {
        self.gpus.iter().filter_map(|([rank, _], _)| *rank)
    }

    fn number<T: FromStr>(&self, element: &Element, name: &str) -> Result<Option<T>> {
        let value = Some(element.get(name)).filter(|value| !value.is_empty());
        value.map(str::parse).transpose().map_err(|_| self.bad(element, name))
    }

    fn bad(&self, element: &Element, name: &str) -> Error {
        let message = format!("`{name}` cannot be {}", quoted(element.get(name)));
        Error::new(message).at_offset(self.text, element.offset)
    }

    /// Visits an element and everything below it. `path` runs from the CPU down to `element`, and
    /// is empty for the CPU itself.
    fn visit(&mut self, element: &'a Element, cpu: i64, path: &[Pci]) -> Result<()> {
        let (own, above) =
            path.split_last().map_or((Pci::default(), path), |(a, b)| (a.clone(), b));
        let card =
            |above: &[Pci], role| Card { cpu, switches: above.to_vec(), pci: own.clone(), role };
        let listed = || element.children("nic").flat_map(|nic| nic.children("net"));
        // An element with `net="0"` is only another plugin's name for a port that is already
        // listed.
        let ports = listed().filter(|port| port.get("net") != "0").collect_vec();
        for port in &ports {
            let megabits = self.number::<i64>(port, "speed")?;
            let speed = megabits.and_then(|speed| format!("{speed} Mb/s").parse().ok());
            // The ports of one card share the card's PCIe link, as if they were behind a switch.
            self.nics.push(card(if ports.len() > 1 { path } else { above }, Role::Nic(speed)));
            self.port_names.push(port.get("name"));
        }
        let class = element.get("class");
        if let Some(gpu) = element.children("gpu").next() {
            let order = [self.number(gpu, "rank")?, self.number(gpu, "dev")?];
            self.divided_gpus += usize::from(element.children("gpu").count() > 1);
            self.gpus.push((order, card(above, Role::Gpu(self.gpu(gpu)?))));
        } else if class.starts_with("0x03") || class.starts_with("0x12") {
            self.bare_gpus += 1;
            self.gpus.push(([None; 2], card(above, Role::Gpu(Gpu::nvidia(0.into())))));
        } else if class.starts_with("0x02") && listed().next().is_none() {
            self.has_efa |= element.get("vendor") == AMAZON;
            self.nics.push(card(above, Role::Nic(None)));
        } else if class.is_empty() && element.children.is_empty() && !path.is_empty() {
            self.unclassed += 1;
        }
        self.side_links += element.children("pcilink").count();
        for child in element.children("pci") {
            self.visit(child, cpu, &[path, &[pci(child)]].concat())?;
        }
        Ok(())
    }

    fn gpu(&self, element: &Element) -> Result<Gpu> {
        let amd = |rate| Gpu::amd(Bandwidth::gigabytes(rate));
        let mut gpu = match element.get("gcn").trim_start_matches("gfx").get(..3) {
            None => Gpu::nvidia(self.number(element, "sm")?.unwrap_or(0_u32).into()),
            Some("906" | "908") => amd(46),
            Some("910" | "90a") => amd(50),
            Some(_) => amd(64),
        };
        for link in element.children("nvlink").chain(element.children("xgmi")) {
            let peer = match link.get("tclass") {
                "0x068000" => Peer::Switch,
                "0x068001" => Peer::Cpu,
                _ if link.get("target").starts_with(HIDDEN_SWITCH) => Peer::Switch,
                _ => Peer::Gpu(link.get("target").to_lowercase()),
            };
            gpu.peers.push((peer, self.number(link, "count")?.unwrap_or(1)));
        }
        if let Some(c2c) = element.children("c2c").next() {
            let rate =
                format!("{} MB/s", c2c.get("bw")).parse().map_err(|_| self.bad(c2c, "bw"))?;
            gpu.c2c = NonZeroU16::new(self.number(c2c, "count")?.unwrap_or(1)).map(|it| (rate, it));
        }
        Ok(gpu)
    }

    fn finish(mut self) -> Host {
        self.count_switch_links_once();
        let mut notes = Vec::new();
        if self.bare_gpus > 0 {
            let advice = match self.nearest_preset() {
                Some(preset) => format!("By its cards, the preset `{preset}` would complete it"),
                None => "No preset has its number of GPUs".into(),
            };
            notes.push(format!(
                "A skeleton: {} GPUs have only a PCI class, so their model, order and NVLinks are \
                 left out. {advice}. {FULL_FILE}.",
                self.bare_gpus
            ));
        }
        for (count, what) in [
            (self.unclassed, "PCI devices that have no class"),
            (self.side_links, "`pcilink` elements, which join PCIe switches past their CPU"),
        ] {
            notes.extend((count > 0).then(|| format!("Left out {count} {what}.")));
        }
        if self.divided_gpus > 0 {
            let count = self.divided_gpus;
            notes.push(format!(
                "{count} GPUs are listed with several ranks: each is one rank here."
            ));
        }
        if let Some((listed, real)) = self.overstated {
            notes.push(format!(
                "A GPU lists {listed} NVLinks, which are its {real} to the switch repeated for \
                 each peer: counted once."
            ));
        }
        let (ports, names) = (self.port_names.len(), self.port_names.iter().unique().count());
        if names < ports {
            notes.push(format!("{ports} network ports have only {names} names: all are kept."));
        }
        let cards = self.gpus.into_iter().map(|(_, card)| card).chain(self.nics).collect();
        Host { cards, notes }
    }

    /// Removes repeated links to the switch. Under some hypervisors, a GPU lists all these links
    /// once for each of its peers. No GPU has more than [`MOST_NVLINKS`] links, which distinguishes
    /// that case from real links to several switches.
    fn count_switch_links_once(&mut self) {
        for (_, card) in &mut self.gpus {
            let Role::Gpu(Gpu { peers, .. }) = &mut card.role else { continue };
            let listed = peers.iter().map(|&(_, count)| usize::from(count)).sum();
            let counts: FxHashSet<_> = peers.iter().map(|&(_, count)| count).collect();
            let is_switched =
                peers.len() > 1 && peers.iter().all(|(peer, _)| *peer == Peer::Switch);
            if is_switched && counts.len() == 1 && listed > usize::from(MOST_NVLINKS) {
                peers.truncate(1);
                self.overstated = Some((listed, peers[0].1));
            }
        }
    }

    fn nearest_preset(&self) -> Option<&'static str> {
        let is_pcie_5 = self.gpus[0].1.pci.bandwidth > Some(Bandwidth::gigabytes(32));
        match (self.gpus.len(), self.nics.len()) {
            (8, ..=4) if self.has_efa => Some("aws-p4d"),
            (8, _) if self.has_efa => Some("aws-p5"),
            (8, _) if is_pcie_5 => Some("dgx-h100"),
            (8, ..=4) => Some("dgx-1"),
            (8, _) => Some("dgx-a100"),
            _ => None,
        }
    }
}
