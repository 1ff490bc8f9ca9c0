//! One communicator's part of a group.

use std::sync::Arc;

use hocket_engine::{DataType, Operation};
use hocket_runtime::interop::{Embedded, OnMiss, OneSidedOperation, PreparedGroup, Streams};
use smallvec::{SmallVec, smallvec};

use crate::abi::STREAM_OF_THREAD;
use crate::comm::{Comm, Running};
use crate::failure::Outcome;
use crate::memory::Memory;
use crate::queued::Queued;
use crate::task::{SetUp, Task};

/// A thread that makes more launches than this may have to wait for room in the GPU's queue.
const QUEUE_LENGTH: usize = 256;

/// The tasks that one group has for one communicator. They go through three steps:
/// [`Self::set_up`], [`Self::prepare`] and [`Self::launch`].
pub struct Batch {
    pub comm: Arc<Comm>,
    pub tasks: SmallVec<[Task; 1]>,
    prepared: Option<PreparedGroup>,
}

impl Batch {
    pub fn new(comm: Arc<Comm>, first: Task) -> Self {
        Self { comm, tasks: smallvec![first], prepared: None }
    }

    pub fn set_ups(&self) -> impl Iterator<Item = &SetUp> {
        self.tasks.iter().filter_map(|task| match task {
            Task::SetUp(set_up) => Some(set_up),
            Task::Queue(..) => None,
        })
    }

    fn with_streams(&self) -> impl Iterator<Item = (usize, &Queued)> + Clone {
        self.tasks.iter().filter_map(|task| match task {
            Task::Queue(stream, queued) => Some((*stream, queued)),
            Task::SetUp(_) => None,
        })
    }

    pub fn queued(&self) -> impl Iterator<Item = &Queued> + Clone {
        self.with_streams().map(|it| it.1)
    }

    fn streams(&self) -> SmallVec<[usize; 4]> {
        let mut streams = SmallVec::new();
        for task in &self.tasks {
            match task {
                Task::Queue(stream, _) if !streams.contains(stream) => streams.push(*stream),
                _ => {}
            }
        }
        streams
    }

    fn operations<'a>(&'a self, memory: &'a Memory) -> impl Iterator<Item = Operation<'a>> + Clone {
        self.queued().filter_map(|queued| match *queued {
            Queued::Collective(ref own) => {
                let [input, output] = own.operands(memory);
                Some(Operation::Collective(own.call(), input, output))
            }
            Queued::Send(bytes, _, to) => {
                Some(Operation::Send(memory.plain(bytes, DataType::U8), to))
            }
            Queued::Receive(bytes, _, from) => {
                Some(Operation::Receive(memory.plain(bytes, DataType::U8), from))
            }
            Queued::Signal(..) | Queued::Wait(..) => None,
        })
    }

    fn one_sided<'m>(&self, memory: &'m Memory) -> Outcome<SmallVec<[OneSidedOperation<'m>; 4]>> {
        let mut operations = SmallVec::new();
        for queued in self.queued() {
            match *queued {
                Queued::Signal(put, signal) => {
                    let ends = put.map(|(from, window, offset)| memory.ends(from, window, offset));
                    operations.push(OneSidedOperation::Signal(ends.transpose()?, signal));
                }
                Queued::Wait(count, signal) => {
                    operations.push(OneSidedOperation::Wait(count, signal))
                }
                Queued::Collective(_) | Queued::Send(..) | Queued::Receive(..) => {}
            }
        }
        Ok(operations)
    }

    pub fn has_set_ups(&self) -> bool {
        self.set_ups().next().is_some()
    }

    /// Whether the batch uses the default stream of the thread that made it, so that no other
    /// thread can launch it.
    pub fn is_tied_to_thread(&self) -> bool {
        self.streams().contains(&STREAM_OF_THREAD)
    }

    /// Whether [`Self::launch`] may wait for peers.
    pub fn launch_may_wait(&self) -> bool {
        self.queued().next().is_some()
            && (self.comm.settings.config.gpu.is_none() || self.tasks.len() > QUEUE_LENGTH)
    }

    /// Runs the tasks that make or end communicators and windows. These wait for peers.
    pub fn set_up(&mut self) -> Outcome {
        self.comm.noting_failure(|| self.set_ups().try_for_each(|it| it.run(&self.comm)))
    }

    /// Checks the calls and finds their plans, unless that has been done. Returns whether the batch
    /// is now prepared, which it always is if `on_miss` allows compiling. This waits for no peer.
    pub fn prepare(&mut self, on_miss: OnMiss) -> Outcome<bool> {
        if self.prepared.is_some() || self.queued().next().is_none() {
            return Ok(true);
        }
        let comm = &self.comm;
        comm.check_not_revoked()?;
        self.prepared = comm.noting_failure(|| {
            comm.with(|Running { communicator, memory, .. }| {
                let tuning = comm.settings.blocks.transfer_tuning(communicator.hardware());
                Ok(communicator.prepare_group(tuning, self.operations(memory), on_miss)?)
            })
        })?;
        Ok(self.prepared.is_some())
    }

    /// Queues the calls that have been prepared.
    pub fn launch(&mut self) -> Outcome {
        let Some(mut group) = self.prepared.take() else { return Ok(()) };
        let launched = self.queued().find_map(|queued| match queued {
            Queued::Collective(own) => own.launched,
            _ => None,
        });
        let (handles, orders_graphs) = (&self.streams(), self.comm.settings.orders_graphs);
        let streams = Streams { handles, launched, orders_graphs };
        self.comm.noting_failure(|| {
            self.comm.with(|Running { communicator, memory, profile, .. }| {
                let one_sided = self.one_sided(memory)?;
                // SAFETY: this communicator prepared the group. NCCL's interface requires the
                // program to guarantee the other conditions.
                let start = |communicator: &mut Embedded, group| unsafe {
                    Ok(communicator.start_group_on(streams, group, &one_sided)?)
                };
                let Some(profile) = profile else { return start(communicator, group) };
                // SAFETY: as above.
                let is_captured = unsafe { communicator.is_capturing(streams) }?;
                let planned = communicator.planned(&mut group, !is_captured);
                let context = (communicator.ranks(), is_captured);
                profile.report(self.with_streams(), planned, context, || start(communicator, group))
            })
        })
    }
}
