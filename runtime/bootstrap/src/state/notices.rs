//! Broadcasts notices along a group's tree. A *notice* says that the group has failed, or that a
//! rank has paused the timeouts.
//!
//! Each receiver acknowledges the notice. If a receiver is gone, or does not answer the notice of a
//! failure, the sender forwards the notice to that receiver's other neighbours itself. A failure
//! thus reaches every rank that can be reached.

use std::time::{Duration, Instant};

use hocket_plan::Rank;

use super::records::{PendingNotice, State};
use crate::message::{Body, GroupId, Notice};
use crate::rank_map::RankMap;
use crate::timeout_pause::{LEASE, RENEWAL};
use crate::tree::neighbours;

const ACK_TIMEOUT: Duration = Duration::from_millis(400);

impl State {
    pub fn fail(&mut self, group: GroupId, why: String) {
        let me = self.record(group).rank_map.me;
        self.handle_notice(group, me, Notice::Failure(why));
    }

    /// Applies a notice that came from the direction of `via`, and forwards it to the other
    /// neighbours.
    pub fn handle_notice(&mut self, group: GroupId, via: Rank, notice: Notice) {
        let record = self.record(group);
        let rank_map = record.rank_map.clone();
        match &notice {
            Notice::Failure(_) if record.failure.is_some() => return,
            Notice::Failure(why) => {
                record.failure = Some(why.clone());
                for callback in std::mem::take(&mut record.failure_callbacks) {
                    let why = why.clone();
                    self.effects.calls.push(Box::new(move || callback(&why)));
                }
                self.has_failed_group = true;
            }
            Notice::TimeoutPause => self.pauses.extend(LEASE),
        }
        self.forward(&rank_map, rank_map.me, via, &notice);
    }

    /// Announces that this rank has paused the timeouts. All its groups are told, because slow work
    /// delays the rank in every one of them.
    pub fn announce_pause(&mut self) {
        for rank_map in self.rank_maps() {
            self.forward(&rank_map, rank_map.me, rank_map.me, &Notice::TimeoutPause);
        }
    }

    /// Does the periodic work. The event loop calls this once in each tick.
    pub fn tick(&mut self) {
        // Hosts that are busy compiling answer late. Going round them with every notice of a pause
        // would connect all ranks to each other, and slow them further.
        let is_late = |pending: &PendingNotice| pending.sent.elapsed() > ACK_TIMEOUT;
        self.pending_notices.retain(|_, it| it.notice != Notice::TimeoutPause || !is_late(it));
        self.bypass(is_late);
        if self.pauses.is_active() {
            self.announce_pause();
        }
        // Reporting only once in each tick combines many departures into one message.
        for rank_map in self.rank_maps() {
            self.report_departures(rank_map.id);
            self.watch_past_departures(rank_map.id);
        }
    }

    /// Stops waiting for the acknowledgements that `lost` selects, and forwards each of those
    /// notices on behalf of its receiver.
    pub fn bypass(&mut self, lost: impl Fn(&PendingNotice) -> bool) {
        for (_, pending) in
            self.pending_notices.extract_if(|_, pending| lost(pending)).collect::<Vec<_>>()
        {
            self.forward(&pending.rank_map, pending.to, pending.via, &pending.notice);
        }
    }

    fn rank_maps(&self) -> Vec<RankMap> {
        self.groups.values().map(|record| record.rank_map.clone()).collect()
    }

    /// Sends `notice` to the tree neighbours of `at`, except `via`.
    fn forward(&mut self, rank_map: &RankMap, at: Rank, via: Rank, notice: &Notice) {
        for to in neighbours(at, rank_map.ranks()).filter(|&to| to != via) {
            if self.is_gone(rank_map.id, rank_map.world_rank(to)) {
                self.forward(rank_map, to, at, notice);
            } else if *notice != Notice::TimeoutPause || self.is_pause_notice_due(rank_map.id, to) {
                let (ack, sent) = (self.next_request_id(), Instant::now());
                let body = Body::Notice { ack, via: at, notice: notice.clone() };
                self.post(rank_map.world_rank(to), rank_map.id, body);
                let pending = PendingNotice {
                    rank_map: rank_map.clone(),
                    via: at,
                    to,
                    notice: notice.clone(),
                    sent,
                };
                self.pending_notices.insert(ack, pending);
            }
        }
    }

    /// Whether it is time to send `to` another notice of a pause. This limits the traffic on each
    /// edge of the tree, however many ranks have paused the timeouts.
    fn is_pause_notice_due(&mut self, group: GroupId, to: Rank) -> bool {
        let Some(record) = self.groups.get_mut(&group) else { return false };
        let is_due = record.pause_sent_at.get(&to).is_none_or(|last| last.elapsed() > RENEWAL);
        if is_due {
            record.pause_sent_at.insert(to, Instant::now());
        }
        is_due
    }
}
