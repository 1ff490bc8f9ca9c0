//! The state that all ranks of a process share on their GPUs.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;

use super::arenas::Arenas;
use super::driver::{Cleanup, Context, report};
use super::frees::DeferredFrees;
use super::modules::Modules;
use super::stream::Stream;
use super::tracker::CallTracker;
use crate::error::Result;

/// How long [`ProcessGpus::release`] waits for calls to end.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(100);

/// The GPUs that this process uses. It lives for as long as any rank or any mapped memory does.
#[derive(Default)]
pub struct ProcessGpus {
    pub(super) arenas: Arenas,
    frees: DeferredFrees,
    gpus: Mutex<BTreeMap<u32, SharedGpu>>,
}

/// What the ranks on one GPU share.
#[derive(Clone)]
pub struct SharedGpu {
    pub context: Arc<Context>,
    /// The stream for small copies that must not wait behind any rank's calls.
    pub side_stream: Stream,
    /// The number of multiprocessors that each rank on the GPU may use.
    pub share: Arc<AtomicU32>,
    pub modules: Arc<Modules>,
    pub tracker: Arc<CallTracker>,
}

/// Frees the GPU memory that has been dropped, once the program's kernels so far have ended. If a
/// call does not end soon, the memory stays until memory is next allocated, registered or freed.
pub fn release_memory() -> Result<()> {
    ProcessGpus::current().release()
}

impl ProcessGpus {
    pub fn current() -> Arc<Self> {
        static CURRENT: Mutex<Weak<ProcessGpus>> = Mutex::new(Weak::new());
        let mut current = CURRENT.lock().expect("nothing panics under it");
        let process = current.upgrade().unwrap_or_default();
        *current = Arc::downgrade(&process);
        process
    }

    pub fn gpu(&self, ordinal: u32) -> Result<SharedGpu> {
        let mut gpus = self.gpus.lock().expect("nothing panics under it");
        if let Entry::Vacant(entry) = gpus.entry(ordinal) {
            let context = Arc::new(Context::open(ordinal)?);
            let share = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
            let (side_stream, share) = (Stream::new(&context)?, Arc::new(share.into()));
            let tracker = Arc::new(CallTracker::new(context.clone()));
            let modules = Arc::new(Modules::new(tracker.clone()));
            entry.insert(SharedGpu { context, side_stream, share, modules, tracker });
        }
        Ok(gpus[&ordinal].clone())
    }

    /// Defers clean-up steps that free memory until it is safe to run them.
    pub fn free_later(&self, steps: impl IntoIterator<Item = Cleanup>) {
        self.frees.add(steps);
    }

    /// Runs the deferred clean-up steps, if all calls end within `RELEASE_TIMEOUT`. This also waits
    /// for the program's own kernels, so no stream may be capturing a graph.
    pub fn release(&self) -> Result<()> {
        let start = Instant::now();
        while !self.try_release(true)? && start.elapsed() < RELEASE_TIMEOUT {
            std::thread::sleep(RELEASE_TIMEOUT / 100);
        }
        Ok(())
    }

    /// Runs the deferred clean-up steps if all calls have already ended. Returns whether no step is
    /// left.
    pub fn try_release(&self, awaits_program: bool) -> Result<bool> {
        let gpus = self.gpus.lock().expect("nothing panics under it");
        let trackers: Vec<_> = gpus.values().map(|gpu| gpu.tracker.clone()).collect();
        drop(gpus);
        self.frees.try_run(&trackers, awaits_program)
    }
}

impl Drop for ProcessGpus {
    fn drop(&mut self) {
        report(self.release());
    }
}
