//! Where the ranks of one process meet on the host, to set things up together.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::{Duration, Instant};

use crate::device::Memory;
use crate::error::{Error, Result};

const PATIENCE_CHECK: Duration = Duration::from_millis(50);

pub struct Meeting {
    ranks: u32,
    pub timeout: Option<Duration>,
    state: Mutex<State>,
    ended: Condvar,
    compiling: AtomicUsize,
}

#[derive(Default)]
struct State {
    round: u64,
    arrived: u32,
    purpose: u64,
    outcome: Option<Result<Option<Memory>>>,
    /// Why no meeting can end any more.
    broken: Option<String>,
}

impl Meeting {
    pub fn new(ranks: u32, timeout: Option<Duration>) -> Self {
        Self {
            ranks,
            timeout,
            state: Mutex::default(),
            ended: Condvar::new(),
            compiling: AtomicUsize::new(0),
        }
    }

    /// Runs `work`, during which no peer's deadline draws nearer.
    pub fn excused<T>(&self, work: impl FnOnce() -> T) -> T {
        self.compiling.fetch_add(1, Ordering::Relaxed);
        let result = work();
        self.compiling.fetch_sub(1, Ordering::Relaxed);
        result
    }

    /// Whether a wait that began at `since` has lasted too long. Restarts it while a rank is
    /// excused.
    pub fn has_expired(&self, since: &mut Instant) -> bool {
        if self.compiling.load(Ordering::Relaxed) > 0 {
            *since = Instant::now();
        }
        self.timeout.is_some_and(|timeout| since.elapsed() > timeout)
    }

    /// Makes this and every later meeting fail.
    pub fn cancel(&self, why: String) {
        self.state.lock().expect("no meeting panics").broken.get_or_insert(why);
        self.ended.notify_all();
    }

    /// Waits for all ranks, which must have the same `purpose`. The last runs `act` for all.
    pub fn attend(
        &self,
        purpose: u64,
        act: impl FnOnce() -> Result<Option<Memory>>,
    ) -> Result<Option<Memory>> {
        let mut state = self.state.lock().expect("no meeting panics");
        let (round, mut since) = (state.round, Instant::now());
        if state.arrived > 0 && state.purpose != purpose {
            state.broken.get_or_insert(
                "the ranks disagree on what comes next: a call or a window differs".into(),
            );
        }
        (state.arrived, state.purpose) = (state.arrived + 1, purpose);
        if state.arrived == self.ranks && state.broken.is_none() {
            (state.outcome, state.round) = (Some(act()), round + 1);
            state.arrived = 0;
            self.ended.notify_all();
        }
        while state.round == round {
            if self.has_expired(&mut since) {
                let (absent, waited) = (self.ranks.saturating_sub(state.arrived), since.elapsed());
                state.broken.get_or_insert(format!(
                    "waited {waited:.1?} for {absent} of the ranks to set up the same call"
                ));
            }
            if let Some(why) = &state.broken {
                self.ended.notify_all();
                return Err(Error::Poisoned(why.clone()));
            }
            state = self.ended.wait_timeout(state, PATIENCE_CHECK).expect("no meeting panics").0;
        }
        // The next meeting cannot end, and replace this, before this rank attends it.
        state.outcome.clone().expect("the last rank left it")
    }
}
