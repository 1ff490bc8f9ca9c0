//! Makes a device communicator.
//!
//! Its *resource window* holds the buffers and barriers that the program has asked for, followed by
//! the words that NCCL's code for the proxy keeps on the device.

use hocket_engine::{DataType, Error};
use hocket_runtime::interop::{Allocation, Embedded, UserProxy, agree};
use itertools::Itertools;

use super::abi::{self, CommonFields, DevComm, Divisor, OldDevComm, ProxyContext};
use super::queues::ProxyQueues;
use super::requirements::{Layout, Needs};
use crate::abi::MAGIC;
use crate::bytes::Bytes;
use crate::failure::{Outcome, misuse};
use crate::memory::Memory;
use crate::windows::WindowId;

pub struct DeviceComm {
    /// The resource window, whose handle also identifies the device communicator.
    pub window: WindowId,
    pub proxy: Option<UserProxy>,
    _memory: Allocation,
}

/// The offsets of the proxy's parts in the resource window.
struct Offsets {
    shadows: u64,
    /// Each context's fields that are on the device.
    arrays: Vec<ProxyContext>,
    contexts: u64,
    end: u64,
}

impl Offsets {
    fn new(needs: &Needs, ranks: u32) -> Self {
        let (mut totals, ranks) = (needs.totals, u64::from(ranks));
        let (contexts, signal_bytes) = (u64::from(needs.contexts), 8 * totals.signals);
        let mut place = |bytes| totals.buffer(bytes, 0);
        let arrays = (0..contexts).map(|_| ProxyContext {
            posted: place(8 * ranks),
            signal_offsets: place(signal_bytes),
            last_get: place(4 * ranks),
            last_visible_get: place(4 * ranks),
            ..ProxyContext::default()
        });
        Self {
            arrays: arrays.collect(),
            shadows: place(contexts * signal_bytes),
            contexts: place(contexts * size_of::<ProxyContext>() as u64),
            end: place(0).max(abi::RESOURCE_UNIT),
        }
    }

    /// The first contents of a resource window at `start`.
    fn image(&self, start: u64, queues: Option<&ProxyQueues>) -> Vec<u8> {
        let whole = |(host, own): (&ProxyContext, &ProxyContext)| ProxyContext {
            posted: start + own.posted,
            signal_offsets: start + own.signal_offsets,
            last_get: start + own.last_get,
            last_visible_get: start + own.last_visible_get,
            ..*host
        };
        let on_host = queues.iter().flat_map(|queues| &queues.contexts);
        let contexts: Vec<_> = on_host.zip(&self.arrays).map(whole).collect();
        let (mut image, contexts) = (vec![0; self.end as usize], bytemuck::cast_slice(&contexts));
        image[self.contexts as usize..][..contexts.len()].copy_from_slice(contexts);
        image
    }
}

impl DeviceComm {
    /// All ranks call this together. Returns the device communicator, and the bytes of the
    /// program's `ncclDevComm`.
    pub fn new(
        (communicator, memory): (&mut Embedded, &mut Memory),
        gpu: Option<u32>,
        needs: &Needs,
    ) -> Outcome<(Self, Vec<u8>)> {
        let (group, offsets) =
            (communicator.host_group().clone(), Offsets::new(needs, communicator.ranks()));
        let sizes = (offsets.end, needs.totals.signals, needs.contexts, needs.needs_multicast);
        if !agree(&group, "make a device communicator", Ok(sizes))?.iter().all_equal() {
            return misuse("the ranks' requirements for a device communicator differ");
        }
        let mut allocate = || {
            let own = Allocation::new(gpu, offsets.end)?;
            let queues = (needs.contexts > 0).then(|| ProxyQueues::new(communicator, needs));
            let bytes = Bytes { start: own.address(), len: offsets.end };
            let queues = queues.transpose()?;
            let image = offsets.image(bytes.start, queues.as_ref());
            communicator.write_now(memory.plain(bytes, DataType::U8), &image)?;
            Ok((own, queues, bytes, memory.add_window(communicator, bytes)?))
        };
        let made: Result<_, Error> = allocate();
        let outcome =
            agree(&group, "allocate resources", made.as_ref().map(drop).map_err(Clone::clone));
        let (own, queues, bytes, id) = made?;
        let finish = || {
            outcome?;
            // SAFETY: the allocation outlives the window.
            let window = unsafe { memory.register(communicator, id, bytes, false) }?;
            if window.first == 0 || needs.needs_multicast && window.multicast_offset == 0 {
                let lacks = if window.first == 0 { "be shared" } else { "get a multicast address" };
                return misuse(format!("the device communicator's memory cannot {lacks}"));
            }
            let start = |queues| communicator.start_proxy(Box::new(queues), needs.contexts);
            Ok((window, queues.map(start).transpose()?))
        };
        let (window, proxy) = finish().inspect_err(|_| memory.remove_window(id))?;
        let fields = fields(needs, memory, (id, &window), bytes.start, &offsets);
        Ok((Self { window: id, proxy, _memory: own }, encode(&fields, &window, needs.layout)))
    }
}

/// `start` is the address of this rank's copy of the resource window.
fn fields(
    needs: &Needs,
    memory: &Memory,
    (id, window): (WindowId, &abi::Window),
    start: u64,
    offsets: &Offsets,
) -> DevComm {
    let (teams, has_proxy) = (memory.teams(), needs.contexts > 0);
    DevComm {
        magic: MAGIC,
        version: needs.version,
        common: CommonFields {
            rank: teams.world.rank,
            ranks: Divisor::new(teams.world.ranks),
            lsa_rank: teams.lsa.rank,
            lsa_ranks: Divisor::new(teams.lsa.ranks),
            window_table: memory.window_table(),
            resource_window: id.0 as u64,
        },
        first: window.first,
        stride: window.stride,
        multicast_offset: window.multicast_offset,
        multicast_base: teams.multicast_base().filter(|_| needs.needs_multicast).unwrap_or(0),
        lsa_barriers: needs.lsa_barriers,
        hybrid_lsa_barriers: needs.hybrid_lsa_barriers,
        rail_barriers: needs.rail_barriers,
        hybrid_rail_barriers: needs.hybrid_rail_barriers,
        dense_barriers: needs.dense_barriers,
        world_barriers: needs.world_barriers,
        connections: has_proxy.into(),
        connection_types: [if has_proxy { abi::PROXY } else { 0 }; 6],
        contexts: [start + offsets.contexts; 4],
        signals: needs.totals.signals as u32,
        counters: needs.totals.counters as u32,
        shadows: start + offsets.shadows,
        context_count: needs.contexts,
        connection_stride: 1,
        context_stride: needs.context_stride,
        has_strong_signals: [1, 0, 0, 0],
        abort_flag: teams.reach.abort_word,
        fabric_ranks: 1,
        fabric_multicast_ranks: Divisor::new(1),
        fabric_endpoints: [u32::MAX; 2],
        ..DevComm::default()
    }
}

fn encode(fields: &DevComm, window: &abi::Window, layout: Layout) -> Vec<u8> {
    let Layout::Old { bytes, is_versioned } = layout else {
        return bytemuck::bytes_of(fields).to_vec();
    };
    let old = OldDevComm {
        common: fields.common,
        window: bytemuck::pod_read_unaligned(&bytemuck::bytes_of(window)[..size_of::<[u64; 9]>()]),
        multicast_base: fields.multicast_base,
        lsa_barriers: fields.lsa_barriers,
    };
    let header = if is_versioned { &[fields.magic, fields.version][..] } else { &[] };
    let mut all = [bytemuck::cast_slice(header), bytemuck::bytes_of(&old)].concat();
    all.resize(bytes, 0);
    all
}
