//! The little that a schedule needs to know about the hardware.

use serde::{Deserialize, Serialize};

use crate::Rank;

/// The most ranks in a collective.
pub const MAX_RANKS: u32 = 4096;

/// The most lanes of one rank, which is also the most thread blocks in one launch.
pub const MAX_LANES: u32 = 256;

/// The pairs of ranks that can reach each other's memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Links {
    /// Every pair.
    All,
    /// Only these, each usable in both directions.
    Only(Vec<(Rank, Rank)>),
}

/// The ranks that a program is compiled for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    node_of_rank: Vec<u32>,
}

impl Machine {
    /// `ranks` fully connected ranks, filling `nodes` nodes in order and as evenly as they can.
    pub fn new(ranks: u32, nodes: u32) -> Result<Self, String> {
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(format!("a collective has 1 to {MAX_RANKS} ranks, not {ranks}"));
        }
        if !(1..=ranks).contains(&nodes) {
            return Err(format!("{ranks} ranks make 1 to {ranks} nodes, not {nodes}"));
        }
        let node_of_rank = (0..ranks).map(|rank| rank * nodes / ranks).collect();
        Ok(Self { node_of_rank })
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.node_of_rank.len() as u32
    }

    /// The number of the node that holds `rank`.
    pub fn node_of(&self, rank: Rank) -> u32 {
        self.node_of_rank[rank.index()]
    }
}
