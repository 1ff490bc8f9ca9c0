//! Finds the windows that a kernel's requests name by their numbers.

use std::sync::{Arc, Mutex, Weak};

use rustc_hash::FxHashMap;

use super::request::WindowByte;
use crate::device::Memory;
use crate::error::{Result, usage};

/// The windows of a communicator. The list keeps none of them alive.
#[derive(Clone, Default)]
pub struct WindowList(Arc<Mutex<FxHashMap<u32, Listed>>>);

struct Listed {
    address: u64,
    bytes: u64,
    stride: u64,
    lease: Weak<()>,
}

impl WindowList {
    pub fn add(&self, number: u32, memory: &Memory, lease: Weak<()>) {
        let (&Memory { address, bytes, stride, .. }, mut all) =
            (memory, self.0.lock().expect("nothing panics under it"));
        all.retain(|_, window| window.lease.strong_count() > 0);
        all.insert(number, Listed { address, bytes, stride, lease });
    }

    /// Checks a range of a window. Returns its address on the rank that is `distance` places away
    /// in this domain.
    pub(super) fn address(&self, start: WindowByte, bytes: u64, distance: i64) -> Result<u64> {
        let all = self.0.lock().expect("nothing panics under it");
        let Some(window) = all.get(&start.window).filter(|it| it.lease.strong_count() > 0) else {
            return usage("a window is not registered with this communicator");
        };
        match start.offset.checked_add(bytes).is_some_and(|end| end <= window.bytes) {
            true => Ok((window.address + start.offset)
                .wrapping_add_signed(distance * window.stride as i64)),
            false => usage(format!(
                "{bytes} bytes at {} do not fit in a window of {}",
                start.offset, window.bytes
            )),
        }
    }
}
