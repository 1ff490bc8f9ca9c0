//! Reads only the PCIe tree from NCCL's XML. A cloud's virtual machine hides that tree, so its
//! provider ships a file that says where each card really is.

use rustc_hash::FxHashMap;

use super::element::{self, Element};
use crate::error::{Error, refuse};
use crate::import::text;
use crate::{Card, Pci};

/// The positions of a host's PCI devices, as a file for `NCCL_TOPO_FILE` gives them.
#[derive(Clone, Debug, Default)]
pub struct PcieTree {
    /// For each address, the device's CPU, and the path from that CPU down to the device itself.
    paths: FxHashMap<String, (i64, Vec<Pci>)>,
}

impl PcieTree {
    /// Parses a file. Its devices need nothing but their addresses.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        let text = text(bytes)?;
        let Some(start) = super::start(&text) else { refuse!("it has no `system` element") };
        let mut tree = Self::default();
        for (cpu, position) in element::parse(&text, start)?.children("cpu").zip(0..) {
            tree.visit(cpu, cpu.get("numaid").parse().unwrap_or(position), &[]);
        }
        Ok(tree)
    }

    fn visit(&mut self, parent: &Element, cpu: i64, above: &[Pci]) {
        for child in parent.children("pci") {
            let own = super::pci(child);
            let (bus, path) = (own.bus.clone(), [above, &[own]].concat());
            self.visit(child, cpu, &path);
            self.paths.insert(bus, (cpu, path));
        }
    }

    /// Moves a card to the position that the file gives it. A card that the file lacks stays.
    #[must_use]
    pub fn place(&self, mut card: Card) -> Card {
        if let Some((cpu, path)) = self.paths.get(&card.pci.bus)
            && let Some((own, switches)) = path.split_last()
        {
            (card.cpu, card.switches) = (*cpu, switches.to_vec());
            card.pci.bandwidth = own.bandwidth.or(card.pci.bandwidth);
        }
        card
    }
}
