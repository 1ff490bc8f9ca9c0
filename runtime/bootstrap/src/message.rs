//! The messages that ranks exchange, and the ids that appear in them.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use hocket_plan::Rank;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::host::digest;

/// A rank's number in the group that it first belonged to, like its rank in `MPI_COMM_WORLD`.
/// Splitting and shrinking do not change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WorldRank(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GroupId(pub u128);

impl GroupId {
    /// Derives a new id from this one. Every rank gets the same result without communicating.
    pub fn derive(self, how: &str) -> Self {
        Self(u128::from_le_bytes(digest(&[&self.0.to_le_bytes(), how.as_bytes()])))
    }

    /// The id of an attempt to shrink this group, given the `count` of earlier attempts.
    pub fn shrink_attempt(self, count: u64) -> Self {
        self.derive(&format!("shrink {count}"))
    }
}

/// Selects the queue in which a payload waits for its receiver. The first three kinds hold a number
/// that the group's user chose.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Topic {
    Message(u64),
    Stream(u64),
    Descriptor(u64),
    Allgather,
    Inquiry,
    /// The reply to the receiver's request with this number.
    Reply(u64),
}

/// What a rank can receive on a topic.
pub enum Payload {
    Bytes(Arc<[u8]>),
    Socket(OwnedFd),
}

impl Payload {
    pub fn bytes(self) -> Result<Arc<[u8]>> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Socket(_) => Err(Error::System("a peer sent a socket for a message".into())),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Message {
    pub group: GroupId,
    pub body: Body,
}

#[derive(Serialize, Deserialize)]
pub enum Body {
    Data(Topic, Arc<[u8]>),
    /// Asks the receiver to report when it leaves the group, and to report each departure of
    /// another rank that it learns of.
    Watch,
    /// The sender has left the group. If the group had failed, this holds the reason.
    Left(Option<String>),
    /// These ranks have left the group.
    Departed(Vec<Rank>),
    /// Asks whether the receiver has begun allgather number `round`, and tells it that this
    /// allgather has reached its timeout. With round 0, it is only a ping.
    Ask {
        request: u64,
        round: u64,
    },
    /// A notice for the whole group. The receiver acknowledges it with the number `ack`, and
    /// forwards it to each of its tree neighbours except `via`.
    Notice {
        ack: u64,
        via: Rank,
        notice: Notice,
    },
    Ack(u64),
    /// The group that the sender expects an attempt to shrink to produce.
    Propose(Proposal),
    /// The receiver's proposal differs from the sender's. The text describes both.
    Mismatch(String),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    Failure(String),
    TimeoutPause,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Proposal {
    pub group: GroupId,
    /// Says, for an error message, which rank proposes to leave out which ranks.
    pub description: String,
}
