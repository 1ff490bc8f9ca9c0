//! The mailbox, which shares a rank's state between threads. It locks the state, lets threads wait
//! for it to change, and routes outgoing messages to other ranks.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, Weak};
use std::time::Instant;

use crate::command::{Command, EventLoopHandle};
use crate::message::{Body, Message, WorldRank};
use crate::state::State;
use crate::timeout_pause::TimeoutPauses;

/// How messages reach other ranks.
pub enum Route {
    /// Directly, through the mailboxes of all the local ranks, indexed by world rank.
    Memory(Weak<Vec<Arc<Mailbox>>>),
    /// Through the event loop of a joined rank.
    Network(EventLoopHandle),
}

pub struct Mailbox {
    pub world_rank: WorldRank,
    pub route: Route,
    pub pauses: Arc<TimeoutPauses>,
    state: Mutex<State>,
    /// Signalled when the state changes. Each rank has its own, so a message wakes no other rank.
    changed: Condvar,
}

impl Mailbox {
    pub fn new(world_rank: WorldRank, route: Route, pauses: Arc<TimeoutPauses>) -> Arc<Self> {
        let state = Mutex::new(State::new(pauses.clone()));
        Arc::new(Self { world_rank, route, pauses, state, changed: Condvar::new() })
    }

    /// Locks the state. Use [`Self::update`] for any change that sends a message or runs a
    /// callback.
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics with the state locked")
    }

    /// Changes the state, and then sends the messages and runs the callbacks that the change has
    /// queued. The lock is released first.
    pub fn update<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        let effects = std::mem::take(&mut state.effects);
        drop(state);
        self.changed.notify_all();
        for (to, message) in effects.messages {
            self.post(to, message);
        }
        for call in effects.calls {
            // This thread is the event loop or another rank, which must survive a callback's panic.
            _ = catch_unwind(AssertUnwindSafe(call));
        }
        result
    }

    pub fn post(&self, to: WorldRank, message: Message) {
        let is_notice = matches!(message.body, Body::Notice { .. } | Body::Ack(_));
        let kind = if is_notice { "notice" } else { "message" };
        tracing::trace!(rank = self.world_rank.0, to = to.0, "sending a {kind}");
        match &self.route {
            Route::Network(event_loop) if to != self.world_rank => {
                event_loop.command(Command::Post(to, message))
            }
            _ => self.update_rank(to, |state| state.deliver(self.world_rank, message)),
        }
    }

    /// Changes the state of this rank, or of another local rank.
    pub fn update_rank(&self, world_rank: WorldRank, change: impl FnOnce(&mut State)) {
        match &self.route {
            Route::Memory(all) => {
                if let Some(all) = all.upgrade() {
                    all[world_rank.0 as usize].update(change);
                }
            }
            Route::Network(_) => self.update(change),
        }
    }

    /// The other local ranks. A joined rank has none.
    pub fn local_peers(&self) -> impl Iterator<Item = WorldRank> {
        let count = match &self.route {
            Route::Memory(all) => all.upgrade().map_or(0, |all| all.len() as u32),
            Route::Network(_) => 0,
        };
        (0..count).map(WorldRank).filter(|&world_rank| world_rank != self.world_rank)
    }

    /// Calls `check` after each change of the state until it returns a value. Returns `None` if
    /// `deadline` passes first.
    pub fn wait<T>(
        &self,
        deadline: Option<Instant>,
        mut check: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        let mut state = self.lock();
        loop {
            if let Some(result) = check(&mut state) {
                return Some(result);
            }
            state = match deadline {
                None => self.changed.wait(state).ok(),
                Some(deadline) => {
                    let left = deadline.checked_duration_since(Instant::now())?;
                    self.changed.wait_timeout(state, left).ok().map(|(state, _)| state)
                }
            }
            .expect("nothing panics with the state locked");
        }
    }
}
