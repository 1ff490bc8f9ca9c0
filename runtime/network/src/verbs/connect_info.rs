//! What the two ends of a verbs connection exchange in order to connect, and the path settings that
//! they derive from it.

use std::fmt;
use std::net::Ipv6Addr;

use serde::{Deserialize, Serialize};
use sideway::ibverbs::address::GidType;
use sideway::ibverbs::device_context::Mtu;

/// The prefix of encoded connection info. Change the digit whenever the layout changes.
const FORMAT: &[u8] = b"verbs2";
/// Queue pair numbers and packet sequence numbers have 24 bits.
pub const NUMBER_LIMIT: u32 = 1 << 24;

/// What a peer needs to know about a port.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PortInfo {
    pub kind: GidType,
    pub gid: Ipv6Addr,
    pub lid: u16,
    pub needs_global_header: bool,
    pub mtu: Mtu,
    /// The size of the longest message that the port can carry.
    pub message_bytes: u32,
    /// How many RDMA reads from its peer a connection can serve at once.
    pub reads_served: u8,
}

/// What a peer needs to know about one end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConnectInfo {
    pub port_info: PortInfo,
    pub queue_pair: u32,
    pub first_packet: u32,
    /// The same two numbers for the queue pair that the GPU drives, if there is one.
    pub for_gpu: Option<(u32, u32)>,
}

/// The settings of a connection, chosen so that both ends support them.
#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub mtu: Mtu,
    pub message_bytes: u32,
    /// Whether packets carry a global routing header.
    pub is_global: bool,
}

impl ConnectInfo {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, FORMAT.to_vec()).expect("connection info is plain numbers")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (connect_info, rest) =
            postcard::take_from_bytes::<Self>(bytes.strip_prefix(FORMAT)?).ok()?;
        let is_sound = rest.is_empty()
            && connect_info.queue_pair.max(connect_info.first_packet) < NUMBER_LIMIT
            && connect_info.port_info.message_bytes >= 8;
        is_sound.then_some(connect_info)
    }
}

impl PortInfo {
    /// Works out the path to the port `other`, or explains why these two ports cannot connect.
    pub fn path_to(&self, other: &Self) -> Result<Path, String> {
        let is_ipv4 = |port_info: &Self| port_info.gid.to_canonical().is_ipv4();
        if self.kind != other.kind
            || (self.kind == GidType::RoceV2 && is_ipv4(self) != is_ipv4(other))
        {
            return Err(format!(
                "{self} cannot reach {other}; choose NICs and GID indices of one kind on all ranks"
            ));
        }
        let subnet = |port_info: &Self| port_info.gid.to_bits() >> 64;
        Ok(Path {
            mtu: self.mtu.min(other.mtu),
            message_bytes: self.message_bytes.min(other.message_bytes),
            is_global: self.kind != GidType::InfiniBand
                || subnet(self) != subnet(other)
                || self.needs_global_header
                || other.needs_global_header,
        })
    }
}

impl fmt::Display for PortInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kind {
            GidType::InfiniBand => write!(f, "InfiniBand at LID {}", self.lid),
            GidType::RoceV1 => write!(f, "RoCE v1 at {}", self.gid.to_canonical()),
            GidType::RoceV2 => write!(f, "RoCE v2 at {}", self.gid.to_canonical()),
        }
    }
}
