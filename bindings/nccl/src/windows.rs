//! Tracks which of a communicator's windows are still valid, and at which of the program's
//! addresses.
//!
//! A window maps the physical pages that were at its addresses when it was registered. Once those
//! addresses may refer to other pages, buffers at the addresses must no longer use the window. This
//! list is kept apart from the running communicator, so that changing the list never waits for a
//! call.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use hocket_runtime::interop::Mapping;

use crate::bytes::Bytes;
use crate::failure::{Outcome, invalid, lock};

/// An `ncclWindow_t`, which is the address of the window's [description](crate::device::Handles).
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct WindowId(pub usize);

#[derive(Default)]
pub struct Windows {
    /// The windows, keyed by their handles.
    registered: Mutex<BTreeMap<usize, Registered>>,
    has_changed: AtomicBool,
}

struct Registered {
    bytes: Bytes,
    validity: Validity,
    /// Where the copies are, once the ranks have shared the memory.
    mapping: Option<Mapping>,
}

/// Whether a window can still be used. A window's validity only ever changes to a later variant.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Validity {
    Current,
    /// A newer window covers some of this window's addresses, perhaps with other pages. This window
    /// is no longer found by address, but its handle still works.
    Superseded,
    /// The window's memory has been freed, and its handle can only be deregistered.
    Freed,
}

pub fn unknown<T>() -> Outcome<T> {
    invalid("the window is not one of this communicator's, or its memory has been freed")
}

impl Windows {
    pub fn first_unused(&self, mut ids: impl Iterator<Item = WindowId>) -> Option<WindowId> {
        let registered = lock(&self.registered);
        ids.find(|id| !registered.contains_key(&id.0))
    }

    pub fn add(&self, id: WindowId, bytes: Bytes) {
        let window = Registered { bytes, validity: Validity::Current, mapping: None };
        lock(&self.registered).insert(id.0, window);
    }

    pub fn set_mapping(&self, id: WindowId, mapping: Option<Mapping>) {
        lock(&self.registered).entry(id.0).and_modify(|window| window.mapping = mapping);
    }

    pub fn mapping(&self, id: WindowId) -> Option<Mapping> {
        lock(&self.registered).get(&id.0)?.mapping
    }

    pub fn remove(&self, id: WindowId) -> Outcome {
        let removed = lock(&self.registered).remove(&id.0);
        self.has_changed.store(true, Ordering::Release);
        removed.map_or_else(unknown, |_| Ok(()))
    }

    /// Lowers to `to` the validity of all windows that overlap `bytes`. Returns whether any window
    /// changed.
    pub fn demote(&self, bytes: Bytes, to: Validity) -> bool {
        let mut registered = lock(&self.registered);
        let affected =
            registered.values_mut().filter(|it| it.bytes.overlaps(bytes) && it.validity < to);
        let has_any = affected.map(|window| window.validity = to).count() > 0;
        self.has_changed.fetch_or(has_any, Ordering::Release);
        has_any
    }

    /// The validity of a window. A window that has been deregistered counts as freed.
    pub fn validity(&self, id: WindowId) -> Validity {
        lock(&self.registered).get(&id.0).map_or(Validity::Freed, |window| window.validity)
    }

    pub fn start_of(&self, id: WindowId) -> Outcome<u64> {
        match lock(&self.registered).get(&id.0) {
            Some(window) if window.validity < Validity::Freed => Ok(window.bytes.start),
            _ => unknown(),
        }
    }

    /// Whether any window has been removed or demoted since the last call of this function.
    pub fn take_change(&self) -> bool {
        self.has_changed.load(Ordering::Relaxed) && self.has_changed.swap(false, Ordering::Acquire)
    }
}
