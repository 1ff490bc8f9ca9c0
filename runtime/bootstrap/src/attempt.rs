//! Joins a group by its [`UniqueId`], in a way that another thread can cancel.
//!
//! With a fixed id, the rendezvous does not exist until rank 0 joins. Rank 0 therefore starts it
//! here, and the other ranks retry until it is there.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hocket_plan::Rank;

use crate::error::{Error, Result, check_rank, usage};
use crate::group::Group;
use crate::id::{RendezvousHost, UniqueId};
use crate::join::{self, RendezvousClient};
use crate::options::{Options, REPLY_TIMEOUT};
use crate::poller::TICK;
use crate::rendezvous::{self, RendezvousServer};
use crate::share::Share;

/// One rank's attempt to join a group. Another thread can cancel it with [`Self::abandon`].
#[derive(Default)]
pub struct Attempt {
    is_abandoned: AtomicBool,
    server: Mutex<Option<RendezvousServer>>,
}

impl Attempt {
    /// Joins the group that `id` names as `rank`, and waits until all `ranks` have joined.
    pub fn join(&self, id: UniqueId, rank: Rank, ranks: u32, options: &Options) -> Result<Group> {
        check_rank(rank, ranks)?;
        let join = |client: RendezvousClient| client.join(rank, ranks, options);
        match id.host {
            RendezvousHost::Creator => join(RendezvousClient::connect(id, options.timeout)?),
            RendezvousHost::RankZero { .. } if rank == Rank(0) => {
                self.host(id)?;
                let group = RendezvousClient::connect(id, options.timeout).and_then(join);
                // Free the address even after a failure, because the next group will use it too.
                self.server().take();
                group
            }
            RendezvousHost::RankZero { startup_timeout } => {
                join(self.connect_with_retries(options.timeout.or(startup_timeout), || Ok(id))?)
            }
        }
    }

    /// Joins a group whose ranks are divided among the rendezvous of several `ids`. Each rendezvous
    /// then needs connections to only its share of the ranks. All ranks must pass the same list.
    pub fn join_by_many(
        &self,
        ids: &[UniqueId],
        rank: Rank,
        ranks: u32,
        options: &Options,
    ) -> Result<Group> {
        check_rank(rank, ranks)?;
        if !(1..=ranks as usize).contains(&ids.len()) {
            return usage(format!("{ranks} ranks cannot have {} ids", ids.len()));
        }
        // Only rank 0 can host a fixed id, and an id that is repeated has only one rendezvous.
        let mut seen = HashSet::new();
        let is_new = |id: &&UniqueId| !id.is_fixed() && seen.insert(id.secret);
        let distinct: Vec<_> = ids.iter().filter(is_new).collect();
        let Some(first) = distinct.first() else { return self.join(ids[0], rank, ranks, options) };
        let connect = |share: Share| {
            Ok((
                RendezvousClient::connect(*distinct[share.index as usize], options.timeout)?,
                share,
            ))
        };
        let visits = Share::visited_by(rank, ranks, distinct.len() as u32).into_iter().map(connect);
        join::join(first.secret, visits.collect::<Result<_>>()?, rank, ranks, options)
    }

    /// Cancels the attempt, so that the next one can use the same fixed address. Rank 0 stops
    /// listening there, and any other rank stops trying to connect.
    ///
    /// A rank that has already reached the rendezvous goes on joining, so that it can then tell its
    /// peers that it has aborted.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Ordering::SeqCst);
        self.server().take();
    }

    /// Whether [`Self::abandon`] has been called.
    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned.load(Ordering::SeqCst)
    }

    fn check(&self) -> Result<()> {
        if self.is_abandoned() { Err(Error::Broken("this rank aborted".into())) } else { Ok(()) }
    }

    fn server(&self) -> MutexGuard<'_, Option<RendezvousServer>> {
        self.server.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn host(&self, id: UniqueId) -> Result<()> {
        let mut server = self.server();
        self.check()?;
        *server = Some(rendezvous::start(id.address, id.secret)?);
        Ok(())
    }

    /// Connects to the rendezvous of the id that `find` returns, and retries until `timeout`. Early
    /// tries can fail because rank 0 is late, or because the id's file is stale.
    pub(crate) fn connect_with_retries(
        &self,
        timeout: Option<Duration>,
        find: impl Fn() -> Result<UniqueId>,
    ) -> Result<RendezvousClient> {
        let since = Instant::now();
        loop {
            let client = find().and_then(|id| RendezvousClient::connect(id, Some(REPLY_TIMEOUT)));
            self.check()?;
            match (client, timeout) {
                (Ok(client), _) => return Ok(client),
                (Err(why), Some(timeout)) if since.elapsed() > timeout => {
                    let why = format!("waited {timeout:?} for rank 0 to join: {why}");
                    return Err(Error::Broken(why));
                }
                // Wait longer each time, since thousands of ranks may be polling one file server.
                _ => std::thread::sleep((since.elapsed() / 4).clamp(TICK / 10, TICK * 10)),
            }
        }
    }
}

impl Group {
    /// Joins the group that `id` names as `rank`, and waits until all `ranks` have joined.
    pub fn join(id: UniqueId, rank: Rank, ranks: u32, options: &Options) -> Result<Group> {
        Attempt::default().join(id, rank, ranks, options)
    }
}
