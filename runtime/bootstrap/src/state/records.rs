//! The data that a rank keeps about its groups, and the simplest operations on that data.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use hocket_plan::Rank;

use crate::message::{Body, GroupId, Message, Notice, Payload, Proposal, Topic, WorldRank};
use crate::rank_map::RankMap;
use crate::timeout_pause::TimeoutPauses;

pub type FailureCallback = Box<dyn FnOnce(&str) + Send>;
type Listener = Arc<dyn Fn(Rank, Payload) + Send + Sync>;

/// The work that a change of the state has left to be done once the lock is released.
#[derive(Default)]
pub struct Effects {
    pub messages: Vec<(WorldRank, Message)>,
    /// Calls of users' callbacks.
    pub calls: Vec<Box<dyn FnOnce() + Send>>,
}

/// Why no more messages will come from a peer.
#[derive(Clone)]
pub enum DisconnectReason {
    Left,
    Died,
    Unreachable(String),
}

/// What this rank knows about one group that it is in.
pub struct GroupRecord {
    pub rank_map: RankMap,
    pub failure: Option<String>,
    pub failure_callbacks: Vec<FailureCallback>,
    /// How many allgathers this rank has begun.
    pub round: u64,
    /// The number of the latest allgather in which some rank has reached its timeout.
    pub overdue: u64,
    /// When each rank was last sent a notice that timeouts are paused.
    pub pause_sent_at: HashMap<Rank, Instant>,
    pub departures: Departures,
    /// The ranks that watch this one, and how many of the departures each has been told of.
    pub watchers: HashMap<WorldRank, usize>,
    /// The callbacks for some topics. A payload on such a topic goes to the callback, not a queue.
    pub listeners: HashMap<Topic, Listener>,
    pub(super) queues: HashMap<(Topic, WorldRank), VecDeque<Payload>>,
    /// The ranks whose last message in this group has arrived.
    pub(super) left: HashSet<WorldRank>,
    pub(super) watched: HashSet<WorldRank>,
}

/// The ranks that are known to have left one group. The news of a departure can arrive before that
/// rank's last messages, so more messages may still come from a rank that is listed here.
#[derive(Default)]
pub struct Departures {
    /// The ranks, in the order in which this rank learned of their departure.
    pub(super) order: Vec<Rank>,
    pub(super) known: HashSet<Rank>,
    pub(super) observers: Vec<Observer>,
}

impl Departures {
    pub fn contains(&self, rank: Rank) -> bool {
        self.known.contains(&rank)
    }
}

pub type Observer = Arc<dyn Fn(Rank) + Send + Sync>;

/// A notice that was sent to rank `to`, which has not acknowledged it yet.
pub struct PendingNotice {
    pub(super) rank_map: RankMap,
    pub(super) via: Rank,
    pub(super) to: Rank,
    pub notice: Notice,
    pub(super) sent: Instant,
}

impl PendingNotice {
    pub fn awaits(&self, world_rank: WorldRank, group: Option<GroupId>) -> bool {
        self.rank_map.world_rank(self.to) == world_rank
            && group.is_none_or(|group| group == self.rank_map.id)
    }
}

/// Something that has arrived for a group before this rank has opened that group.
pub(super) enum Arrival {
    Message(Body),
    Payload(Topic, Payload),
}

/// Everything that one rank knows about its groups.
pub struct State {
    pub groups: HashMap<GroupId, GroupRecord>,
    pub pauses: Arc<TimeoutPauses>,
    pub effects: Effects,
    /// The notices that have not been acknowledged yet, by the number of their acknowledgement.
    pub pending_notices: HashMap<u64, PendingNotice>,
    /// Whether any group has failed. If so, some peer may never answer.
    pub has_failed_group: bool,
    /// Whether this rank has begun to leave all its groups.
    pub is_leaving: bool,
    /// The groups that this rank has left, each with its failure if it had one.
    pub(super) closed: HashMap<GroupId, Option<String>>,
    /// What has arrived for groups that this rank has not opened yet.
    pub(super) early: HashMap<GroupId, Vec<(WorldRank, Arrival)>>,
    /// This rank's own proposal for each attempt to shrink.
    pub(super) proposals: HashMap<GroupId, Proposal>,
    pub(super) disconnected: HashMap<WorldRank, DisconnectReason>,
    last_request_id: u64,
}

impl GroupRecord {
    pub fn take(&mut self, topic: Topic, from: WorldRank) -> Option<Payload> {
        let mut queue = self.queues.remove(&(topic, from))?;
        let payload = queue.pop_front();
        if !queue.is_empty() {
            self.queues.insert((topic, from), queue);
        }
        payload
    }
}

impl State {
    pub fn new(pauses: Arc<TimeoutPauses>) -> Self {
        let (groups, effects, pending_notices, closed, early, proposals, disconnected) =
            Default::default();
        let (has_failed_group, is_leaving, last_request_id) = (false, false, 0);
        Self {
            groups,
            pauses,
            effects,
            pending_notices,
            has_failed_group,
            is_leaving,
            closed,
            early,
            proposals,
            disconnected,
            last_request_id,
        }
    }

    /// Returns a number that this rank has not used before, to match a request with its reply.
    pub fn next_request_id(&mut self) -> u64 {
        self.last_request_id += 1;
        self.last_request_id
    }

    pub fn record(&mut self, group: GroupId) -> &mut GroupRecord {
        self.groups.get_mut(&group).expect("a group has a record until it is dropped")
    }

    pub fn post(&mut self, to: WorldRank, group: GroupId, body: Body) {
        self.effects.messages.push((to, Message { group, body }));
    }

    /// Asks a peer to tell this rank when it leaves the group, unless it has been asked already.
    pub fn watch(&mut self, group: GroupId, world_rank: WorldRank) {
        if self.record(group).watched.insert(world_rank) {
            self.post(world_rank, group, Body::Watch);
        }
    }

    pub fn disconnect_reason(&self, world_rank: WorldRank) -> Option<&DisconnectReason> {
        self.disconnected.get(&world_rank)
    }

    pub fn is_gone(&self, group: GroupId, world_rank: WorldRank) -> bool {
        self.disconnected.contains_key(&world_rank)
            || self.groups.get(&group).is_some_and(|record| record.left.contains(&world_rank))
    }
}
