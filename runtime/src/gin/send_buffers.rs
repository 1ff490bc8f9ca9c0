//! The program's buffers from which NICs may send directly.
//!
//! A program may list all the memory that it has, and registering memory with a NIC is slow. So a
//! buffer is registered only when it is first sent over the network.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

/// A list of buffers, each of which the program keeps allocated while it is listed.
#[derive(Default)]
pub struct SendBuffers(Mutex<Vec<SendBuffer>>);

struct SendBuffer {
    addresses: Range<u64>,
    /// Keeps the buffer registered. It is `None` until the buffer is first used.
    lease: Option<Arc<()>>,
}

pub(super) fn holds(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

impl SendBuffers {
    fn all(&self) -> MutexGuard<'_, Vec<SendBuffer>> {
        self.0.lock().expect("nothing panics under it")
    }

    /// Lists a buffer.
    pub fn add(&self, addresses: Range<u64>) {
        self.all().push(SendBuffer { addresses, lease: None });
    }

    /// Removes the newest buffer that starts at an address. Returns whether a NIC had used it.
    pub fn remove(&self, start: u64) -> bool {
        let mut all = self.all();
        let found = all.iter().rposition(|buffer| buffer.addresses.start == start);
        found.is_some_and(|at| all.remove(at).lease.is_some())
    }

    /// Removes the buffers that overlap some addresses. Returns whether a NIC had used any.
    pub fn forget(&self, Range { start, end }: Range<u64>) -> bool {
        let overlaps = |it: &mut SendBuffer| it.addresses.start < end && start < it.addresses.end;
        self.all().extract_if(.., overlaps).filter(|buffer| buffer.lease.is_some()).count() > 0
    }

    /// If `wanted` lies in a buffer that has not been used yet, returns that buffer and its lease.
    pub(super) fn first_use(&self, wanted: &Range<u64>) -> Option<(Range<u64>, Weak<()>)> {
        let mut all = self.all();
        let buffer =
            all.iter_mut().find(|it| it.lease.is_none() && holds(&it.addresses, wanted))?;
        Some((buffer.addresses.clone(), Arc::downgrade(buffer.lease.insert(Arc::default()))))
    }
}
