//! Reads from sysfs where the GPUs and the RDMA ports are in this host's PCIe tree.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use hocket_topology::{Bandwidth, Card, Gpu, MAX_FILE_BYTES, Pci, PcieTree, Role};
use itertools::Itertools;

use crate::config::Transport;
use crate::team::warn_once;

const NVIDIA: &str = "0x10de";
/// The prefix of the PCI class code of every display controller and 3D controller.
const GPU_CLASSES: &str = "0x03";

/// A sysfs tree. A device that the tree does not list is assumed to be attached directly to the
/// first CPU.
pub struct Sysfs {
    root: PathBuf,
    /// The positions that override those in the tree.
    stated: PcieTree,
}

impl Sysfs {
    pub fn at(root: PathBuf) -> Self {
        Self { root, stated: PcieTree::default() }
    }

    /// The tree of this host, which may be a virtual machine's.
    pub fn system() -> Self {
        Self::at(hocket_virtual_protocol::sysfs().unwrap_or("/sys".into()))
    }

    /// Lets a file in NCCL's XML say where the devices are. As in NCCL, a job can do without a file
    /// that cannot be read.
    pub fn corrected_by(mut self, file: Option<&Path>) -> Self {
        let Some(file) = file else { return self };
        let read = || -> std::result::Result<_, Box<dyn std::error::Error>> {
            let mut bytes = Vec::new();
            File::open(file)?.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
            Ok(PcieTree::parse(&bytes)?)
        };
        match read() {
            Ok(stated) => self.stated = stated,
            Err(why) => {
                let file = file.display().to_string();
                warn_once(&file, &format!("the PCIe tree in {file} is passed over: {why}"));
            }
        }
        self
    }

    fn devices(&self) -> PathBuf {
        self.root.join("bus/pci/devices")
    }

    fn rdma_devices(&self) -> PathBuf {
        self.root.join("class/infiniband")
    }

    pub fn class(&self, address: &str) -> String {
        read(&self.devices().join(address), "class")
    }

    /// Returns the PCI addresses of all NVIDIA GPUs, including those that this process may not use.
    pub fn gpus(&self) -> impl Iterator<Item = String> + use<> {
        let is_gpu = |device: &PathBuf| {
            read(device, "vendor") == NVIDIA && read(device, "class").starts_with(GPU_CLASSES)
        };
        entries(&self.devices()).filter(is_gpu).map(|device| name(&device))
    }

    pub fn gpu(&self, address: &str, links: Gpu) -> Card {
        self.stated.place(card(&self.devices().join(address), Role::Gpu(links)))
    }

    /// Whether the host has a NIC of the kind that `transport` is meant for, even if that NIC
    /// cannot be used.
    pub fn has_nic_for(&self, transport: Transport) -> bool {
        let is_efa = |nic: PathBuf| {
            nic.join("device/driver").read_link().is_ok_and(|it| it.ends_with("efa"))
        };
        let mut are_efa = entries(&self.rdma_devices()).map(is_efa);
        match transport {
            Transport::Verbs => are_efa.contains(&false),
            Transport::Libfabric => {
                are_efa.contains(&true) || entries(&self.root.join("class/cxi")).next().is_some()
            }
            _ => false,
        }
    }

    /// Returns the RDMA ports that are up, each in the form `device:port`.
    pub fn active_ports(&self) -> Vec<String> {
        let of_nic = |nic: PathBuf| {
            let ports = entries(&nic.join("ports"));
            let active = ports.filter(|port| read(port, "state").ends_with("ACTIVE"));
            active.map(move |port| format!("{}:{}", name(&nic), name(&port)))
        };
        entries(&self.rdma_devices()).flat_map(of_nic).collect()
    }

    /// Locates NICs in the PCIe tree, given their verbs or libfabric names. The result is sorted by
    /// PCI address, because that order is the same on all hosts of one model, whereas the order of
    /// the names can differ.
    pub fn nics(&self, names: Vec<String>) -> Vec<(String, Card)> {
        let place = |name: String| {
            let (device, port) = name.split_once(':').unwrap_or((&name, "1"));
            let nic = self.rdma_devices().join(device.strip_suffix("-rdm").unwrap_or(device));
            let rate = read(&nic.join("ports").join(port), "rate");
            let speed = rate.split_once(" Gb/").and_then(|(n, _)| format!("{n} Gb/s").parse().ok());
            (name, self.stated.place(card(&nic.join("device"), Role::Nic(speed))))
        };
        names.into_iter().map(place).sorted_by(|(_, a), (_, b)| a.pci.bus.cmp(&b.pci.bus)).collect()
    }
}

/// Describes a device's position in the PCIe tree.
///
/// In the device's sysfs path, each PCIe switch appears as two folders: its upstream port and then
/// a downstream port. Only the upstream port has a link towards the CPU, so every second ancestor
/// of the device is examined.
fn card(device: &Path, role: Role) -> Card {
    let device = device.canonicalize().unwrap_or_else(|_| device.into());
    let pci = |folder: &Path| Pci {
        bus: name(folder),
        bandwidth: [folder, folder.parent().unwrap_or(folder)]
            .into_iter()
            .filter_map(fastest)
            .min(),
    };
    let above = device.ancestors().skip(2).step_by(2);
    let mut switches =
        above.take_while(|folder| folder.join("class").is_file()).map(pci).collect_vec();
    switches.reverse();
    Card { cpu: read(&device, "numa_node").parse().unwrap_or(0), switches, pci: pci(&device), role }
}

/// Returns the maximum bandwidth of one end of a PCIe link. The link's current speed would be
/// misleading, because it drops while the link is idle.
fn fastest(port: &Path) -> Option<Bandwidth> {
    Bandwidth::of_pcie(&read(port, "max_link_speed"), &read(port, "max_link_width"))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).sorted()
}

fn read(folder: &Path, name: &str) -> String {
    std::fs::read_to_string(folder.join(name)).unwrap_or_default().trim().into()
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}
