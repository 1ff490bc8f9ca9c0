//! The queues in which NCCL's device code leaves requests for a proxy, and the signals and counters
//! that it polls. All of these are in host memory.
//!
//! A request is eight words, each of which has its lowest bit set once it has been written.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use hocket_engine::Error;
use hocket_runtime::interop::{
    Addition, Allocation, Embedded, QueueId, Queues, SignalWord, Transfer, UserRequest, WindowByte,
};

use super::abi::ProxyContext;
use super::requirements::{Needs, Totals};

const SLOT_BYTES: u64 = 128;
/// The slots of all queues together, unless that would make a queue very short or very long.
const USUAL_SLOTS: u32 = 1 << 16;

/// The bits of a request's operation.
const HAS_VALUE: u64 = 1 << 1;
const HAS_COUNTER: u64 = 1 << 2;
const INCREMENTS: u64 = 1 << 3;
const ADDS: u64 = 1 << 4;
const SIGNALS_IN_WINDOW: u64 = 1 << 5;
const GETS: u64 = 1 << 6;
const FLUSHES: u64 = 1 << 7;

pub struct ProxyQueues {
    _memory: Allocation,
    /// Each context's addresses in the host's memory.
    pub contexts: Vec<ProxyContext>,
    /// For each context and each peer, the number of requests that have been taken.
    taken: Vec<Vec<u32>>,
    totals: Totals,
}

impl ProxyQueues {
    pub fn new(communicator: &Embedded, needs: &Needs) -> Result<Self, Error> {
        let (ranks, totals) = (communicator.ranks(), needs.totals);
        let depth = 1 << (USUAL_SLOTS / ranks / needs.contexts).clamp(16, 256).ilog2();
        let mut own = Totals::default();
        let [queues, retired, counters, signals] = [
            u64::from(ranks * depth) * SLOT_BYTES,
            4 * u64::from(ranks),
            8 * totals.counters,
            8 * totals.signals,
        ]
        .map(|bytes| own.buffer(bytes, 0));
        let context_bytes = own.buffer(0, 0);
        let memory = communicator.allocate_in_host(u64::from(needs.contexts) * context_bytes)?;
        let context = |start| ProxyContext {
            ranks,
            depth,
            queues: start + queues,
            retired: start + retired,
            counters: start + counters,
            signals: start + signals,
            ..ProxyContext::default()
        };
        let starts = (memory.address()..).step_by(context_bytes as usize);
        let contexts: Vec<_> = starts.take(needs.contexts as usize).map(context).collect();
        let taken = vec![vec![0; ranks as usize]; contexts.len()];
        Ok(Self { _memory: memory, contexts, taken, totals })
    }

    /// The word at `index` of an array in this memory.
    ///
    /// # Safety
    /// The array has that element.
    unsafe fn word(&self, array: u64, index: u64) -> &AtomicU64 {
        // SAFETY: the caller's promise, and the host accesses the memory only atomically.
        unsafe { AtomicU64::from_ptr((array + 8 * index) as *mut u64) }
    }
}

impl Queues for ProxyQueues {
    fn take(&mut self, QueueId { context, peer }: QueueId) -> Option<Result<UserRequest, String>> {
        let ProxyContext { depth, queues, .. } = self.contexts[context as usize];
        let number = self.taken[context as usize][peer.index()];
        let slot = queues + u64::from(peer.0 * depth + number % depth) * SLOT_BYTES;
        // SAFETY: the slot is in the peer's queue, and has more than eight words.
        let word = |index: usize| unsafe { self.word(slot, index as u64) };
        let mut words = [0; 8];
        for (index, own) in words.iter_mut().enumerate() {
            *own = Some(word(index).load(Acquire)).filter(|word| word & 1 != 0)?;
        }
        (0..words.len()).for_each(|index| word(index).store(0, Relaxed));
        self.taken[context as usize][peer.index()] = number.wrapping_add(1);
        let request = decode(words);
        Some(match request.counter.filter(|&it| u64::from(it) >= self.totals.counters) {
            Some(counter) => Err(format!("there is no counter {counter}")),
            None => Ok(request),
        })
    }

    fn retire(&mut self, QueueId { context, peer }: QueueId, counter: Option<u32>) {
        let ProxyContext { counters, retired, .. } = self.contexts[context as usize];
        // SAFETY: `take` has checked the counter, and `retired` has an element for each rank.
        unsafe {
            counter.map(|counter| self.word(counters, counter.into()).fetch_add(1, Release));
            AtomicU32::from_ptr((retired as *mut u32).add(peer.index())).fetch_add(1, Release);
        }
    }

    fn add(&mut self, context: u32, signal: u32, value: u64) -> Result<(), String> {
        let exists = u64::from(signal) < self.totals.signals;
        let context = self.contexts.get(context as usize).filter(|_| exists);
        let signals = context.ok_or_else(|| format!("there is no signal {signal}"))?.signals;
        // SAFETY: the signal has just been checked.
        unsafe { self.word(signals, signal.into()) }.fetch_add(value, Release);
        Ok(())
    }
}

fn decode(words: [u64; 8]) -> UserRequest {
    let bits =
        |word: usize, start: u32, count: u32| words[word] >> start & (u64::MAX >> (64 - count));
    let has = |operation| bits(7, 8, 16) & operation != 0;
    let byte =
        |word: usize| WindowByte { offset: words[word] >> 1, window: bits(word + 1, 1, 32) as u32 };
    // A get has completed only once its data is visible, so a flush has nothing left to do.
    if has(FLUSHES) {
        return UserRequest::default();
    }
    let (from, to, bytes) = (byte(1), byte(3), words[0] >> 7);
    let transfer = if has(GETS) {
        Transfer::Get { from, to, bytes }
    } else if has(HAS_VALUE) {
        Transfer::Value { value: bits(1, 8, 48) | bits(2, 8, 16) << 48, to, bytes }
    } else {
        Transfer::Put { from, to, bytes }
    };
    let word = match has(SIGNALS_IN_WINDOW) {
        true => SignalWord::InWindow(from),
        false => SignalWord::Numbered(bits(5, 24, 24) as u32),
    };
    let value = if has(ADDS) { bits(5, 48, 16) | bits(6, 8, 48) << 16 } else { 1 };
    UserRequest {
        transfer: (bytes > 0).then_some(transfer),
        signal: has(INCREMENTS | ADDS).then_some(Addition { word, value }),
        counter: has(HAS_COUNTER).then_some(bits(5, 1, 23) as u32),
    }
}
