//! What the ranks of a process share of its GPUs.
//!
//! Unmapping and unpinning can wait for a whole GPU, where a peer's kernel may be waiting for this
//! very rank. So they are put off until all ranks next make a window, or all are gone.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, Weak};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;

use super::Stream;
use super::driver::{Cleanup, Context, cuda, report};
use super::modules::Modules;
use crate::error::Result;

#[derive(Default)]
pub struct Graveyard {
    /// In the order to run them.
    dead: Mutex<Vec<Cleanup>>,
    gpus: Mutex<BTreeMap<u32, InUse>>,
}

/// A GPU that has ranks of this process.
#[derive(Clone)]
pub struct InUse {
    pub context: Arc<Context>,
    /// For the side work of all those ranks.
    pub side_stream: Stream,
    /// The multiprocessors that each of them has.
    pub share: Arc<AtomicU32>,
    pub modules: Arc<Modules>,
}

impl Graveyard {
    pub fn of_process() -> Arc<Self> {
        static CURRENT: Mutex<Weak<Graveyard>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock().expect("nothing panics under it");
        let graveyard = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&graveyard);
        graveyard
    }

    pub fn gpu(&self, ordinal: u32) -> Result<InUse> {
        let mut gpus = self.gpus.lock().expect("nothing panics under it");
        if let std::collections::btree_map::Entry::Vacant(entry) = gpus.entry(ordinal) {
            let context = Arc::new(Context::open(ordinal)?);
            let share = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            let (side_stream, share) = (Stream::new(&context)?, Arc::new(share.into()));
            entry.insert(InUse { context, side_stream, share, modules: Arc::default() });
        }
        Ok(gpus[&ordinal].clone())
    }

    /// An owner that leaves `undo` here when it is dropped.
    pub fn defer(self: &Arc<Self>, undo: Vec<Cleanup>) -> Arc<Cleanup> {
        let graveyard = self.clone();
        Arc::new(Cleanup::new(move || {
            graveyard.dead.lock().expect("nothing panics under it").extend(undo);
            Ok(())
        }))
    }

    /// Releases the dead, if there are any. All ranks must have queued their calls.
    pub fn sweep(&self) -> Result<()> {
        let dead = std::mem::take(&mut *self.dead.lock().expect("nothing panics under it"));
        let gpus = self.gpus.lock().expect("nothing panics under it");
        let wait = |gpu: &InUse| {
            gpu.context.bind()?;
            // SAFETY: the context is bound.
            unsafe { cuda!(cuCtxSynchronize()) }
        };
        gpus.values().filter(|_| !dead.is_empty()).try_for_each(wait)
    }
}

impl Drop for Graveyard {
    fn drop(&mut self) {
        report(self.sweep());
    }
}
