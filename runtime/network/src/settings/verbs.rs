//! The settings that describe a site's InfiniBand or RoCE network.

use ipnet::IpNet;

/// The settings that only InfiniBand and RoCE have.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct VerbsConfig {
    /// Further restricts the NICs that may be used, in the syntax of `NCCL_IB_HCA`. This also
    /// applies to libfabric's verbs provider, but not to EFA.
    pub nics: String,
    /// Whether libfabric may use its verbs provider. By default it may.
    pub through_libfabric: bool,
    /// The partition to use. By default it is the first in the port's table.
    pub pkey: Pkey,
    /// The timeout after which a packet is retransmitted, as an exponent: it is 4.096 µs times two
    /// to this power. The values 0 and 32 or more mean no timeout. The default of 20 gives about 4
    /// s, which large fabrics need.
    pub ack_timeout: u8,
    /// How many times a packet is retransmitted. The default is 7, which is also the protocol's
    /// maximum.
    pub retries: u8,
    /// A RoCE GID in this range of addresses is preferred. If there is none, a GID with the range's
    /// IP version is preferred.
    pub addresses: Option<IpNet>,
    /// Whether a RoCE v1 GID is preferred. By default, RoCE v2 is preferred.
    pub prefers_roce_v1: bool,
    /// Whether the NIC may reorder its accesses to data on PCIe, which is faster on many hosts. By
    /// default it may. A signal never overtakes its data.
    pub relaxed_ordering: bool,
    /// Whether the network is known to deliver a connection's writes in order, which it may not
    /// with adaptive routing. A signal then follows its data at once, instead of waiting for the
    /// data to be acknowledged. The default is false.
    pub keeps_order: bool,
    /// The number of queue pairs to each peer on each NIC, which spread the traffic over more
    /// routes. The default is 1.
    pub queue_pairs: u8,
}

/// Selects an entry of a port's table of partition keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pkey {
    /// The entry at this index.
    Index(u16),
    /// The entry with this key. The bit that marks full membership is ignored.
    Value(u16),
}

impl Default for VerbsConfig {
    fn default() -> Self {
        Self {
            nics: String::new(),
            through_libfabric: true,
            pkey: Pkey::Index(0),
            ack_timeout: 20,
            retries: 7,
            addresses: None,
            prefers_roce_v1: false,
            relaxed_ordering: true,
            keeps_order: false,
            queue_pairs: 1,
        }
    }
}

impl Pkey {
    /// Finds this entry's index in a port's table, or says why it is not there.
    pub(crate) fn index_in(self, mut table: impl Iterator<Item = u16>) -> Result<u16, String> {
        let partition = |key: u16| key & 0x7fff;
        match self {
            Self::Index(index) => match table.nth(index.into()).map(partition) {
                None | Some(0) => Err(format!("no partition key at index {index}")),
                Some(_) => Ok(index),
            },
            Self::Value(wanted) => table
                .position(|key| partition(key) != 0 && partition(key) == partition(wanted))
                .map(|index| index as u16)
                .ok_or_else(|| format!("no partition key {wanted:#06x}")),
        }
    }
}
