//! Builds a topology from the GPUs and the NICs that the ranks really use.
//!
//! Each rank describes only its own cards. The topology is therefore right for any subset of a
//! host's GPUs, in any order, and for ranks that cannot see each other's GPUs.

use hocket_plan::{Partition, Rank};
use hocket_topology::{Card, Distance, Host, Role, Site};
use itertools::Itertools;

/// The rate of a NIC that is not known, such as the one that TCP uses. It is high, because the
/// proxy is what limits TCP.
const UNKNOWN_NIC: &str = "400 Gb/s";

/// The cards of all ranks, each of which has a GPU of its own.
pub struct Cards {
    pub gpus: Vec<Card>,
    /// The NICs of each rank, with their names. It is empty until a network has been chosen.
    pub nics: Vec<Vec<(String, Card)>>,
}

impl Cards {
    pub fn distance(&self, a: Rank, b: Rank) -> Distance {
        self.gpus[a.index()].distance_to(&self.gpus[b.index()])
    }

    /// Describes the machine, as it is used by ranks on these nodes and in these domains. Unless
    /// they have peer memory, their data takes no NVLink.
    pub fn site(
        &self,
        nodes: &Partition,
        domains: &Partition,
        has_peer_memory: bool,
    ) -> Option<Site> {
        let place = |&rank: &Rank| (domains.set_of(rank), nodes.set_of(rank));
        let ranks = (0..self.gpus.len()).map(Rank::at).sorted_by_key(place).collect_vec();
        let (mut hosts, mut gpus) = (vec![Vec::new(); domains.count() as usize], ranks.clone());
        for members in ranks.chunk_by(|a, b| place(a) == place(b)) {
            let gpus = members.iter().map(|&rank| self.gpu(rank, has_peer_memory));
            let nics =
                members.iter().filter(|_| !domains.is_whole()).flat_map(|&rank| self.nics_of(rank));
            let nics = nics.unique_by(|(name, _)| name.clone()).map(|(_, card)| card);
            let host = Host { cards: gpus.chain(nics).collect(), notes: Vec::new() };
            hosts[place(&members[0]).0 as usize].push(host);
        }
        ranks.iter().zip(0..).for_each(|(rank, gpu)| gpus[rank.index()] = Rank(gpu));
        let site = Site::detected(&hosts, gpus.into());
        let site = site.inspect_err(|why| tracing::info!("the links are not known: {why}")).ok()?;
        (site.topology().domains().subset(site.gpus()) == *domains).then_some(site)
    }

    fn gpu(&self, rank: Rank, has_peer_memory: bool) -> Card {
        let mut card = self.gpus[rank.index()].clone();
        if let (Role::Gpu(gpu), false) = (&mut card.role, has_peer_memory) {
            gpu.peers.clear();
        }
        card
    }

    fn nics_of(&self, rank: Rank) -> Vec<(String, Card)> {
        let beside_gpu = || {
            let role = Role::Nic(UNKNOWN_NIC.parse().ok());
            vec![(rank.to_string(), Card { role, ..self.gpus[rank.index()].clone() })]
        };
        self.nics
            .get(rank.index())
            .filter(|own| !own.is_empty())
            .cloned()
            .unwrap_or_else(beside_gpu)
    }
}
