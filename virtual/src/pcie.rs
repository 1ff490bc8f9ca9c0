//! Places a machine's GPUs and NICs in the PCIe trees of their hosts, and writes those trees in the
//! form that Linux gives them in `/sys`.

use std::collections::{BTreeMap, VecDeque};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use hocket_plan::Rank;
use hocket_topology::{Bandwidth, DeviceId, DeviceKind, Link, LinkKind, Topology};
use hocket_virtual_protocol::GpuId;

const BRIDGE_CLASS: &str = "0x060400";

/// A NIC, as the network knows it.
#[derive(Clone, Copy)]
pub struct Nic {
    /// Its number in the whole machine.
    pub number: u32,
    /// Its position among the NICs of its host.
    pub rail: u32,
}

/// A device's position under a CPU.
#[derive(Clone, Default)]
struct Position {
    cpu: u32,
    /// The switches above the device and then the device itself, each with the rate of its link.
    path: Vec<(DeviceId, Option<Bandwidth>)>,
}

#[derive(Clone)]
enum Role {
    Gpu(GpuId),
    Nic(Nic, Bandwidth),
}

/// The GPUs and NICs of all hosts, each with its host and its position there.
#[derive(Clone)]
pub struct Pcie(Vec<(Role, u32, Position)>);

impl Pcie {
    pub fn new(topology: &Topology) -> Self {
        let (positions, mut cards) = (positions(topology), Vec::new());
        let (mut nics, mut rails) = (0.., BTreeMap::<u32, u32>::new());
        let mut add_nic = |cards: &mut Vec<_>, host, rate, position| {
            let rail = rails.entry(host).and_modify(|rail| *rail += 1).or_default();
            let nic = Nic { number: nics.next().unwrap_or_default(), rail: *rail };
            cards.push((Role::Nic(nic, rate), host, position));
        };
        for (id, position) in positions {
            let host = topology[id].node.unwrap_or_default();
            match (topology[id].kind, topology.rank_of(id)) {
                (DeviceKind::Nic(rate), _) => add_nic(&mut cards, host, rate, position),
                (_, Some(Rank(rank))) => {
                    // A GPU that the topology links straight to a network gets a NIC for that.
                    if let Some(link) = links(topology, id, LinkKind::Network).next() {
                        add_nic(&mut cards, host, link.bandwidth, position.clone());
                    }
                    cards.push((Role::Gpu(GpuId(rank)), host, position));
                }
                _ => {}
            }
        }
        Self(cards)
    }

    /// Finds a NIC by the name that [`Self::write`] gives it.
    pub fn nic(&self, name: &str) -> Option<Nic> {
        self.0.iter().find_map(|(role, ..)| match role {
            Role::Nic(nic, _) if nic.name() == name => Some(*nic),
            _ => None,
        })
    }

    /// Writes a tree for each host into a folder with the host's number, and one for a process that
    /// sees every host into the folder `all`.
    pub fn write(&self, root: &Path) -> io::Result<()> {
        for (role, host, Position { cpu, path }) in &self.0 {
            let (address, class) = match role {
                Role::Gpu(gpu) => (gpu.pci_address(), "0x030200"),
                Role::Nic(Nic { number, .. }, _) => {
                    ((0xf000 + number / 256, number % 256), "0x020700")
                }
            };
            let address = format!("{:04x}:{:02x}:00.0", address.0, address.1);
            // Each device is under a bridge, which is a port of the switch or of the CPU above it.
            let mut folder = root.join(format!("devices/host{host}-cpu{cpu}"));
            for (depth, &(DeviceId(id), rate)) in path.iter().enumerate() {
                let is_card = depth + 1 == path.len();
                folder.push(format!("port{id}"));
                write_device(&folder, BRIDGE_CLASS, *cpu, rate)?;
                folder.push(if is_card { address.clone() } else { format!("switch{id}") });
                write_device(&folder, if is_card { class } else { BRIDGE_CLASS }, *cpu, rate)?;
            }
            for tree in [host.to_string(), "all".into()].map(|name| root.join(name)) {
                symlink(&folder, made(tree.join("bus/pci/devices"))?.join(&address))?;
                match role {
                    Role::Gpu(_) => fs::write(folder.join("vendor"), "0x10de")?,
                    Role::Nic(nic, rate) => {
                        let nic = tree.join("class/infiniband").join(nic.name());
                        let (port, gigabits) =
                            (made(nic.join("ports/1"))?, rate.gigabytes_per_second() * 8.0);
                        fs::write(port.join("state"), "4: ACTIVE")?;
                        fs::write(port.join("rate"), format!("{gigabits} Gb/sec"))?;
                        symlink(&folder, nic.join("device"))?;
                    }
                }
            }
        }
        Ok(())
    }
}

impl Nic {
    pub fn name(self) -> String {
        format!("virtual{}", self.number)
    }
}

fn links(topology: &Topology, from: DeviceId, kind: LinkKind) -> impl Iterator<Item = &Link> {
    topology.leaving(from).iter().map(|&link| &topology[link]).filter(move |link| link.kind == kind)
}

/// Follows the PCIe links down from each CPU. A topology may leave its CPUs out, or link a GPU
/// straight to its NIC. Devices that are linked only to each other get a switch on a CPU of their
/// host, with a link that is as fast as theirs.
fn positions(topology: &Topology) -> BTreeMap<DeviceId, Position> {
    let ids = (0..topology.devices().len() as u32).map(DeviceId);
    let priority = |&id: &DeviceId| match topology[id].kind {
        DeviceKind::Cpu => 0,
        DeviceKind::Switch { .. } => 1,
        _ => 2,
    };
    let mut roots: Vec<_> = ids.collect();
    roots.sort_by_key(priority);
    let mut positions = BTreeMap::new();
    for root in roots {
        let rate = links(topology, root, LinkKind::Pcie).next().map(|link| link.bandwidth);
        let under_root = match priority(&root) {
            _ if positions.contains_key(&root) => continue,
            0 => Position { cpu: root.0, path: Vec::new() },
            _ => {
                Position { cpu: topology[root].node.unwrap_or_default(), path: vec![(root, rate)] }
            }
        };
        let mut own = under_root.clone();
        own.path.extend((priority(&root) == 2).then_some((root, rate)));
        positions.insert(root, own);
        let mut queue = VecDeque::from([(root, under_root)]);
        while let Some((parent, above)) = queue.pop_front() {
            for link in links(topology, parent, LinkKind::Pcie) {
                if !positions.contains_key(&link.to) && priority(&link.to) > 0 {
                    let mut position = above.clone();
                    position.path.push((link.to, Some(link.bandwidth)));
                    positions.insert(link.to, position.clone());
                    // What is linked to a card is on the same switch as that card.
                    queue.push_back((
                        link.to,
                        if priority(&link.to) == 1 { position } else { above.clone() },
                    ));
                }
            }
        }
    }
    positions
}

fn made(folder: PathBuf) -> io::Result<PathBuf> {
    fs::create_dir_all(&folder).map(|()| folder)
}

/// Writes the files of one PCI device, whose link is the standard one that is nearest to `rate`.
fn write_device(folder: &Path, class: &str, cpu: u32, rate: Option<Bandwidth>) -> io::Result<()> {
    let standard =
        ["16", "8", "4"].map(|width| ["8", "16", "32", "64"].map(|speed| (speed, width)));
    let link = rate.and_then(|rate| {
        let error = |&(speed, width): &(&str, &str)| {
            Bandwidth::of_pcie(speed, width)
                .map(|it| it.bytes_per_us().abs_diff(rate.bytes_per_us()))
        };
        standard.into_iter().flatten().min_by_key(error)
    });
    let (speed, width) = link.unwrap_or(("Unknown", "0"));
    let (speed, cpu) = (format!("{speed} GT/s PCIe"), cpu.to_string());
    let files = [
        ("class", class),
        ("numa_node", &cpu),
        ("max_link_speed", &speed),
        ("max_link_width", width),
    ];
    fs::create_dir_all(folder)?;
    files.into_iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))
}
