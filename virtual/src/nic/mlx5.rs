//! The queues of a virtual mlx5 NIC, to which kernels post by themselves.
//!
//! The NIC reads an entry only after a doorbell, and is ordered only after what that doorbell has
//! released. A missing fence is therefore a data race. An entry fails if it is malformed, if the
//! record does not cover it, or if its completion would overwrite one that has not been taken.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;

use hocket_plan::abi::NicQueue;
use hocket_virtual_protocol::{GpuId, Handle, Post, ProcessId, Transfer};

use crate::hardware::Fault;
use crate::model::{
    AddressSpace, Event, Level, Message, Operation, Origin, Place, TimelineId, View,
};
use crate::ptx::Scope;
use crate::world::World;

/// Why an entry has failed, with the codes of `mlx5dv.h`.
#[derive(Clone, Copy, Debug)]
pub enum Syndrome {
    Malformed = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    RemoteAccess = 0x13,
    NoAnswer = 0x15,
}

/// The memory of a queue, which has as many slots for completions as for entries.
struct QueueMemory {
    entries: Place,
    completions: Place,
    posted_record: Place,
    completed_record: Place,
    doorbell: Place,
}

impl QueueMemory {
    /// Returns `None` unless the memory is mapped for the GPU.
    fn find(space: &AddressSpace, layout: &NicQueue) -> Option<Self> {
        let place = |address, bytes| space.locate_for_copy(address, bytes).ok();
        let bytes = layout.entry_slots * NicQueue::SLOT_BYTES;
        Some(Self {
            entries: place(layout.entries, bytes)?,
            completions: place(layout.completions, bytes)?,
            posted_record: place(layout.posted_record, 8)?,
            completed_record: place(layout.completed_record, 8)?,
            doorbell: place(layout.doorbell, 8)?,
        })
    }
}

/// An entry that has been read, and has no completion yet.
struct Open {
    is_read: bool,
    outcome: Option<Result<Rc<View>, Syndrome>>,
}

pub struct SendQueue {
    pub endpoint: Handle,
    peer: Handle,
    layout: NicQueue,
    space: Rc<RefCell<AddressSpace>>,
    first: u64,
    timeline: TimelineId,
    /// What the doorbells have released.
    view: View,
    /// The value of [`World::registered_writes`] when the doorbell was last read.
    seen_writes: u64,
    /// The numbers of entries that doorbells have announced, and that have completions.
    announced: u64,
    completed: u64,
    open: VecDeque<Open>,
    has_failed: bool,
}

/// The NIC's accesses to a queue in one turn.
struct Turn<'a> {
    world: &'a mut World,
    operation: Rc<Operation>,
}

impl Turn<'_> {
    /// Reads a word that the GPU may be writing. `view` gains what that write has released.
    fn poll(&mut self, place: &Place, view: &mut View) -> u64 {
        let event = Event::of_operation(&self.operation, self.world.tick(), false);
        let mut word = [0; 8];
        self.world.read_as(Event { scope: Some(Scope::System), ..event }, view, place, &mut word);
        u64::from_be_bytes(word)
    }
}

impl SendQueue {
    pub fn new(
        world: &mut World,
        [endpoint, peer]: [Handle; 2],
        (layout, first): (NicQueue, u64),
        space: Rc<RefCell<AddressSpace>>,
    ) -> Self {
        Self {
            endpoint,
            peer,
            layout,
            space,
            first,
            timeline: world.new_timeline(),
            view: View::default(),
            seen_writes: 0,
            announced: first,
            completed: first,
            open: VecDeque::new(),
            has_failed: false,
        }
    }

    fn fetched(&self) -> u64 {
        self.completed + self.open.len() as u64
    }

    pub fn is_busy(&self, world: &World) -> bool {
        self.completed < self.announced || self.seen_writes != world.registered_writes
    }

    /// Notes how the entry with this number has ended.
    pub fn finish(&mut self, number: u64, outcome: Result<Rc<View>, Syndrome>) {
        self.open[(number - self.completed) as usize].outcome = Some(outcome);
    }

    /// Writes the completions that are due, and returns the next transfer if one may start. Its
    /// ticket is the entry's number.
    pub fn advance(
        &mut self,
        world: &mut World,
        owner: Option<(ProcessId, GpuId)>,
    ) -> Option<(Post, View)> {
        let has_news = std::mem::replace(&mut self.seen_writes, world.registered_writes)
            != world.registered_writes;
        let (owner, memory) = (owner?, QueueMemory::find(&self.space.borrow(), &self.layout)?);
        let operation = world.new_operation(self.timeline, owner, Origin::Nic);
        let mut turn = Turn { world, operation };
        let entries = (self.announced - self.first) as u32;
        if has_news && !turn.world.hardware.loses_doorbells(entries) {
            self.read_doorbell(&mut turn, &memory);
        }
        let post = (self.fetched() < self.announced).then(|| self.fetch(&mut turn, &memory));
        self.view = Rc::unwrap_or_clone(turn.world.end_of(&turn.operation, self.view.clone()));
        while let Some(outcome) = self.open.front_mut().and_then(|open| open.outcome.take()) {
            self.open.pop_front();
            turn.operation = turn.world.new_operation(self.timeline, owner, Origin::Nic);
            self.complete(&mut turn, &memory, outcome);
        }
        post.flatten().map(|post| (post, self.view.clone()))
    }

    fn read_doorbell(&mut self, turn: &mut Turn, memory: &QueueMemory) {
        let word = turn.poll(&memory.doorbell, &mut self.view);
        self.view.promote(Level::Ordered);
        let new = u64::from((word >> 40).wrapping_sub(self.announced) as u16);
        if word != 0 && new > 0 {
            let recorded = turn.poll(&memory.posted_record, &mut View::default());
            let is_recorded = new <= u64::from(recorded.wrapping_sub(self.announced) as u16);
            self.announced += new;
            self.has_failed |= word & !(0xffff << 40) != self.layout.number << 8
                || !is_recorded
                || self.announced - self.completed > self.layout.entry_slots;
        }
    }

    fn fetch(&mut self, turn: &mut Turn, memory: &QueueMemory) -> Option<Post> {
        let (number, mut entry) = (self.fetched(), [0; 48]);
        let slot = memory.entries.plus(number % self.layout.entry_slots * NicQueue::SLOT_BYTES);
        let event = Event::of_operation(&turn.operation, turn.world.tick(), false);
        turn.world.read_as(event, &mut self.view.clone(), &slot, &mut entry);
        let decoded = self.decode(&entry, number).filter(|_| !self.has_failed);
        let has_reads = self.open.iter().any(|open| open.is_read);
        if decoded.as_ref().is_some_and(|&(_, follows_reads)| follows_reads && has_reads) {
            return None;
        }
        turn.world.note_progress();
        decoded.iter().for_each(|decoded| trace(&entry, self.layout.number, decoded));
        let post = decoded.map(|(post, _)| post);
        let is_read = matches!(post, Some(Post { transfer: Transfer::Get { .. }, .. }));
        let failure = if self.has_failed { Syndrome::Flushed } else { Syndrome::Malformed };
        self.open.push_back(Open { is_read, outcome: post.is_none().then_some(Err(failure)) });
        post
    }

    /// Returns an entry's transfer and whether it has a fence, unless the entry is malformed.
    fn decode(&self, entry: &[u8; 48], number: u64) -> Option<(Post, bool)> {
        let field = |at: usize, bytes: usize| {
            entry[at..at + bytes].iter().fold(0, |value, &byte| value << 8 | u64::from(byte))
        };
        let (index, opcode, queue, segments) = (field(0, 3), entry[3], field(4, 3), entry[7]);
        let is_sound = (index, queue, segments) == (number & 0xffff, self.layout.number, 3)
            && matches!(field(8, 8), 0x08_0000_0000 | 0x88_0000_0000)
            && field(28, 4) == 0;
        let (bytes, key, address) = (field(32, 4) as u32, field(36, 4), field(40, 8));
        let transfer = match (opcode, bytes) {
            (0x08, 0x8000_0008) => Transfer::Store(field(36, 8).swap_bytes()),
            (0x08, 1..0x8000_0000) => Transfer::Put { key, address, bytes },
            (0x10, 1..0x8000_0000) => Transfer::Get { key, address, bytes },
            _ => return None,
        };
        let (peer, key, offset) = (self.peer, field(24, 4), field(16, 8));
        is_sound
            .then_some((Post { ticket: number, peer, key, offset, transfer }, entry[11] == 0x88))
    }

    fn complete(
        &mut self,
        turn: &mut Turn,
        memory: &QueueMemory,
        outcome: Result<Rc<View>, Syndrome>,
    ) {
        let (number, slots) = (self.completed, self.layout.completion_slots);
        let taken = turn.poll(&memory.completed_record, &mut View::default()) >> 32;
        let has_room = number.wrapping_sub(taken) & 0xff_ffff < slots;
        let is_lost = turn.world.hardware.has(Fault::FailedEntry((number - self.first) as u32));
        let outcome = if is_lost { Err(Syndrome::NoAnswer) } else { outcome };
        let outcome = outcome.and_then(|view| has_room.then_some(view).ok_or(Syndrome::Malformed));
        outcome.iter().for_each(|view| self.view.join(view, Level::Aliased));
        self.has_failed |= outcome.is_err();
        self.completed += 1;

        let mut tail = [0; 16];
        tail[7] = outcome.as_ref().err().map_or(0, |&syndrome| syndrome as u8);
        tail[12..14].copy_from_slice(&(number as u16).to_be_bytes());
        tail[15] = if outcome.is_ok() { 0 } else { 13 << 4 } | (number / slots % 2) as u8;
        let released = Rc::new(self.view.clone());
        for (word, offset) in tail.chunks(8).zip([48, 56]) {
            let released = std::array::from_fn(|_| Some(released.clone()));
            let event = Event {
                scope: Some(Scope::System),
                message: Some(Message { released, at_barrier: None }.into()),
                ..Event::of_operation(&turn.operation, turn.world.tick(), true)
            };
            let place = memory.completions.plus(number % slots * NicQueue::SLOT_BYTES + offset);
            turn.world.write_as(event, &self.view, &place, word);
        }
    }
}

/// Logs an entry's bytes beside their meaning.
fn trace(entry: &[u8], queue: u64, (post, has_fence): &(Post, bool)) {
    let Post { ticket, key, offset, transfer, .. } = post;
    let (kind, local, local_key, bytes) = match *transfer {
        Transfer::Put { key, address, bytes } => ("put", address, key, bytes),
        Transfer::Get { key, address, bytes } => ("get", address, key, bytes),
        Transfer::Store(word) => ("store", word, 0, 8),
    };
    let kind = if *has_fence { "fenced" } else { kind };
    tracing::trace!(
        "entry {ticket} of queue {queue}: {kind} of {bytes} bytes, local {local:#x} key \
         {local_key:#x}, remote {offset:#x} key {key:#x}, as {entry:02x?}"
    );
}
