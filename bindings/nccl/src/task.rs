//! The work that the exported functions request of a communicator, after their arguments have been
//! checked.

use std::sync::Arc;

use hocket_engine::{Rank, UniqueId};
use hocket_runtime::interop::{Caller, Streams};

use crate::bytes::Bytes;
use crate::comm::{Comm, Running};
use crate::device::Needs;
use crate::failure::Outcome;
use crate::queued::{Collective, Queued};
use crate::windows::WindowId;

pub enum Task {
    /// A task that runs on the host, and may wait for peers.
    SetUp(SetUp),
    /// A task that is queued on the given `cudaStream_t`.
    Queue(usize, Queued),
}

pub enum SetUp {
    Join {
        ids: Vec<UniqueId>,
        rank: Rank,
        ranks: u32,
    },
    Split {
        child: Option<(u32, Arc<Comm>)>,
        key: i64,
    },
    Shrink {
        child: Arc<Comm>,
        without: Vec<Rank>,
    },
    /// One of the old ranks has the id by which the new ranks join.
    Grow {
        child: Arc<Comm>,
        id: Option<UniqueId>,
        ranks: u32,
    },
    Register {
        window: WindowId,
        bytes: Bytes,
        is_symmetric: bool,
    },
    /// `address` is that of the program's `ncclDevComm`.
    DeviceComm {
        needs: Box<Needs>,
        address: usize,
    },
    Finalize,
    Revoke,
    Suspend,
    Resume,
    Destroy,
    Abort,
}

impl Collective {
    /// Queues the collective on a `cudaStream_t`, outside any group.
    pub fn run(&self, comm: &Comm, stream: usize) -> Outcome {
        let _context = Caller::note();
        let orders_graphs = comm.settings.orders_graphs;
        let streams = Streams { handles: &[stream], launched: self.launched, orders_graphs };
        comm.noting_failure(|| {
            comm.with(|Running { communicator, memory, .. }| {
                // SAFETY: NCCL requires the program to pass a live stream and event of this GPU.
                Ok(unsafe {
                    communicator.run_on(
                        streams,
                        &self.call(),
                        self.operands(memory),
                        &Default::default(),
                    )
                }?)
            })
        })
    }
}

impl SetUp {
    /// The new communicator that this task creates, if it makes one from another.
    pub fn child(&self) -> Option<&Arc<Comm>> {
        match self {
            Self::Split { child: Some((_, child)), .. }
            | Self::Shrink { child, .. }
            | Self::Grow { child, .. } => Some(child),
            _ => None,
        }
    }
}
