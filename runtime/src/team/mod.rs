//! A rank's place among the others, and the steps of set-up that all ranks take together.

mod agreement;
mod fallback;

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use hocket_bootstrap::Group;
use hocket_plan::abi::LocalRanks;
use hocket_plan::{Partition, Rank};
use itertools::Itertools;

use crate::error::{Error, Result, usage};
pub use agreement::agree;
pub use fallback::{first_that_works, warn_once};

/// The topic of the messages in which ranks pass memory to each other. All other topics come from
/// [`Team::new_topic`].
pub const MEMORY_TOPIC: u64 = 0;

/// The ranks of a communicator, as one of them sees them.
pub struct Team {
    group: Group,
    local_ranks: LocalRanks,
    domain: Vec<Rank>,
    leaders: Vec<Rank>,
}

/// A value that a leader has made, and the number of ranks that have yet to take a copy of it.
type SharedValue = (Box<dyn Any + Send>, usize);

/// The values that are passing between the threads of this process in [`Team::share`], by id.
static SHARED_VALUES: Mutex<BTreeMap<u64, SharedValue>> = Mutex::new(BTreeMap::new());

impl Team {
    pub fn new(group: Group, domains: &Partition) -> Self {
        let (rank, ranks) = (group.rank(), group.ranks());
        let domain = domains.beside(rank, ranks).collect_vec();
        let leaders =
            domain.iter().copied().unique_by(|&rank| group.member(rank).process).collect();
        Self { local_ranks: LocalRanks::new(rank, ranks, domains), domain, leaders, group }
    }

    /// The connection over which the ranks' hosts exchange messages.
    pub fn group(&self) -> &Group {
        &self.group
    }

    pub fn rank(&self) -> Rank {
        self.local_ranks.me
    }

    pub fn local_ranks(&self) -> &LocalRanks {
        &self.local_ranks
    }

    /// The ranks whose memory this rank can address, in order. This rank is among them.
    pub fn domain(&self) -> &[Rank] {
        &self.domain
    }

    /// The domain's lowest rank in each process. A leader maps the domain's memory once, for all
    /// the ranks in its process.
    pub fn leaders(&self) -> &[Rank] {
        &self.leaders
    }

    /// All other ranks, starting with the next one, so that not all ranks start with the same peer.
    pub fn others(&self) -> impl Iterator<Item = Rank> + Clone + use<> {
        let rank = self.rank().0;
        (rank + 1..self.group.ranks()).chain(0..rank).map(Rank)
    }

    pub fn check_rank(&self, rank: Rank) -> Result<()> {
        let ranks = self.group.ranks();
        match rank.0 < ranks {
            true => Ok(()),
            false => usage(format!("rank {rank} is not one of the {ranks} ranks")),
        }
    }

    /// This rank's position in its domain.
    pub fn local_rank(&self) -> u64 {
        self.local_rank_of(self.rank()).expect("a rank is in its own domain").into()
    }

    /// A peer's position in this rank's domain, or `None` if only the network reaches the peer.
    pub fn local_rank_of(&self, peer: Rank) -> Option<u32> {
        self.local_ranks.of(peer)
    }

    pub fn is_in_process(&self, rank: Rank) -> bool {
        self.group.member(rank).process == self.group.member(self.rank()).process
    }

    /// Whether the whole domain is on one host.
    pub fn is_on_one_host(&self) -> bool {
        self.leaders.iter().map(|&rank| self.group.member(rank).host).all_equal()
    }

    /// Translates an address in this rank's copy of a window into the same place in `peer`'s copy.
    /// Returns `None` if the peer is in another domain.
    pub fn on_peer(&self, peer: Rank, address: u64, stride: u64) -> Option<u64> {
        Some(address.wrapping_add((self.local_ranks.distance(peer)? as u64).wrapping_mul(stride)))
    }

    /// A topic for messages that this group has not used yet. All ranks call this together.
    pub fn new_topic(&self) -> Result<u64> {
        // A program can send its own messages in the group, and will likely use small topics.
        static NEXT: AtomicU64 = AtomicU64::new(1 << 63);
        Ok(self.group.allgather("choose a topic", &NEXT.fetch_add(1, Ordering::Relaxed))?[0])
    }

    /// Runs `make` on each leader, and gives a copy of the result to the other ranks of the
    /// leader's domain and process. All ranks call this together.
    pub fn share<T: Clone + Send + 'static>(
        &self,
        purpose: &str,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let values = || SHARED_VALUES.lock().expect("nothing panics under it");
        let takers = self.domain.iter().filter(|&&rank| self.is_in_process(rank)).collect_vec();
        let (leader, id) = (*takers[0], NEXT_ID.fetch_add(1, Ordering::Relaxed));
        let published = (leader == self.rank()).then(make).transpose().map(|made| {
            if let Some(made) = made {
                values().insert(id, (Box::new(made), takers.len()));
            }
            id
        });
        let ids =
            agree(&self.group, purpose, published).inspect_err(|_| _ = values().remove(&id))?;

        let (id, mut values) = (ids[leader.index()], values());
        let Some((made, takers_left)) = values.get_mut(&id) else {
            return Err(Error::Poisoned(self.group.failure().unwrap_or_default()));
        };
        let made = made.downcast_ref::<T>().expect("all ranks had one purpose").clone();
        *takers_left -= 1;
        if *takers_left == 0 {
            values.remove(&id);
        }
        Ok(made)
    }
}
