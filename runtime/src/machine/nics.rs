//! Decides which of its host's NICs a rank uses.
//!
//! The host's topology assigns the NICs to all GPUs of the host, including the GPUs on which the
//! communicator has no rank. A GPU is therefore on the same rails in every communicator, and does
//! not take the NICs that are assigned to the other GPUs.

use hocket_plan::Rank;
use hocket_topology::{Gpu, Host};
use itertools::Itertools;

use super::sysfs::Sysfs;
use crate::device::PciAddress;
use crate::error::{Result, cannot};

/// The ranks that are on the same host as this rank, including this rank.
pub struct Neighbours {
    /// The PCI address of each rank's GPU, or `None` if the rank runs on the CPU.
    pub gpus: Vec<Option<PciAddress>>,
    /// This rank's index in `gpus`.
    pub place: usize,
}

impl Neighbours {
    /// Returns this rank's share of `nics`, which lists the host's NICs and must not be empty.
    /// Ranks that share a GPU divide that GPU's NICs among them, and ranks on the CPU divide all
    /// NICs.
    pub fn share(&self, nics: Vec<String>, sysfs: &Sysfs) -> Result<Vec<String>> {
        let own = self.gpus[self.place];
        let near = match own {
            Some(gpu) if nics.len() > 1 => self.nearest(gpu, nics, sysfs)?,
            _ => nics,
        };
        let sharers = self.gpus.iter().filter(|&&gpu| gpu == own).count();
        Ok(hocket_topology::nic_share(&near, self.sharer(), sharers).to_vec())
    }

    /// The number of lower ranks on the same GPU as this rank, or on the CPU if this rank is.
    pub fn sharer(&self) -> usize {
        self.gpus[..self.place].iter().filter(|&&gpu| gpu == self.gpus[self.place]).count()
    }

    fn nearest(&self, gpu: PciAddress, nics: Vec<String>, sysfs: &Sysfs) -> Result<Vec<String>> {
        let in_use = self.gpus.iter().flatten().map(PciAddress::to_string);
        let gpus = sysfs.gpus().chain(in_use).sorted().dedup().collect_vec();
        let own = Rank::at(gpus.partition_point(|other| *other < gpu.to_string()));
        let (names, nics): (Vec<_>, Vec<_>) = sysfs.nics(nics).into_iter().unzip();
        // The GPUs are described without their NVLinks, because no NVLink leads to a NIC.
        let cards =
            gpus.iter().map(|gpu| sysfs.gpu(gpu, Gpu::nvidia(0.into()))).chain(nics).collect();
        let host = Host { cards, notes: Vec::new() }.topology();
        let host = host.map_err(cannot("place this host's NICs"))?;
        let all = host.devices().iter().positions(|device| device.kind.is_nic()).zip(names);
        let is_own = |device: usize| host.nics(own).iter().any(|nic| nic.index() == device);
        Ok(all.filter(|(device, _)| is_own(*device)).map(|(_, name)| name).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;
    use std::path::{Path, PathBuf};

    use hocket_topology::{Card, Role};

    use super::*;

    /// A sysfs tree, and a file that overrides it.
    struct Mock(tempfile::TempDir, Option<PathBuf>);

    fn write(folder: &Path, files: &[(&str, &str)]) {
        std::fs::create_dir_all(folder).unwrap();
        for (name, text) in files {
            std::fs::write(folder.join(name), format!("{text}\n")).unwrap();
        }
    }

    fn at(bus: u32) -> PciAddress {
        PciAddress { domain: 0, bus, device: 0 }
    }

    impl Mock {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap(), None)
        }

        fn sysfs(&self) -> Sysfs {
            Sysfs::at(self.0.path().into()).corrected_by(self.1.as_deref())
        }

        /// Creates a PCI device on `bus`, and returns its folder. Buses 0x10 to 0x1f are behind one
        /// PCIe switch, 0x20 to 0x2f are behind the next, and so on. The buses from 0x80 up belong
        /// to the second CPU.
        fn device(&self, bus: u32) -> PathBuf {
            let (switch, cpu) = (bus & 0xf0, (bus / 0x80).to_string());
            let mut folder = self.0.path().join(format!("devices/pci{cpu}"));
            let ports = [format!("root{switch}"), format!("up{switch}"), format!("down{bus}")];
            for (depth, name) in ports.into_iter().chain([at(bus).to_string()]).enumerate() {
                folder.push(name);
                let speed = if depth == 0 { "16.0 GT/s PCIe" } else { "32.0 GT/s PCIe" };
                write(&folder, &[("max_link_speed", speed), ("max_link_width", "16")]);
                write(&folder, &[("class", "0x060400"), ("numa_node", &cpu)]);
            }
            write(&self.0.path().join("bus/pci/devices"), &[]);
            symlink(&folder, self.0.path().join(format!("bus/pci/devices/{}", at(bus)))).unwrap();
            folder
        }

        fn gpus(self, buses: &[u32]) -> Self {
            let files = [("vendor", "0x10de"), ("class", "0x030200")];
            buses.iter().for_each(|&bus| write(&self.device(bus), &files));
            self
        }

        fn nic(self, name: &str, bus: u32, gigabits: u32) -> Self {
            let nic = self.0.path().join("class/infiniband").join(name);
            let rate = format!("{gigabits} Gb/sec (4X NDR)");
            write(&nic.join("ports/1"), &[("state", "4: ACTIVE"), ("rate", &rate)]);
            write(&nic.join("ports/2"), &[("state", "1: DOWN")]);
            symlink(self.device(bus), nic.join("device")).unwrap();
            self
        }

        /// Places one rank on the GPU at each of `buses`, and returns the NICs that each rank gets.
        fn assigned(&self, buses: &[u32], nics: &str) -> Vec<String> {
            self.assigned_to(buses.iter().map(|&bus| Some(at(bus))).collect(), nics)
        }

        fn assigned_to(&self, gpus: Vec<Option<PciAddress>>, nics: &str) -> Vec<String> {
            let share = |place| {
                let nics = nics.split(' ').map(String::from).collect();
                Neighbours { gpus: gpus.clone(), place }
                    .share(nics, &self.sysfs())
                    .unwrap()
                    .join(" ")
            };
            (0..gpus.len()).map(share).collect()
        }
    }

    #[test]
    fn a_nic_is_placed_on_its_pcie_tree() {
        let mock = Mock::new().nic("mlx5_0", 0x81, 400);
        let nics = mock.sysfs().nics(mock.sysfs().active_ports());
        let [(name, Card { cpu: 1, switches, pci, role: Role::Nic(speed) })] = &nics[..] else {
            panic!("expected one port on the second CPU")
        };
        let rate = |text: &str| text.parse().ok();
        assert_eq!(
            (&**name, *speed, pci.bandwidth),
            ("mlx5_0:1", rate("50 GB/s"), rate("63 GB/s"))
        );
        let switches = switches.iter().map(|pci| (pci.bus.as_str(), pci.bandwidth)).collect_vec();
        assert_eq!(switches, [("up128", rate("31.5 GB/s"))]);
    }

    #[test]
    fn a_gpu_takes_its_nearest_nic_whatever_the_names_and_the_ranks() {
        let mock = Mock::new().gpus(&[0x10, 0x20, 0x80, 0x90]).nic("storage", 0x12, 100);
        let mock = mock.nic("a", 0x91, 400).nic("b", 0x11, 400).nic("c", 0x81, 400);
        let (mock, all) = (mock.nic("d", 0x21, 400), "a:1 b:1 c:1 d:1 storage:1");
        assert_eq!(mock.assigned(&[0x10, 0x20, 0x80, 0x90], all), ["b:1", "d:1", "c:1", "a:1"]);
        assert_eq!(mock.assigned(&[0x90, 0x20], all), ["a:1", "d:1"]);
        // If a GPU's nearest NIC is not available, the GPU prefers a NIC on the same CPU.
        assert_eq!(mock.assigned(&[0x10, 0x80], "a:1 d:1"), ["d:1", "a:1"]);
        assert_eq!(mock.assigned(&[0x10, 0x20], "a:1 c:1"), ["c:1", "a:1"]);
    }

    #[test]
    fn a_topology_file_overrides_the_positions_unless_it_cannot_be_read() {
        let mut mock = Mock::new().gpus(&[0x10, 0x20]).nic("a", 0x11, 400).nic("b", 0x21, 400);
        let switch = |number, [gpu, nic]: [u32; 2]| {
            let (gpu, nic) = (at(gpu), at(nic));
            format!(
                r#"<pci busid="ffff:ff:0{number}.0"><pci busid="{gpu}"/><pci busid="{nic}"/></pci>"#
            )
        };
        let (first, second) = (switch(1, [0x10, 0x21]), switch(2, [0x20, 0x11]));
        let file = format!(r#"<system><cpu numaid="0">{first}{second}</cpu></system>"#);
        write(mock.0.path(), &[("whole.xml", &file), ("cut.xml", &file[..100])]);
        for (name, first) in [("whole.xml", "b:1"), ("cut.xml", "a:1"), ("absent.xml", "a:1")] {
            mock.1 = Some(mock.0.path().join(name));
            assert_eq!(mock.assigned(&[0x10, 0x20], "a:1 b:1")[0], first, "{name}");
        }
    }

    #[test]
    fn gpus_on_one_switch_keep_to_rails_of_their_own() {
        let nic = |mock: Mock, n: u32| mock.nic(&format!("efa{n}"), 0x1f - n, 100);
        let mock = (0..4).fold(Mock::new().gpus(&[0x10, 0x11]), nic);
        let all = "efa0-rdm efa1-rdm efa2-rdm efa3-rdm";
        assert_eq!(mock.assigned(&[0x10, 0x11], all), ["efa3-rdm efa2-rdm", "efa1-rdm efa0-rdm"]);
        assert_eq!(mock.assigned(&[0x11], all), ["efa1-rdm efa0-rdm"]);
        assert_eq!(mock.assigned(&[0x11; 3], all), ["efa1-rdm", "efa1-rdm", "efa0-rdm"]);
    }

    #[test]
    fn a_nic_is_for_verbs_unless_it_is_an_efa() {
        use crate::Transport::{Libfabric, Verbs};
        let found = |mock: &Mock| [Verbs, Libfabric].map(|it| mock.sysfs().has_nic_for(it));
        assert_eq!(found(&Mock::new()), [false, false]);
        let mock = Mock::new().nic("rdmap17s0", 0x11, 100);
        assert_eq!(found(&mock), [true, false]);
        let driver = mock.0.path().join("class/infiniband/rdmap17s0/device/driver");
        symlink("../../bus/pci/drivers/efa", driver).unwrap();
        assert_eq!(found(&mock), [false, true]);
    }

    #[test]
    fn nics_at_no_known_distance_are_dealt_in_order() {
        assert_eq!(Mock::new().assigned(&[0x20, 0x10], "a b c d"), ["c d", "a b"]);
        assert_eq!(Mock::new().assigned_to(vec![None; 2], "a b c d"), ["a b", "c d"]);
    }
}
