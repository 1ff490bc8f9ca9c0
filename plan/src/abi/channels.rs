//! The layout of the memory through which point-to-point messages travel.
//!
//! Each ordered pair of ranks has a *channel*, which is divided into *lanes*. A message is cut into
//! one share for each lane that it uses, and a lane carries its share in *steps*. Step `s` passes
//! through slot `s % 2` of the lane, in the receiver's memory. A *header* word says that a slot is
//! full, and a *credit* word says that it is empty again:
//!
//! ```text
//! sender:    wait for the slot's credit,   fill the slot,   write the slot's header
//! receiver:  wait for the slot's header,   empty the slot,  write the slot's credit
//! ```
//!
//! Every lane always has two small *resident* slots, so it can always make progress. Each rank also
//! has a *pool* of memory, which a launch divides among the long messages that it receives. A
//! lane's share of the pool is its *lease*, and serves as two longer slots. The receiver announces
//! a lease to the sender in a *grant* word. The sender uses the lease once it has seen the grant,
//! and never waits for a grant.
//!
//! ```text
//! | mailboxes | slots for packets | resident slots | a network sender's slots | pool |
//! ```

use bytemuck::{Pod, Zeroable};

use crate::Partition;

/// Leases start and end at multiples of this.
pub const LEASE_UNIT: u64 = 4 << 10;
const SHORTEST_SLOT: u64 = 1 << 10;
/// A message uses one more lane for each time that it has this many bytes.
const BYTES_FOR_EACH_LANE: u64 = 16 << 10;

/// The bytes that the slots for packets from all peers should take together.
const PACKET_BYTES: u64 = 1 << 20;
/// The channels on the network get fewer lanes if their resident slots would take more than this.
const MOST_NETWORK_BYTES: u64 = 256 << 20;

/// The lanes and the memory that a rank may spend on its channels to all peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelBudget {
    /// The number of lanes in each channel.
    pub lanes: u32,
    /// The bytes of all resident slots together. This is exceeded if a slot would be shorter than 1
    /// KiB.
    pub resident_bytes: u64,
    /// The bytes of the pool, from which long messages get longer slots.
    pub pool_bytes: u64,
}

impl ChannelBudget {
    /// Returns the default budget, which together with the collectives' scratch keeps a rank within
    /// 64 MiB. A rank on the CPU gets one lane, because more lanes would not give it more threads.
    pub fn usual(has_gpus: bool) -> Self {
        let lanes = if has_gpus { ChannelLayout::MAX_LANES } else { 1 };
        Self { lanes, resident_bytes: 4 << 20, pool_bytes: 8 << 20 }
    }
}

/// The control words of one end of a lane. The other end writes them.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Mailbox {
    /// One word for each slot. At the receiver, the word is the slot's [`header`]. At the sender,
    /// it is the slot's credit, which is the number of times that the slot has been emptied.
    pub slots: [u64; 2],
    /// At a sender, the latest [`grant`].
    pub grant: u64,
    /// Pads the size to a power of two.
    pub unused: u64,
}

/// The fields of a header, which is the word that tells a receiver that a slot is full.
pub mod header {
    /// The mask of the low bits of the number of times that the slot has been filled.
    pub const LAP: u64 = 0xff;
    /// Set if the step's data is in the lease, and not in the resident slot.
    pub const IS_LEASED: u64 = 1 << 8;
    /// The position of the step's length.
    pub const LENGTH_SHIFT: u64 = 9;
    /// The position of the fingerprint of the step's message.
    pub const FINGERPRINT_SHIFT: u64 = 32;
}

/// The fields of a grant, which is the word that offers a sender a lease for one message.
pub mod grant {
    /// The width of the lowest field, which is the length of a slot in [`super::LEASE_UNIT`]s.
    pub const LENGTH_BITS: u64 = 7;
    /// The width of the next field, which is the start of the lease in the pool.
    pub const START_BITS: u64 = 13;
    /// The position of the last field, which is the message's number in its lane, counted from 1.
    pub const MESSAGE_SHIFT: u64 = LENGTH_BITS + START_BITS;
}

/// The layout of a rank's channels, either to all peers in its domain or to all peers outside it.
/// Positions are byte offsets from the start of the channels' memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct ChannelLayout {
    /// The number of lanes in each channel.
    pub lanes: u32,
    /// The most bytes of data in a slot for packets. Only a channel's first lane has such slots.
    pub packet_bytes: u32,
    /// The length of a resident slot.
    pub slot_bytes: u32,
    /// Where the slots for packets start.
    pub packets: u32,
    /// Where the resident slots start.
    pub resident: u32,
    /// Where a sender's own slots start. On a network, the sender fills these and the NIC reads
    /// them.
    pub outgoing: u32,
    /// Where the pool starts.
    pub pool: u32,
    /// The length of the pool.
    pub pool_bytes: u32,
}

impl ChannelLayout {
    /// The most lanes that a channel can have. This many blocks are enough to saturate NVLink.
    pub const MAX_LANES: u32 = 16;
    /// The most bytes in a step. At this length, the step's fence is already a small share of its
    /// time.
    pub const LONGEST_STEP: u64 = 256 << 10;

    /// Returns the layout of the channels within a domain, and then that of the channels between
    /// domains.
    pub fn for_ranks(ranks: u32, domains: &Partition, budget: ChannelBudget) -> [Self; 2] {
        let peers = domains.largest(ranks);
        let slot = (PACKET_BYTES / 2 / u64::from(peers)).clamp(4 * SHORTEST_SLOT, 32 << 10);
        let packet_bytes = slot / 2 / SHORTEST_SLOT * SHORTEST_SLOT;
        // A network needs slots at both ends, and a few lanes are enough to saturate it.
        let affordable = MOST_NETWORK_BYTES / (u64::from(ranks) * 4 * SHORTEST_SLOT);
        let lanes = budget.lanes.min(affordable.clamp(1, 4) as u32);
        let far = ChannelBudget { lanes, ..budget };
        [Self::new(peers, budget, packet_bytes, 1), Self::new(ranks, far, 0, 2)]
    }

    fn new(peers: u32, budget: ChannelBudget, packet_bytes: u64, stagings: u64) -> Self {
        let ChannelBudget { lanes, resident_bytes, pool_bytes } = budget;
        let (peers, slots) = (u64::from(peers), 2 * u64::from(peers * lanes));
        let slot_bytes = (resident_bytes / slots).clamp(SHORTEST_SLOT, Self::LONGEST_STEP);
        let slot_bytes = slot_bytes / SHORTEST_SLOT * SHORTEST_SLOT;
        let packets = (slots * size_of::<Mailbox>() as u64).next_multiple_of(LEASE_UNIT);
        let resident = packets + 2 * peers * 2 * packet_bytes;
        let pool = (resident + stagings * slots * slot_bytes).next_multiple_of(LEASE_UNIT);
        let pool_bytes = if slot_bytes < Self::LONGEST_STEP { stagings * pool_bytes } else { 0 };
        Self {
            lanes,
            packet_bytes: packet_bytes as u32,
            slot_bytes: slot_bytes as u32,
            packets: packets as u32,
            resident: resident as u32,
            outgoing: (resident + slots * slot_bytes) as u32,
            pool: pool as u32,
            pool_bytes: pool_bytes as u32,
        }
    }

    /// Returns the total bytes of the channels' memory.
    pub fn bytes(&self) -> u64 {
        u64::from(self.pool) + u64::from(self.pool_bytes)
    }

    /// Returns the number of lanes that a message of this length uses. The sender and the receiver
    /// both call this, and so agree without communicating.
    pub fn lanes_for(&self, bytes: u64) -> u32 {
        bytes.div_ceil(BYTES_FOR_EACH_LANE).clamp(1, self.lanes.into()) as u32
    }

    /// Whether a lane that carries `share_bytes` of a message would be faster with a lease.
    pub fn wants_lease(&self, share_bytes: u64) -> bool {
        share_bytes > 2 * u64::from(self.slot_bytes)
    }

    /// Returns the length of each leased slot when `lanes` lanes share the pool. Returns zero if
    /// such a slot would be no longer than a resident slot.
    pub fn lease_bytes(&self, lanes: u32) -> u64 {
        let share = u64::from(self.pool_bytes) / (2 * u64::from(lanes.max(1)));
        let bytes = share.min(Self::LONGEST_STEP) / LEASE_UNIT * LEASE_UNIT;
        if bytes > self.slot_bytes.into() { bytes } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::MAX_RANKS;

    #[test]
    fn the_channels_of_the_most_ranks_have_offsets_that_fit() {
        let nodes = Partition::by((0..MAX_RANKS).map(|rank| rank / 8));
        let [_, far] = ChannelLayout::for_ranks(MAX_RANKS, &nodes, ChannelBudget::usual(true));
        let slots = 2 * u64::from(MAX_RANKS * far.lanes) * u64::from(far.slot_bytes);
        assert_eq!(u64::from(far.pool), u64::from(far.resident) + 2 * slots);
    }
}
