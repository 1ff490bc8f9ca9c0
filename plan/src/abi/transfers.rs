//! The arguments and the state of the kernel that runs sends and receives.
//!
//! A *job* is one lane of one [channel](super::ChannelLayout), with all the messages that the lane
//! carries in one launch. The jobs are divided among the blocks, and each block takes a step of
//! whichever of its jobs can make progress. No job therefore waits for another, however few blocks
//! there are.

use bytemuck::{Pod, Zeroable};

use super::{ChannelLayout, Format, MoveShape, Work};

/// What a rank does with a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::FromRepr)]
#[strum(serialize_all = "lowercase")]
#[repr(u32)]
pub enum Way {
    /// The rank sends the message.
    Send = 1,
    /// The rank receives the message.
    Receive,
    /// The rank copies the message, because it is both the sender and the receiver.
    Copy,
    /// The rank waits for a one-sided signal. No message has this way, but a failure may.
    #[strum(to_string = "signal wait")]
    Signal,
}

/// One send or one receive, as the kernel reads it.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Message {
    /// The address of the message's buffer. For a copy, this is the source.
    pub address: u64,
    /// The length of the message, which may be zero.
    pub bytes: u64,
    /// The length of each lane's share. A lane whose share would start past the end skips the
    /// message.
    pub share_bytes: u64,
    /// For a copy, the address of the destination. Otherwise the first lane's lease, encoded as in
    /// a [`super::grant`], or zero for no lease. The other lanes' leases follow that one in the
    /// pool.
    pub detail: u64,
    /// The number of jobs of this message's channel and of all channels before it in the list.
    pub jobs: u32,
    /// A hash of everything that the two ends must agree on.
    pub fingerprint: u32,
    /// The rank at the other end.
    pub peer: u32,
    /// The message's [`Way`], its flags and the peer's local rank. The constants of [`Message`]
    /// give the positions.
    pub tag: u32,
}

impl Message {
    /// The mask of the [`Way`] in the tag.
    pub const WAY: u32 = 7;
    /// The number of those bits.
    pub const WAY_BITS: u64 = Self::WAY.count_ones() as u64;
    /// Set in the tag if the message crosses the network.
    pub const IS_REMOTE: u32 = 1 << 3;
    /// Set in the tag if the message travels as packets, in one lane.
    pub const HAS_PACKETS: u32 = 1 << 4;
    /// Set in the tag of a send if the NIC reads the caller's buffer, so that nothing is staged.
    pub const IS_DIRECT: u32 = 1 << 5;
    /// The position, in the tag, of the peer's number among the peers of its [`Channels`].
    pub const LOCAL_RANK_SHIFT: u32 = 8;
}

/// A rank's memory for the channels of one [`ChannelLayout`].
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Channels {
    /// The address at which the memory starts.
    pub address: u64,
    /// Within a domain, the distance to the next rank's copy of the memory. On a network, the
    /// offset of the memory in its registered region.
    pub reach: u64,
    /// This rank's position among the peers.
    pub local_rank: u64,
    /// The layout of the memory.
    pub layout: ChannelLayout,
}

/// The state that one end of a lane keeps from launch to launch. The host never changes it, so a
/// CUDA graph can be replayed.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct LaneState {
    /// The number of steps that have been taken.
    pub steps: u64,
    /// The number of messages that have been finished.
    pub messages: u64,
    /// The number of steps that carried packets. The packets' flags are derived from it.
    pub packets: u64,
    /// Pads the size to a power of two.
    pub unused: u64,
}

impl LaneState {
    /// The number of steps of packets after which the sender *refreshes* both slots, by writing
    /// them in full. No flag can then get old enough to be mistaken for a new one.
    pub const REFRESH_PERIOD: u64 = 1 << 16;
    /// The step at which the slots are first refreshed. It is early so that every long run tests
    /// that code.
    pub const FIRST_REFRESH: u64 = 64;
}

/// The progress of one job in the current launch.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct JobState {
    /// The number of the channel's messages that the job has finished or skipped.
    pub messages: u32,
    /// Whether the job has sent the grant for its current message.
    pub has_granted: u32,
    /// The bytes that the job has moved of its share of the current message.
    pub moved: u64,
}

/// The argument of the kernel that runs sends and receives.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct TransferLaunch {
    /// The fields that this kernel shares with collectives, such as the number of blocks, the rings
    /// to the proxy and the status. `slice_bytes` limits the length of a step.
    pub work: Work,
    /// The channels in the rank's domain, and those on the network.
    pub channels: [Channels; 2],
    /// The address of an array with a [`LaneState`] for each peer, [`Way`] and lane.
    pub lanes: u64,
    /// The address of an array with a [`JobState`] for each job.
    pub jobs: u64,
    /// The address of the messages after the [`INLINE`](Self::INLINE) ones.
    pub overflow: u64,
    /// The number of messages.
    pub count: u32,
    /// The number of jobs. A launch with no jobs only stores its messages at `overflow`, where the
    /// next launch finds them.
    pub job_count: u32,
    /// The first messages. The messages of one channel are consecutive and in order.
    pub messages: [Message; TransferLaunch::INLINE],
}

impl TransferLaunch {
    /// The most messages that fit in the argument. An argument of more than about 4 KiB would slow
    /// down every launch.
    pub const INLINE: usize = 64;

    /// Returns the shapes of the moves that a step can make: a copy of bare data, a copy into
    /// packets and a copy out of packets.
    pub fn shapes() -> [MoveShape; 3] {
        [(Format::Bare, false), (Format::Packets, false), (Format::Packets, true)]
            .map(|(format, is_source_flagged)| MoveShape::copy(format, is_source_flagged))
    }
}
