//! A rank's proxies.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use hocket_bootstrap::Group;

use super::proxy::Proxy;

/// One proxy for each context. They are shared by the rank's thread, the proxies' threads and the
/// connector thread.
pub struct Proxies {
    by_context: Vec<Mutex<Proxy>>,
    /// How many of each context's rings have been used so far, and therefore have to be polled. The
    /// host's ring comes first, followed by one ring for each block.
    rings_in_use: AtomicU32,
    /// How many times the rank has polled the proxies on its own thread, with [`Self::drive`].
    drives: AtomicU32,
    failure: OnceLock<String>,
    /// The group to which a failure is reported. It is `None` while a network is only being tested,
    /// so that a failed test does not break the group.
    group: Mutex<Option<Group>>,
}

impl Proxies {
    pub fn new(by_context: impl Iterator<Item = Proxy>) -> Self {
        Self {
            by_context: by_context.map(Mutex::new).collect(),
            rings_in_use: 1.into(),
            drives: 0.into(),
            failure: OnceLock::new(),
            group: Mutex::default(),
        }
    }

    pub fn count(&self) -> usize {
        self.by_context.len()
    }

    pub fn lock(&self, context: usize) -> MutexGuard<'_, Proxy> {
        self.by_context[context].lock().expect("nothing panics under it")
    }

    /// Locks the proxies one after another.
    pub fn each(&self) -> impl Iterator<Item = MutexGuard<'_, Proxy>> {
        (0..self.count()).map(|context| self.lock(context))
    }

    /// Sets the group to which a failure is reported, and returns the previous group.
    pub fn report_to(&self, group: Option<Group>) -> Option<Group> {
        std::mem::replace(&mut self.group.lock().expect("nothing panics under it"), group)
    }

    pub fn failure(&self) -> Option<&String> {
        self.failure.get()
    }

    pub fn fail(&self, why: String) {
        let why = self.failure.get_or_init(|| why);
        let group = self.group.lock().expect("nothing panics under it").clone();
        group.inspect(|group| group.fail(format!("on rank {}, {why}", group.rank())));
    }

    /// Makes each proxy poll at least its first `count` rings from now on.
    pub fn watch_rings(&self, count: u32) {
        self.rings_in_use.fetch_max(count, Release);
    }

    fn serve(&self, mut proxy: MutexGuard<Proxy>) -> bool {
        if self.failure.get().is_some() {
            return false;
        }
        proxy.progress(self.rings_in_use.load(Acquire) as usize).unwrap_or_else(|error| {
            self.fail(error.to_string());
            false
        })
    }

    /// Polls every proxy once on the calling thread. Returns whether any proxy had work to do.
    pub fn drive(&self) -> bool {
        self.drives.fetch_add(1, Relaxed);
        self.each().fold(false, |is_busy, proxy| is_busy | self.serve(proxy))
    }

    /// Returns the function with which a thread polls one proxy. It does nothing for as long as the
    /// rank keeps polling with [`Self::drive`]. It also passes over a proxy that is locked, so that
    /// a slow registration does not hold up the other communicators that share the thread.
    pub fn poller(self: Arc<Self>, context: usize) -> impl FnMut() -> bool {
        let mut drives = 0;
        move || {
            let is_driven = std::mem::replace(&mut drives, self.drives.load(Relaxed)) != drives;
            !is_driven && self.by_context[context].try_lock().is_ok_and(|proxy| self.serve(proxy))
        }
    }
}
