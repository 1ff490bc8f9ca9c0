//! The links between ranks, for machines on which not every rank can send to every other equally
//! well.

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::{Partition, Rank, Symmetry};

/// The pairs of ranks that a schedule may let communicate directly.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Links {
    /// Every pair.
    All,
    /// Only the listed pairs, each in both directions.
    Only(Vec<(Rank, Rank)>),
    /// The listed pairs, and every pair of ranks that are in different domains.
    InDomains(Vec<(Rank, Rank)>),
}

/// A link in one direction, as its sender sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Wire {
    /// The receiver.
    pub to: Rank,
    /// The link's bandwidth, in any unit that is the same for all wires.
    pub rate: u64,
}

/// The direct links between ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Wiring {
    /// For each rank, the links that leave it, in order of receiver.
    wires: Vec<Vec<Wire>>,
    /// Ranks in different sets of this partition are linked by the network, and need no wire.
    network: Partition,
    is_complete: bool,
}

impl Wiring {
    /// Creates a wiring from the links that leave each rank. Any two ranks that are in different
    /// sets of `network` are linked too.
    pub fn new(mut wires: Vec<Vec<Wire>>, network: Partition) -> Self {
        wires.iter_mut().for_each(|own| own.sort_unstable());
        let ranks = (0..wires.len()).map(Rank::at);
        let sizes = ranks.clone().counts_by(|rank| network.set_of(rank));
        let is_complete =
            ranks.zip(&wires).all(|(rank, own)| own.len() + 1 == sizes[&network.set_of(rank)]);
        Self { wires, network, is_complete }
    }

    /// Restricts the wiring to `ranks`, which are renumbered from 0 in the order given.
    #[must_use]
    pub fn subset(&self, ranks: &[Rank]) -> Self {
        let mut renumbered = vec![None; self.wires.len()];
        ranks.iter().zip(0..).for_each(|(old, new)| renumbered[old.index()] = Some(Rank(new)));
        let keep = |wire: &Wire| Some(Wire { to: renumbered[wire.to.index()]?, ..*wire });
        let wires = ranks.iter().map(|&from| self.wires(from).iter().filter_map(keep).collect());
        Self::new(wires.collect(), self.network.subset(ranks))
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.wires.len() as u32
    }

    /// Whether every rank can send to every other.
    pub fn is_complete(&self) -> bool {
        self.is_complete
    }

    /// Returns the links that leave `from`, apart from those of the network.
    pub fn wires(&self, from: Rank) -> &[Wire] {
        &self.wires[from.index()]
    }

    /// Whether two ranks are linked by the network, and so need no wire.
    pub fn network_joins(&self, from: Rank, to: Rank) -> bool {
        self.network.separates(from, to)
    }

    /// Whether `from` can send to `to` with no rank forwarding.
    pub fn links(&self, from: Rank, to: Rank) -> bool {
        self.network_joins(from, to)
            || self.wires(from).binary_search_by_key(&to, |wire| wire.to).is_ok()
    }

    /// Whether every shift of `symmetry` maps each link to a link with the same rate.
    pub(crate) fn has_symmetry(&self, symmetry: &Symmetry) -> bool {
        let maps_wires = |(shift, from): (_, u32)| {
            let image = |wire: &Wire| Wire { to: symmetry.rank(wire.to, shift), ..*wire };
            let images = self.wires(Rank(from)).iter().map(image).sorted_unstable();
            images.eq(self.wires(symmetry.rank(Rank(from), shift)).iter().copied())
        };
        symmetry.preserves(&self.network, self.ranks())
            && symmetry.generators().cartesian_product(0..self.ranks()).all(maps_wires)
    }

    /// Returns the pairs of ranks that the verifier lets communicate in a schedule for `domains`. A
    /// pair counts in both directions, because signals may go against the direction of a link.
    pub fn allowed(&self, domains: &Partition) -> Links {
        let ranks = (0..self.ranks()).map(Rank);
        let ends =
            |from: Rank| self.wires(from).iter().map(move |it| (from.min(it.to), from.max(it.to)));
        let wired = ranks.clone().flat_map(ends);
        // Ranks that the network would link can be in one domain, if they use shared memory
        // instead. Such pairs have to be listed.
        let shared_memory_pairs = ranks.filter(|_| *domains != self.network).tuple_combinations();
        let shared_memory_pairs = shared_memory_pairs
            .filter(|&(a, b)| self.network_joins(a, b) && !domains.separates(a, b));
        let pairs = || wired.chain(shared_memory_pairs).sorted().dedup().collect();
        match (self.is_complete, self.network.is_whole()) {
            (true, _) => Links::All,
            (false, true) => Links::Only(pairs()),
            (false, false) => Links::InDomains(pairs()),
        }
    }
}
