//! The threads that poll proxies.
//!
//! A program may have dozens of communicators on one GPU, of which few are in use at a time. They
//! all share one thread for each context. A thread without work sleeps, and the longer it has had
//! none, the longer it sleeps.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::error::{Result, cannot};

/// A sleep lasts at most the idle time divided by this. A CUDA graph posts requests without telling
/// the host, so this is also the most that sleeping can add to the time of a program.
const IDLE_TO_SLEEP: u32 = 1024;
const LONGEST_SLEEP: Duration = Duration::from_millis(10);

/// Names a thread. Two ranks of one communicator never share one, as both are busy at once.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ThreadKey {
    /// The GPU's ordinal, or `None` for the CPU.
    pub gpu: Option<u32>,
    /// The number of lower ranks of the communicator that are on the same device.
    pub sharer: usize,
    pub context: usize,
}

/// Polls a proxy once, and returns whether there was any work.
type Poll = Box<dyn FnMut() -> bool + Send>;

#[derive(Default)]
struct State {
    polls: Mutex<BTreeMap<u64, Poll>>,
    /// Whether a call has been made since the thread last looked.
    was_called: AtomicBool,
    is_in_long_sleep: AtomicBool,
    is_stopping: AtomicBool,
}

/// Tells a thread that work is coming.
#[derive(Clone)]
pub struct Waker {
    state: Arc<State>,
    thread: Thread,
}

/// A thread, which ends when the last of its users has gone.
struct SharedThread {
    waker: Waker,
    handle: Option<JoinHandle<()>>,
}

/// One proxy's use of a thread. Once this has been dropped, the proxy is no longer polled.
pub struct ProxyThread {
    shared: Arc<SharedThread>,
    id: u64,
}

impl ThreadKey {
    const FOR_USERS: usize = usize::MAX;

    /// The thread that serves the program's own kernels. It calls the driver, and so may be held up
    /// by the program, which the network's proxies must never be.
    pub fn for_users(gpu: Option<u32>) -> Self {
        Self { gpu, sharer: 0, context: Self::FOR_USERS }
    }

    /// How long the thread polls continuously after it last found work, and its shortest sleep.
    fn policy(self) -> (Duration, Duration) {
        match (self.gpu, self.context) {
            // A kernel can post a request at any moment.
            (Some(_), 0 | Self::FOR_USERS) => {
                (Duration::from_millis(100), Duration::from_micros(50))
            }
            // Short calls use only the first context, and are slower if the others keep polling.
            (Some(_), _) => (Duration::from_millis(2), Duration::from_micros(50)),
            // A rank on the CPU polls its proxies itself during a call, and needs the core. Very
            // many ranks on one host sleep longer, so that their threads do not take all its time.
            (None, _) => {
                (Duration::from_micros(50), Duration::from_millis(1 + self.sharer as u64 / 16))
            }
        }
    }
}

impl State {
    fn polls(&self) -> MutexGuard<'_, BTreeMap<u64, Poll>> {
        self.polls.lock().expect("nothing panics under it")
    }

    fn run(&self, (polls_for, shortest_sleep): (Duration, Duration)) {
        let (mut last_work, mut last_call) = (Instant::now(), Instant::now());
        while !self.is_stopping.load(Relaxed) {
            let has_worked = self.polls().values_mut().fold(false, |any, poll| any | poll());
            let now = Instant::now();
            if has_worked {
                (last_work, last_call) = (now, now);
            } else if now - last_work < polls_for {
                std::thread::yield_now();
            } else {
                if self.was_called.swap(false, SeqCst) {
                    last_call = now;
                }
                let sleep =
                    ((now - last_call) / IDLE_TO_SLEEP).min(LONGEST_SLEEP).max(shortest_sleep);
                self.is_in_long_sleep.store(sleep > shortest_sleep, SeqCst);
                if !self.was_called.load(SeqCst) {
                    std::thread::park_timeout(sleep);
                }
                self.is_in_long_sleep.store(false, SeqCst);
            }
        }
    }
}

impl Waker {
    /// Makes the thread sleep only briefly from now on. This is cheap unless it has long been idle.
    pub fn wake(&self) {
        let State { was_called, is_in_long_sleep, .. } = &*self.state;
        if !was_called.load(Relaxed)
            && !was_called.swap(true, SeqCst)
            && is_in_long_sleep.load(SeqCst)
        {
            self.thread.unpark();
        }
    }
}

impl SharedThread {
    fn start(key: ThreadKey) -> Result<Arc<Self>> {
        let state = Arc::<State>::default();
        let (own, builder) =
            (state.clone(), std::thread::Builder::new().name("hocket-proxy".into()));
        let handle =
            builder.spawn(move || own.run(key.policy())).map_err(cannot("start a proxy"))?;
        let waker = Waker { state, thread: handle.thread().clone() };
        Ok(Arc::new(Self { waker, handle: Some(handle) }))
    }
}

impl Drop for SharedThread {
    fn drop(&mut self) {
        self.waker.state.is_stopping.store(true, Relaxed);
        self.waker.thread.unpark();
        self.handle.take().map(JoinHandle::join);
    }
}

impl ProxyThread {
    /// Has the thread with this key call `poll` over and over, and starts that thread if need be.
    pub fn new(key: ThreadKey, poll: impl FnMut() -> bool + Send + 'static) -> Result<Self> {
        // The key has the process's id, because a forked child inherits this map but no thread.
        static THREADS: Mutex<BTreeMap<(u32, ThreadKey), Weak<SharedThread>>> =
            Mutex::new(BTreeMap::new());
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let mut threads = THREADS.lock().expect("nothing panics under it");
        let known = threads.entry((std::process::id(), key)).or_default();
        let shared = known.upgrade().map_or_else(|| SharedThread::start(key), Ok)?;
        *known = Arc::downgrade(&shared);
        let id = NEXT_ID.fetch_add(1, Relaxed);
        shared.waker.state.polls().insert(id, Box::new(poll));
        shared.waker.wake();
        Ok(Self { shared, id })
    }

    pub fn waker(&self) -> &Waker {
        &self.shared.waker
    }
}

impl Drop for ProxyThread {
    fn drop(&mut self) {
        let poll = self.shared.waker.state.polls().remove(&self.id);
        drop(poll);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, sync_channel};
    use std::thread::ThreadId;

    use super::*;

    /// A proxy that tells which thread has polled it.
    fn proxy(context: usize) -> (ProxyThread, Receiver<ThreadId>) {
        let (sender, polls) = sync_channel(1);
        let poll = move || sender.try_send(std::thread::current().id()).is_ok();
        (ProxyThread::new(ThreadKey { gpu: Some(99), sharer: 0, context }, poll).unwrap(), polls)
    }

    #[test]
    fn the_proxies_of_a_context_share_a_thread_until_the_last_has_gone() {
        let [first, second, other] = [0, 0, 1].map(proxy);
        let thread = first.1.recv().unwrap();
        assert_eq!(second.1.recv().unwrap(), thread);
        assert_ne!(other.1.recv().unwrap(), thread);
        drop(first.0);
        assert!(first.1.iter().count() <= 1);
        assert_eq!(second.1.iter().nth(2), Some(thread));
        drop(second);
        let later = proxy(0);
        assert_ne!(later.1.recv().unwrap(), thread);
    }
}
