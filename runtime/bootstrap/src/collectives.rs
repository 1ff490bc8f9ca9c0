//! The operations that involve all the ranks of a group: allgather, split, shrink, and finding out
//! which ranks are lost.

use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use hocket_plan::Rank;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Result, check_rank, usage};
use crate::group::{Group, pack, unpack};
use crate::message::{Body, GroupId, Topic};
use crate::options::REPLY_TIMEOUT;
use crate::rank_map::RankMap;
use crate::tree::{children, parent};

/// The encoded values of some ranks. Consecutive ranks with equal values share an item, so what all
/// ranks agree on takes no more room in a large group than in a small one.
type Values = Vec<(Range<u32>, Vec<u8>)>;

fn merged(mut values: Values) -> Values {
    values.sort_unstable_by_key(|(ranks, _)| ranks.start);
    values.dedup_by(|(later, value), (earlier, same)| {
        let continues = earlier.end == later.start && value == same;
        earlier.end = if continues { later.end } else { earlier.end };
        continues
    });
    values
}

impl Group {
    /// Collects one value from each rank, and returns all the values in rank order on every rank.
    ///
    /// `purpose` says why the values are gathered, as a phrase such as "make a window of 4 KiB". If
    /// the ranks pass different phrases, or one rank does not call in time, the group fails with an
    /// error that names the phrase and the rank.
    pub fn allgather<T: Serialize + DeserializeOwned>(
        &self,
        purpose: &str,
        value: &T,
    ) -> Result<Vec<T>> {
        self.check_process()?;
        let _exclusive = self.0.gathering.lock().unwrap_or_else(PoisonError::into_inner);
        self.check_health()?;
        // Any error here would leave the other ranks waiting, so it fails the whole group.
        self.gather(purpose, value).map_err(|error| self.fail_with(error.to_string()))
    }

    /// Sends the values up the tree to rank 0, which sends the complete list back down.
    fn gather<T: Serialize + DeserializeOwned>(&self, purpose: &str, value: &T) -> Result<Vec<T>> {
        let (me, ranks) = (self.rank(), self.ranks());
        let mut values: Values = vec![(me.0..me.0 + 1, pack(value)?.to_vec())];
        let round = self.mailbox().update(|state| {
            let record = state.record(self.0.rank_map.id);
            record.round += 1;
            record.round
        });
        for child in children(me, ranks) {
            let bytes = self.await_neighbour(child, round, purpose)?;
            let (theirs, subtree): (String, Values) = unpack(&bytes, child)?;
            if theirs != purpose {
                return usage(format!(
                    "the ranks disagree: rank {me} wants to {purpose}, \
                     but rank {child} wants to {theirs}"
                ));
            }
            values.extend(subtree);
        }
        let values = merged(values);
        let all = match parent(me) {
            Some(parent) => {
                self.post(parent, Body::Data(Topic::Allgather, pack(&(purpose, values))?));
                self.await_neighbour(parent, round, purpose)?
            }
            None => pack(&values)?,
        };
        for child in children(me, ranks) {
            self.post(child, Body::Data(Topic::Allgather, all.clone()));
        }
        let runs = postcard::from_bytes::<Vec<(Range<u32>, &[u8])>>(&all).unwrap_or_default();
        if runs.iter().map(|(run, _)| run.len()).sum::<usize>() != ranks as usize {
            return usage(format!("rank {me} did not get a value from each rank"));
        }
        let each = |(run, bytes): (Range<u32>, _)| run.map(move |rank| unpack(bytes, Rank(rank)));
        runs.into_iter().flat_map(each).collect()
    }

    /// Waits for the message that the tree neighbour `from` owes in allgather number `round`.
    ///
    /// A late neighbour may itself be waiting for another rank. So after the timeout, this rank
    /// asks whether the neighbour has begun the allgather, which makes the neighbour ask the rank
    /// that it is waiting for. Only the last rank in this chain, whose neighbour has not begun or
    /// does not answer, reports the timeout. The error thus names the rank that is really late.
    fn await_neighbour(&self, from: Rank, round: u64, purpose: &str) -> Result<Arc<[u8]>> {
        let take = |topic, wait| {
            let deadline = Some(Instant::now() + wait);
            self.mailbox().wait(deadline, |state| self.try_take(state, from, topic)).transpose()
        };
        let mut payload = self.take_in_time(from, Topic::Allgather, |it| it.overdue >= round)?;
        loop {
            if let Some(payload) = payload {
                return payload.bytes();
            }
            let request = self.mailbox().lock().next_request_id();
            self.post(from, Body::Ask { request, round });
            // Ignore an error here. If the neighbour is gone, the next wait reports that, but first
            // returns any value that the neighbour had sent.
            let reply = take(Topic::Reply(request), self.reply_timeout()).ok().flatten();
            let has_begun = reply.is_some_and(|it| it.bytes().is_ok_and(|bytes| *bytes == [1]));
            payload =
                take(Topic::Allgather, if has_begun { REPLY_TIMEOUT } else { Duration::ZERO })?;
            if payload.is_none() && !has_begun {
                return Err(self.fail_with_timeout(from, purpose));
            }
        }
    }

    /// How long to wait for another rank's event loop to answer a request.
    fn reply_timeout(&self) -> Duration {
        self.timeout().map_or(REPLY_TIMEOUT, |timeout| timeout.min(REPLY_TIMEOUT))
    }

    /// Splits the group into one new group for each `colour`, as `ncclCommSplit` does. The ranks of
    /// a new group are ordered by `key`, and then by their old rank.
    ///
    /// Every rank must call this. A rank that passes no colour gets no group.
    pub fn split(&self, colour: Option<u32>, key: i64) -> Result<Option<Group>> {
        let choices = self.allgather("split the group", &(colour, key))?;
        let count = self.0.splits.fetch_add(1, Ordering::Relaxed);
        let Some(colour) = colour else { return Ok(None) };
        let mut ranks: Vec<_> = (0..self.ranks()).map(Rank).collect();
        ranks.retain(|rank| choices[rank.index()].0 == Some(colour));
        ranks.sort_by_key(|rank| choices[rank.index()].1);
        let id = self.0.rank_map.id.derive(&format!("split {count}, colour {colour}"));
        Ok(Some(Self::open(self.0.context.clone(), self.rank_map_of(id, &ranks)?)))
    }

    /// Makes a new group of all the ranks except those in `without`, keeping their order. This
    /// works even if the present group has failed.
    ///
    /// Only the remaining ranks call this. They must all list the same ranks, in any order.
    pub fn shrink(&self, without: &[Rank]) -> Result<Group> {
        self.check_process()?;
        without.iter().try_for_each(|&rank| check_rank(rank, self.ranks()))?;
        let (without, ranks): (Vec<_>, Vec<_>) =
            (0..self.ranks()).map(Rank).partition(|rank| without.contains(rank));
        let without = format!("{:?}", without.iter().map(|rank| rank.0).collect::<Vec<_>>());
        let count = self.0.shrinks.fetch_add(1, Ordering::Relaxed);
        let attempt = self.0.rank_map.id.shrink_attempt(count);
        let rank_map = self.rank_map_of(attempt.derive(&without), &ranks)?;
        let group = Self::open(self.0.context.clone(), rank_map.clone());
        let description = format!("the old rank {} wants to go on without {without}", self.rank());
        self.mailbox().update(|state| state.propose(attempt, &rank_map, description));
        group.allgather("join", &()).map_err(|why| {
            Error::Broken(format!("in the group without {without}, numbered anew: {why}"))
        })?;
        Ok(group)
    }

    fn rank_map_of(&self, id: GroupId, ranks: &[Rank]) -> Result<RankMap> {
        let me = ranks.iter().position(|&rank| rank == self.rank()).ok_or_else(|| {
            Error::Usage(format!("rank {} cannot make a group without itself", self.rank()))
        })?;
        Ok(RankMap {
            id,
            me: Rank::at(me),
            world_ranks: ranks.iter().map(|&it| self.world_rank(it)).collect(),
        })
    }

    /// Pings every other rank, and returns those that have died, have left or do not answer. A rank
    /// has the group's timeout or two seconds to answer, whichever is less. This works even if the
    /// group has failed.
    pub fn lost(&self) -> Vec<Rank> {
        if self.is_inherited() {
            return self.0.rank_map.others().collect();
        }
        let (group, request) = (self.0.rank_map.id, self.mailbox().lock().next_request_id());
        let mut silent: Vec<_> = self.0.rank_map.others().collect();
        for &rank in &silent {
            self.post(rank, Body::Ask { request, round: 0 });
        }
        let mut lost = Vec::new();
        self.mailbox().wait(Some(Instant::now() + self.reply_timeout()), |state| {
            silent.retain(|&rank| {
                let reply = state.record(group).take(Topic::Reply(request), self.world_rank(rank));
                let is_gone = reply.is_none() && state.is_gone(group, self.world_rank(rank));
                lost.extend(is_gone.then_some(rank));
                reply.is_none() && !is_gone
            });
            silent.is_empty().then_some(())
        });
        lost.extend(silent);
        lost.sort_unstable();
        lost
    }
}
