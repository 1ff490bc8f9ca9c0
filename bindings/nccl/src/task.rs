//! The work that the exported functions request of a communicator, after their arguments have been
//! checked.

use std::sync::Arc;

use hocket_engine::{Call, DataType, Kind, Operator, Rank, Tuning, UniqueId, View};
use hocket_runtime::Factor;
use hocket_runtime::interop::{Caller, Streams};

use crate::bytes::Bytes;
use crate::comm::{Comm, Running};
use crate::failure::Outcome;
use crate::memory::Memory;
use crate::windows::WindowId;

pub enum Task {
    /// A task that runs on the host, and may wait for peers.
    SetUp(SetUp),
    /// A task that is queued on the given `cudaStream_t`.
    Queue(usize, Queued),
}

pub enum SetUp {
    Join { ids: Vec<UniqueId>, rank: Rank, ranks: u32 },
    Split { child: Option<(u32, Arc<Comm>)>, key: i64 },
    Shrink { child: Arc<Comm>, without: Vec<Rank> },
    Register { window: WindowId, bytes: Bytes, is_symmetric: bool },
    Finalize,
    Suspend,
    Resume,
    Destroy,
    Abort,
}

pub enum Queued {
    Collective(Collective),
    Send(Bytes, DataType, Rank),
    Receive(Bytes, DataType, Rank),
    /// Sends a signal to a rank. If there is a put, the put goes first. It consists of the source,
    /// the destination window, and the offset in that window.
    Signal(Option<(Bytes, WindowId, u64)>, Rank),
    /// Waits for this number of signals from a rank.
    Wait(u32, Rank),
}

pub struct Collective {
    pub kind: Kind,
    /// The input and the output, if the rank uses them.
    pub buffers: [Option<Bytes>; 2],
    pub data_type: DataType,
    pub operator: Operator,
    pub factor: Option<Factor>,
    pub root: Rank,
    pub tuning: Tuning,
    /// Whether the call may use symmetric windows. If this is false, the buffers may be at
    /// different offsets in a window on different ranks, or in a window on only some ranks.
    pub uses_windows: bool,
    pub algorithm: Option<String>,
    /// Whether it is an error if `algorithm` cannot run the call.
    pub is_forced: bool,
    pub tag: String,
    /// The `cudaEvent_t` that the call's config gives as `launchCompletionEvent`.
    pub launched: Option<usize>,
}

impl Collective {
    /// The bytes of the call's `count` elements.
    pub fn part_bytes(&self, ranks: u32) -> u64 {
        let collective = hocket_plan::Collective::standard(self.kind, ranks, self.root);
        let parts = [collective.input_parts(), collective.output_parts()];
        let part = |side: usize| Some(self.buffers[side]?.len / u64::from(parts[side]));
        part(0).or(part(1)).unwrap_or(0)
    }

    /// The tag in the call's config, or zero.
    pub fn user_tag(&self) -> u64 {
        self.tag.parse().unwrap_or(0)
    }

    /// The views of the collective's input and output.
    pub fn operands<'m>(&self, memory: &'m Memory) -> [Option<View<'m>>; 2] {
        match self.uses_windows {
            true => memory.operands(self.buffers, self.data_type),
            false => self.buffers.map(|bytes| Some(memory.plain(bytes?, self.data_type))),
        }
    }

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

    pub fn call(&self) -> Call<'_> {
        let call = Call::new(self.kind).operator(self.operator).root(self.root);
        let call = self.factor.map_or(call, |factor| call.premultiplied_by(factor));
        let call = match self.algorithm.as_deref() {
            Some(name) if self.is_forced => call.by(name),
            Some(name) => call.preferably_by(name),
            None => call,
        };
        call.tuning(self.tuning).tag(&self.tag)
    }
}

impl SetUp {
    /// The new communicator that this task creates, if the task is a split or a shrink.
    pub fn child(&self) -> Option<&Arc<Comm>> {
        match self {
            Self::Split { child: Some((_, child)), .. } | Self::Shrink { child, .. } => Some(child),
            _ => None,
        }
    }
}
