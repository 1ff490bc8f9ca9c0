//! Frees a communicator's memory for a while. The addresses stay reserved, so graphs stay valid.

use std::ops::Range;

use hocket_plan::abi::Descriptor;

use super::shared::Resources;
use crate::device::Memory;
use crate::error::{Result, usage};
use crate::gin::Gin;
use crate::team::agree;

/// How much of its device's memory a communicator holds, apart from the program's own buffers.
#[derive(Clone, Copy, Debug)]
pub struct MemoryUse {
    /// The bytes that a suspension frees.
    pub suspendable: u64,
    /// The bytes that a suspension keeps.
    pub persistent: u64,
    /// Whether the communicator is suspended now.
    pub is_suspended: bool,
}

/// Memory that a suspension frees.
struct Suspendable<'a> {
    memory: &'a Memory,
    /// The offsets whose contents matter between calls. They hold counters, and messages that have
    /// been sent but not yet received.
    live: Vec<Range<u64>>,
}

/// Whether a communicator is suspended, and what its memory held.
#[derive(Default)]
pub struct Suspension {
    /// While the communicator is suspended, the live bytes with their addresses.
    saved: Option<Vec<(u64, Vec<u8>)>>,
}

impl Suspension {
    #[inline]
    pub fn check_resumed(&self) -> Result<()> {
        match self.saved {
            Some(_) => usage("the communicator is suspended"),
            None => Ok(()),
        }
    }

    /// `table_bytes` is the size of the schedules' tables, which a suspension keeps.
    pub fn memory_use(&self, resources: &Resources, table_bytes: u64) -> MemoryUse {
        MemoryUse {
            suspendable: suspendable(resources).iter().map(|it| it.memory.bytes).sum(),
            persistent: table_bytes + resources.channels().states.bytes,
            is_suspended: self.saved.is_some(),
        }
    }

    /// Saves the live bytes and frees the memory. No rank may have a call running.
    pub fn suspend(&mut self, resources: &Resources) -> Result<()> {
        let (group, all) = (resources.group(), suspendable(resources));
        let save = |memory: &Memory, part: &Range<u64>| {
            let (address, mut bytes) = (memory.address + part.start, vec![0; part.clone().count()]);
            // SAFETY: the part is in the memory, and no rank has a call running.
            unsafe { resources.device().read(address, &mut bytes) }.map(|()| (address, bytes))
        };
        let parts = all.iter().flat_map(|it| it.live.iter().map(|part| save(it.memory, part)));
        let saved: Result<Vec<_>> = parts.collect();
        agree(group, "save its counters", saved.as_ref().map(drop).map_err(Clone::clone))?;

        self.saved = Some(saved?);
        // A rank's memory is free only once its peers have unmapped it too.
        agree(group, "free its memory", release(resources)).map(drop)
    }

    /// Allocates the memory again, and restores the live bytes. After an error, the communicator is
    /// still suspended on every rank.
    pub fn resume(&mut self, resources: &Resources) -> Result<()> {
        let Some(saved) = &self.saved else {
            return usage("the communicator is not suspended");
        };
        restore(resources, saved).inspect_err(|_| _ = release(resources))?;
        self.saved = None;
        Ok(())
    }
}

/// The network, if its memory is on the device and nothing arrives there once a call has ended.
fn suspendable_network(resources: &Resources) -> Option<&Gin> {
    resources.gin().filter(|gin| gin.is_direct() && !gin.needs_receiver())
}

fn suspendable(resources: &Resources) -> Vec<Suspendable<'_>> {
    let (channels, counters) = (resources.channels(), 0..resources.layout().halves());
    let [local, remote] = channels.layouts.map(|layout| u64::from(layout.outgoing));
    let mut all = Vec::new();
    if !resources.is_staged_through_host() {
        let messages = 0..local.min(channels.window.bytes);
        all.push(Suspendable { memory: resources.workspace(), live: vec![counters.clone()] });
        all.push(Suspendable { memory: &channels.window, live: vec![messages] });
    }
    if let Some(gin) = suspendable_network(resources) {
        let messages = channels.in_network..channels.in_network + remote;
        all.push(Suspendable { memory: gin.memory(), live: vec![counters, messages] });
    }
    all
}

/// Frees as much of the suspendable memory as it can, and returns the first error.
fn release(resources: &Resources) -> Result<()> {
    suspendable_network(resources).inspect(|gin| gin.deregister(Descriptor::WORKSPACE));
    // SAFETY: no rank makes a call until it has resumed.
    let release = |it: &Suspendable| unsafe { resources.device().release(it.memory) };
    suspendable(resources).iter().map(release).fold(Ok(()), Result::and)
}

fn restore(resources: &Resources, saved: &[(u64, Vec<u8>)]) -> Result<()> {
    let (team, device) = (resources.team(), resources.device());
    suspendable(resources).iter().try_for_each(|it| device.restore(team, it.memory))?;
    if let Some(gin) = suspendable_network(resources) {
        gin.register(team.group(), device, Descriptor::WORKSPACE, gin.memory(), None)?;
    }
    // SAFETY: the bytes go back where they came from, before any rank makes a call.
    let write = |(address, bytes): &(u64, Vec<u8>)| unsafe { device.write(*address, bytes) };
    agree(team.group(), "resume", saved.iter().try_for_each(write)).map(drop)
}
