//! Addresses for registered windows, whose copies must be a multiple of 4 GiB apart for the kernels
//! that use NCCL's device API.
//!
//! A reservation for each window would use up a process's addresses after a few hundred windows. So
//! windows share an *arena*, in which each of them has the same offset in every rank's part.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::driver::Cleanup;
use crate::error::Result;

const STRIDE_UNIT: u64 = 4 << 30;

struct Arena {
    base: u64,
    copies: u64,
    stride: u64,
    /// The start and the end of each window, as offsets in a rank's part.
    used: Mutex<BTreeMap<u64, u64>>,
    _reservation: Cleanup,
}

#[derive(Default)]
pub struct Arenas(Mutex<Vec<Weak<Arena>>>);

/// The addresses of one window.
pub struct Room {
    pub base: u64,
    pub stride: u64,
    /// Gives the addresses back.
    pub release: Cleanup,
}

impl Arena {
    fn take(self: Arc<Self>, bytes: u64, alignment: u64) -> Option<Room> {
        let mut used = self.used.lock().expect("nothing panics under it");
        let starts = [0].into_iter().chain(used.values().copied());
        let mut gaps = starts.zip(used.keys().copied().chain([self.stride]));
        let start = gaps.find_map(|(start, end)| {
            let start = (self.base + start).next_multiple_of(alignment) - self.base;
            (start + bytes <= end).then_some(start)
        })?;
        used.insert(start, start + bytes);
        drop(used);
        let (base, stride) = (self.base + start, self.stride);
        let release = Cleanup::new(move || {
            self.used.lock().expect("nothing panics under it").remove(&start);
            Ok(())
        });
        Some(Room { base, stride, release })
    }
}

impl Arenas {
    /// Finds room for `copies` times `bytes`. If no arena has any, `reserve` is given the size of a
    /// new one, and returns aligned addresses with the action that frees them.
    pub fn take(
        &self,
        (copies, bytes): (u64, u64),
        alignment: u64,
        reserve: impl FnOnce(u64) -> Result<(u64, Cleanup)>,
    ) -> Result<Room> {
        let mut all = self.0.lock().expect("nothing panics under it");
        all.retain(|arena| arena.strong_count() > 0);
        let mut alike = all.iter().filter_map(Weak::upgrade).filter(|it| it.copies == copies);
        if let Some(room) = alike.find_map(|arena| arena.take(bytes, alignment)) {
            return Ok(room);
        }
        let stride = bytes.next_multiple_of(STRIDE_UNIT);
        let (base, _reservation) = reserve(copies * stride)?;
        let arena = Arc::new(Arena { base, copies, stride, used: Mutex::default(), _reservation });
        all.push(Arc::downgrade(&arena));
        Ok(arena.take(bytes, alignment).expect("a new arena has room"))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

    use super::*;

    #[test]
    fn windows_share_an_arena_until_it_is_full_and_free_it_with_the_last() {
        const GIB: u64 = 1 << 30;
        static RESERVED: AtomicU64 = AtomicU64::new(0);
        let arenas = Arenas::default();
        let reserve = |bytes| {
            let free = move || Ok(_ = RESERVED.fetch_sub(bytes, Relaxed));
            Ok((RESERVED.fetch_add(bytes, Relaxed), Cleanup::new(free)))
        };
        let take = |copies, size| arenas.take((copies, size * GIB), GIB, reserve).unwrap();
        let rooms = [(8, 1), (8, 2), (2, 1), (8, 2), (8, 5)].map(|(n, size)| take(n, size));
        let found = rooms.each_ref().map(|room| (room.base / GIB, room.stride / GIB));
        assert_eq!(found, [(0, 4), (1, 4), (32, 4), (40, 4), (72, 8)]);
        let [first, rest @ ..] = rooms;
        drop(first);
        assert_eq!(take(8, 1).base, 0);
        drop(rest);
        assert_eq!(RESERVED.load(Relaxed), 0);
    }
}
