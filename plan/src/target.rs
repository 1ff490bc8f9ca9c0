//! The target of a compilation. One program gives a different schedule for each target.

use std::sync::Arc;

use itertools::Itertools;

use crate::{Direction, MAX_LANES, NicReach, Partition, Protocol, Rank, Registered, Wiring};

/// For so few ranks, looking for a symmetry takes longer than compiling every rank.
const MOST_RANKS_WITHOUT_SYMMETRY: u32 = 16;

/// The ranks, buffers and protocol for which an algorithm is compiled.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Target {
    /// The number of ranks.
    pub ranks: u32,
    /// The sets of ranks that a program sees as `nodes`.
    pub nodes: Partition,
    /// The sets of ranks that can address each other's memory. A network joins the sets.
    pub domains: Partition,
    /// The links between ranks, or `None` if every rank can send to every other equally well.
    pub wiring: Option<Arc<Wiring>>,
    /// The memory that the network between domains can access.
    pub nic_reach: NicReach,
    /// The root, for a collective that has one.
    pub root: Rank,
    /// The buffers that peers can address.
    pub registered: Registered,
    /// Whether any rank may call the schedule in place.
    pub in_place: bool,
    /// How a rank learns that data from its own domain has arrived.
    pub protocol: Protocol,
    /// The direction of bulk transfers that have no hint. With `None`, each transfer takes the
    /// direction that moves fewer bytes.
    pub direction: Option<Direction>,
    /// The most lanes that a rank may have. If a program uses more, the compiler merges lanes.
    pub lanes: u32,
    /// Whether the program's phases get lanes of their own, so that they work on different tiles at
    /// the same time. That makes long calls faster and short calls slower.
    pub is_pipelined: bool,
    /// Whether only representative ranks are compiled if the program treats ranks alike. By default
    /// that is so for more than 16 ranks.
    pub uses_symmetry: bool,
}

impl Target {
    /// Creates a target with one node, unregistered buffers and the bulk protocol, whose schedules
    /// may be called in place.
    pub fn new(ranks: u32) -> Self {
        Self {
            ranks,
            nodes: Partition::default(),
            domains: Partition::default(),
            wiring: None,
            nic_reach: NicReach::Scratch,
            root: Rank(0),
            registered: Registered::NEITHER,
            in_place: true,
            protocol: Protocol::Bulk,
            direction: None,
            lanes: MAX_LANES,
            is_pipelined: false,
            uses_symmetry: ranks > MOST_RANKS_WITHOUT_SYMMETRY,
        }
    }

    /// Fails if the number of ranks is out of range, or if the fields disagree about that number.
    pub fn check(&self) -> Result<(), String> {
        let ranks = self.ranks;
        self.nodes.check(ranks).and(self.domains.check(ranks))?;
        match self.wiring.as_ref().map(|wiring| wiring.ranks()).filter(|&wired| wired != ranks) {
            Some(wired) => Err(format!("there are {ranks} ranks, but the topology has {wired}")),
            None => Ok(()),
        }
    }

    /// Splits `group` by node. Returns, for each node, the positions in `group` of that node's
    /// ranks.
    pub fn nodes_of(&self, group: &[Rank]) -> Vec<Vec<usize>> {
        let members = (0..group.len()).into_group_map_by(|&at| self.nodes.set_of(group[at]));
        members.into_values().sorted().collect()
    }

    /// For each rank of `group`, the positions in `group` of the ranks that it can send to.
    pub fn neighbours(&self, group: &[Rank]) -> Vec<Vec<usize>> {
        let wiring = self.wiring.as_deref();
        let links = |from, to| from != to && wiring.is_none_or(|it| it.links(from, to));
        group.iter().map(|&from| group.iter().positions(|&to| links(from, to)).collect()).collect()
    }

    /// Returns the wiring if some rank cannot send directly to another, and otherwise `None`.
    pub fn gaps(&self) -> Option<&Wiring> {
        self.wiring.as_deref().filter(|wiring| !wiring.is_complete())
    }

    /// Divides the ranks evenly among `count` nodes, with a network between the nodes.
    pub fn on_nodes(self, count: u32) -> Result<Self, String> {
        let nodes = Partition::even(self.ranks, count)?;
        Ok(Self { domains: nodes.clone(), nodes, ..self })
    }
}
