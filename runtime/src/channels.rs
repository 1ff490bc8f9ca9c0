//! The memory for sends and receives.
//!
//! Each ordered pair of ranks has a channel: a two-rank workspace with its own clock, in which the
//! sender is rank 0. A rank has both kinds of end for every distance, and only receivers stage
//! data.

use hocket_plan::Rank;
use hocket_plan::abi::Workspace;

use crate::Hardware;
use crate::device::{Device, Memory};
use crate::error::Result;

/// What a rank's receiving ends share. With the collectives' scratch, it keeps a rank within 64
/// MiB.
const STAGING_BYTES: u64 = 13 << 20;
const SMALLEST_HALF: u64 = 8 << 10;

#[derive(Clone)]
pub struct Channels {
    /// Rank 0's copy.
    window: Memory,
    rank: Rank,
    ranks: u32,
    pub layout: Workspace,
}

impl Channels {
    pub fn allocate(device: &dyn Device, hardware: &Hardware) -> Result<Self> {
        let ranks = hardware.ranks;
        let half = (STAGING_BYTES / 2 / u64::from(ranks)).max(SMALLEST_HALF) / 1024 * 1024;
        // A send and a receive have to fit in a launch together.
        let blocks = if hardware.gpus == 0 { 1 } else { (hardware.blocks / 2).max(1) };
        let layout = Workspace { ranks: 2, blocks, staging: [half / 8 * 7, half / 8, 0] };
        let window =
            device.allocate_window(u64::from(ranks) * (layout.halves() + layout.bytes()))?;
        Ok(Self { window, rank: Rank(0), ranks, layout })
    }

    pub fn for_rank(&self, rank: Rank) -> Self {
        Self { rank, ..self.clone() }
    }

    /// How many ranks on from `from` the rank `to` is.
    pub fn distance(&self, from: Rank, to: Rank) -> u32 {
        (to.0 + self.ranks - from.0) % self.ranks
    }

    /// The addresses of the sender's and of the receiver's end.
    pub fn ends(&self, from: Rank, to: Rank) -> [u64; 2] {
        let pair =
            u64::from(self.distance(from, to)) * (self.layout.halves() + self.layout.bytes());
        let on = |rank: Rank| self.window.address + u64::from(rank.0) * self.window.stride + pair;
        [on(from), on(to) + self.layout.halves()]
    }

    /// This rank's end as a workspace, whose stride leads from the sender to the receiver.
    pub fn workspace(&self, from: Rank, to: Rank) -> Memory {
        let [sender, receiver] = self.ends(from, to);
        let address = if to == self.rank { receiver } else { sender };
        Memory { address, stride: receiver.wrapping_sub(sender), ..self.window.clone() }
    }

    /// The ends that `peer` has of its two channels with this rank.
    pub fn ends_on(&self, peer: Rank) -> [u64; 2] {
        [self.ends(peer, self.rank)[0], self.ends(self.rank, peer)[1]]
    }

    /// The peer of the end at `address`, and what this rank does there.
    pub fn owner_of(&self, address: u64) -> Option<(Rank, &'static str)> {
        (0..self.ranks).map(Rank).find_map(|peer| {
            let sends = (self.ends(self.rank, peer)[0] == address).then_some((peer, "send"));
            sends.or((self.ends(peer, self.rank)[1] == address).then_some((peer, "receive")))
        })
    }
}
