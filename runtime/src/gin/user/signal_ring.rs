//! Carries signals to a proxy in another domain.
//!
//! A network only stores words, and many ranks add to the same signal. So the sender stores the
//! signal in a *signal ring* in the receiver's host memory, and the receiver's proxy adds it.
//! A word's top bit changes with each lap, which shows that the word is new.
//!
//! A sender that finds the signal ring full reads how far the receiver has come. The receiver never
//! writes to the sender, which may have freed its memory as soon as its last signal had left.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use smallvec::{SmallVec, smallvec};

use super::request::{Addition, SignalWord, WindowByte};
use crate::device::Memory;

const LAP: u64 = 1 << 63;
/// Set in the first word of a signal that takes three words, and of one that adds to a window.
const IS_LONG: u64 = 1 << 62;
const IS_IN_WINDOW: u64 = 1 << 61;

/// The host memory that a rank has for one context and one peer.
pub struct SignalRing {
    memory: Memory,
    /// The number of words that this rank has sent.
    sent: u64,
}

impl SignalRing {
    const WORDS: u64 = 256;
    /// The offset of the number of words that this rank has received.
    pub const RECEIVED: u64 = 8 * Self::WORDS;
    /// The offset of the peer's number, as this rank has last read it.
    pub const ACKNOWLEDGED: u64 = Self::RECEIVED + 64;
    /// The offset and the number of the words from which values are put.
    const VALUES: u64 = Self::ACKNOWLEDGED + 64;
    pub const VALUE_WORDS: usize = 256;
    pub const BYTES: u64 = Self::VALUES + 8 * Self::VALUE_WORDS as u64;

    /// `memory` is zeroed host memory.
    pub fn new(memory: Memory) -> Self {
        Self { memory, sent: 0 }
    }

    pub fn address(&self) -> u64 {
        self.memory.address
    }

    fn word(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: this is host memory, which the host only accesses atomically.
        unsafe { self.memory.word(offset) }
    }

    /// Stores a value where it stays for [`Self::VALUE_WORDS`] requests, and returns its address.
    pub fn hold(&self, request: usize, value: u64) -> u64 {
        let offset = Self::VALUES + 8 * (request % Self::VALUE_WORDS) as u64;
        self.word(offset).store(value, Release);
        self.memory.address + offset
    }

    /// Whether the peer is known to have room for a signal. Ask only while no read of its number is
    /// under way.
    pub fn has_room(&self) -> bool {
        self.sent + 3 <= self.word(Self::ACKNOWLEDGED).load(Acquire) + Self::WORDS
    }

    /// Returns the words to store in the peer's signal ring, each after its offset there.
    pub fn send(&mut self, signal: Addition) -> SmallVec<[(u64, u64); 3]> {
        let place = |word| {
            let (offset, lap) = position(self.sent);
            self.sent += 1;
            (offset, lap | word)
        };
        encode(signal).into_iter().map(place).collect()
    }

    /// Takes the next signal, if all its words have arrived.
    pub fn receive(&self) -> Option<Addition> {
        let received = self.word(Self::RECEIVED).load(Relaxed);
        let word = |index| {
            let (offset, lap) = position(received + index);
            Some(self.word(offset).load(Acquire) ^ lap).filter(|word| word & LAP == 0)
        };
        let first = word(0)?;
        let (signal, count) = match first & IS_LONG {
            0 => {
                let word = SignalWord::Numbered((first >> 32) as u32);
                (Addition { word, value: (first as u32).into() }, 1)
            }
            _ => (decode_long([first, word(1)?, word(2)?]), 3),
        };
        self.word(Self::RECEIVED).store(received + count, Release);
        Some(signal)
    }
}

/// The offset and the lap bit of the word with this number.
fn position(number: u64) -> (u64, u64) {
    (
        8 * (number % SignalRing::WORDS),
        if (number / SignalRing::WORDS).is_multiple_of(2) { LAP } else { 0 },
    )
}

fn encode(Addition { word, value }: Addition) -> SmallVec<[u64; 3]> {
    let (first, offset) = match word {
        SignalWord::Numbered(number) if number < 1 << 24 && value < 1 << 32 => {
            return smallvec![u64::from(number) << 32 | value];
        }
        SignalWord::Numbered(number) => (number.into(), 0),
        SignalWord::InWindow(it) => (IS_IN_WINDOW | u64::from(it.window), it.offset),
    };
    smallvec![IS_LONG | first | value >> 63 << 32, offset & !LAP, value & !LAP]
}

fn decode_long([first, offset, value]: [u64; 3]) -> Addition {
    let word = match first & IS_IN_WINDOW {
        0 => SignalWord::Numbered(first as u32),
        _ => SignalWord::InWindow(WindowByte { window: first as u32, offset }),
    };
    Addition { word, value: first >> 32 << 63 | value }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::host_memory;

    #[test]
    fn signals_arrive_whole_and_in_order_whichever_of_their_words_comes_first() {
        let [mut sender, receiver] =
            [(); 2].map(|()| SignalRing::new(host_memory::allocate(SignalRing::BYTES).unwrap()));
        let in_window = SignalWord::InWindow(WindowByte { window: u32::MAX, offset: 1 << 40 });
        let words = [SignalWord::Numbered(0), SignalWord::Numbered((1 << 24) - 1), in_window];
        let signals = itertools::iproduct!(0..40, words, [0, 1, 1 << 32, 1 << 63, u64::MAX]);
        let mut waits = 0;
        for signal in signals.map(|(_, word, value)| Addition { word, value }) {
            if !sender.has_room() {
                let received = receiver.word(SignalRing::RECEIVED).load(Acquire);
                sender.word(SignalRing::ACKNOWLEDGED).store(received, Release);
                waits += 1;
            }
            let mut stores = sender.send(signal);
            let turn = waits % stores.len();
            stores.rotate_left(turn);
            for (offset, word) in stores {
                assert_eq!(receiver.receive(), None);
                receiver.word(offset).store(word, Release);
            }
            assert_eq!(receiver.receive(), Some(signal));
        }
        assert!(waits > 3);
    }
}
