//! Sends and receives. One launch runs all those of a group, and none of them waits for another.

use std::ops::Range;
use std::time::Duration;

use bytemuck::Zeroable;
use hocket_plan::abi::{
    ChannelLayout, MAX_THREADS, Message, TransferLaunch, VECTOR_BYTES, Way, Work,
};
use hocket_plan::{Direction, Engine, Protocol, Rank};

use super::list::{List, Rules};
use crate::calls::View;
use crate::device::{LaunchAttributes, Memory};
use crate::error::{Result, usage};
use crate::launcher::launch_kernel;
use crate::resources::Resources;
use crate::tuning::Tuning;

/// The shortest send for which a NIC reads the caller's buffer. A shorter one is quickly copied,
/// and is not worth registering a buffer for.
const LEAST_DIRECT_BYTES: u64 = 16 << 10;

/// The sends and receives of one group.
#[derive(Default)]
pub struct Transfers {
    list: List,
    tuning: Tuning,
    /// The most blocks that the launch may use.
    budget: u32,
    peers: Vec<Rank>,
}

impl Transfers {
    pub fn clear(&mut self) {
        self.list.clear();
    }

    pub fn add(&mut self, resources: &Resources, way: Way, view: View, peer: Rank) -> Result<()> {
        view.check_device(resources.device())?;
        resources.team().check_rank(peer)?;
        self.list.add(way, view, peer, resources.team());
        Ok(())
    }

    /// Checks all that has been added, and gets it ready to launch. This waits for no peer.
    pub fn finish(&mut self, resources: &Resources, tuning: Tuning) -> Result<()> {
        let (layouts, has_gpus) = (resources.channels().layouts, resources.hardware().gpus > 0);
        self.tuning = tuning;
        self.list.finish(&Rules { team: resources.team(), layouts, has_gpus, tuning: &tuning })?;
        if self.is_empty() {
            return Ok(());
        }
        if tuning.protocol == Some(Protocol::Lines)
            || tuning.direction == Some(Direction::Pull)
            || tuning.engine.is_some_and(|engine| engine != Engine::Threads)
        {
            return usage("sends and receives push bulk data or packets, by a kernel's threads");
        }
        self.budget = match (tuning.budget(resources.hardware())?, self.cluster()) {
            (budget, 1) => budget,
            (budget, cluster) => resources.fit_clusters(cluster, self.least_blocks(), budget)??,
        };
        resources.transfer_kernel()?;
        self.peers.clear();
        self.peers.extend(self.list.peers());
        resources.connect(self.peers.iter().copied());
        if let Some(gin) = resources.gin() {
            gin.deregister_dropped(resources.device());
            for message in &mut self.list.messages {
                let Message { address, bytes, tag, .. } = *message;
                if tag & (Message::WAY | Message::IS_REMOTE)
                    == Way::Send as u32 | Message::IS_REMOTE
                    && bytes >= LEAST_DIRECT_BYTES
                    && gin.can_send_from(resources.device(), address..address + bytes)
                {
                    message.tag |= Message::IS_DIRECT;
                }
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.list.messages.is_empty()
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.tuning.timeout
    }

    fn cluster(&self) -> u32 {
        self.tuning.cluster.unwrap_or(1)
    }

    /// The fewest blocks that the launch can have.
    pub fn least_blocks(&self) -> u32 {
        self.tuning.least_blocks().max(1).next_multiple_of(self.cluster())
    }

    /// Whether a transfer and a collective with this input and output use the same memory, and at
    /// least one of the two writes it.
    pub fn conflict_with(&self, [input, output]: &[Option<Range<u64>>; 2]) -> bool {
        let touches = |way, addresses: &Option<Range<u64>>| {
            addresses.as_ref().is_some_and(|it| self.list.touches(way, it))
        };
        touches(Way::Send, output) || touches(Way::Receive, output) || touches(Way::Receive, input)
    }
}

/// Launches a communicator's [`Transfers`].
#[derive(Default)]
pub struct TransferLauncher {
    attributes: LaunchAttributes,
    /// The parameters take several kilobytes, so they are reused.
    parameters: Option<Box<TransferLaunch>>,
    /// Device memory for the messages that do not fit in a launch's parameters. Launches use the
    /// last of these buffers. The smaller ones before it are kept because a graph may use them.
    overflows: Vec<Memory>,
}

impl TransferLauncher {
    /// Works out the launch of `transfers`. If collectives with up to `busy_blocks` blocks run at
    /// the same time, the launch leaves them their multiprocessors and their rings.
    pub fn configure(
        &mut self,
        resources: &Resources,
        transfers: &Transfers,
        busy_blocks: Option<u32>,
    ) -> Result<()> {
        let (Transfers { list, tuning, budget, .. }, device) = (transfers, resources.device());
        let rest = size_of_val(list.messages.get(TransferLaunch::INLINE..).unwrap_or_default());
        if rest as u64 > self.overflows.last().map_or(0, |memory| memory.bytes) {
            self.overflows.push(device.upload(&vec![0; rest.next_power_of_two()])?);
        }

        let (cluster, first_ring) = (transfers.cluster(), busy_blocks.unwrap_or(0));
        let room = (device.most_blocks() - first_ring).min(*budget) / cluster * cluster;
        let is_remote = |message: &Message| message.tag & Message::IS_REMOTE != 0;
        let gin = resources.gin().filter(|_| list.messages.iter().any(is_remote));
        let step_bytes =
            tuning.slice_bytes.unwrap_or(u64::MAX).clamp(1, ChannelLayout::LONGEST_STEP);
        let work = Work {
            slice_bytes: step_bytes.next_multiple_of(VECTOR_BYTES) as u32,
            blocks: list.jobs().next_multiple_of(cluster).min(room).max(transfers.least_blocks()),
            timeout_ns: resources.timeout_ns(tuning.timeout),
            ..resources.common_work()
        };

        let bits = list.messages.iter().fold(0, |bits, message| {
            let is_copy = message.tag & Message::WAY == Way::Copy as u32;
            bits | message.address | message.bytes | if is_copy { message.detail } else { 0 }
        });
        self.attributes = LaunchAttributes {
            threads: tuning.threads.unwrap_or(MAX_THREADS),
            cluster,
            is_aligned: bits.is_multiple_of(VECTOR_BYTES),
            is_on_side: busy_blocks.is_some(),
        };
        let parameters = self.parameters.get_or_insert_with(|| Box::new(Zeroable::zeroed()));
        resources.channels().add_to(parameters, resources.team(), gin);
        parameters.work = gin.map_or(work, |gin| gin.add_to(work, first_ring));
        parameters.overflow = self.overflows.last().map_or(0, |memory| memory.address);
        Ok(())
    }

    /// # Safety
    /// The launcher has just been configured for these transfers, and their buffers are alive.
    pub unsafe fn launch(&mut self, resources: &Resources, transfers: &Transfers) -> Result<()> {
        let (kernel, attributes) = (resources.transfer_kernel()?, self.attributes);
        let parameters = &mut **self.parameters.as_mut().expect("it has been configured");
        let (all, blocks, overflow) =
            (&transfers.list.messages, parameters.work.blocks, parameters.overflow);
        for way in all.iter().filter_map(|message| Way::from_repr(message.tag & Message::WAY)) {
            resources.log().add_transfer(way);
        }
        // Each launch but the last only copies its messages into the overflow buffer. The last
        // launch gets the first messages, and runs them all.
        for (index, messages) in all.chunks(TransferLaunch::INLINE).enumerate().rev() {
            parameters.messages[..messages.len()].copy_from_slice(messages);
            let earlier = index.saturating_sub(1) * size_of_val(&parameters.messages);
            parameters.overflow = overflow + earlier as u64;
            (parameters.count, parameters.job_count, parameters.work.blocks) = match index {
                0 => (all.len() as u32, transfers.list.jobs(), blocks),
                _ => (messages.len() as u32, 0, attributes.cluster),
            };
            // SAFETY: each message comes from a view, and the leases do not overlap.
            unsafe { launch_kernel(resources, kernel, parameters, attributes, &transfers.peers) }?;
        }
        Ok(())
    }
}
