//! Sends the operations for one peer, in batches.

use std::collections::VecDeque;
use std::mem::offset_of;
use std::sync::atomic::Ordering;

use hocket_plugins::net::Request;

use super::end::{End, Outcome, Regions, Span};
use super::header::{HEADER_WORDS, ITEM_WORDS, Item, Kind, MAX_ITEMS};
use crate::{RegionId, Ticket};

/// The most operations that wait to be sent, and the most gets that wait for their replies.
pub const CAPACITY: usize = 256;
/// The most batches that are on their way, each of which has its own header.
const BATCHES: usize = 4;
pub const WORDS: usize = BATCHES * HEADER_WORDS;

pub struct Outgoing {
    pub item: Item,
    pub payload: Option<Span>,
    /// What completes once the item and its payload have been sent.
    pub ticket: Option<Ticket>,
}

struct Send {
    span: Span,
    request: Option<Request>,
    ticket: Option<Ticket>,
    ends_batch: bool,
}

pub struct Outbox {
    pub end: Option<End>,
    queued: VecDeque<Outgoing>,
    /// The messages of the batches that are on their way. The first `begun` have requests.
    sends: VecDeque<Send>,
    begun: usize,
    /// The numbers of batches that have been made, and that have been sent.
    batches: [usize; 2],
}

impl Outbox {
    pub fn new() -> Self {
        // The peer's gets add their replies to the queue.
        let queued = VecDeque::with_capacity(2 * CAPACITY + 1);
        let sends = VecDeque::with_capacity(BATCHES * (1 + MAX_ITEMS));
        Self { end: None, queued, sends, begun: 0, batches: [0; 2] }
    }

    pub fn has_room(&self) -> bool {
        self.queued.len() < CAPACITY
    }

    pub fn is_empty(&self) -> bool {
        self.queued.is_empty() && self.sends.is_empty()
    }

    pub fn uses(&self, region: RegionId) -> bool {
        let waiting = self.queued.iter().filter_map(|it| it.payload);
        waiting.chain(self.sends.iter().map(|it| it.span)).any(|it| it.region == Some(region))
    }

    pub fn push(&mut self, outgoing: Outgoing) {
        self.queued.push_back(outgoing);
    }

    /// Returns whether anything happened.
    pub fn progress(&mut self, regions: &Regions, completed: &mut Vec<Ticket>) -> Outcome<bool> {
        let before = (self.batches, self.sends.len(), self.begun);
        let is_full = self.batches[0] - self.batches[1] == BATCHES;
        if self.begun == self.sends.len() && !self.queued.is_empty() && !is_full {
            self.make_batch(completed);
        }
        let Some(end) = &mut self.end else { return Ok(false) };
        while let Some(send) =
            self.sends.get_mut(self.begun).filter(|_| self.begun < end.most_requests())
        {
            send.request = end.begin(send.span, regions)?;
            if send.request.is_none() {
                break;
            }
            self.begun += 1;
        }
        while let Some(send) = self.sends.front_mut()
            && end.test(&mut send.request)?.is_some()
        {
            completed.extend(send.ticket);
            self.batches[1] += usize::from(send.ends_batch);
            self.sends.pop_front();
            self.begun -= 1;
        }
        Ok(before != (self.batches, self.sends.len(), self.begun))
    }

    fn make_batch(&mut self, completed: &mut Vec<Ticket>) {
        let Some(end) = &self.end else { return };
        let (first, count) =
            (self.batches[0] % BATCHES * HEADER_WORDS, self.queued.len().min(MAX_ITEMS));
        let send = |span, ticket| Send { span, request: None, ticket, ends_batch: false };
        self.sends.push_back(send(end.own_span(first, count * ITEM_WORDS), None));
        for (outgoing, at) in self.queued.drain(..count).zip((first..).step_by(ITEM_WORDS)) {
            let Outgoing { item, payload, ticket } = outgoing;
            let words: [u64; ITEM_WORDS] = bytemuck::cast(item);
            end.words[at..]
                .iter()
                .zip(words)
                .for_each(|(to, word)| to.store(word, Ordering::Relaxed));
            let value = || end.own_span(at + offset_of!(Item, value) / 8, 1);
            match payload.or((item.kind == Kind::StoreInGpu as u32).then(value)) {
                Some(span) => self.sends.push_back(send(span, ticket)),
                // The peer obeys items in order, so nothing can overtake this one any more.
                None => completed.extend(ticket),
            }
        }
        self.sends.back_mut().expect("a batch has a header").ends_batch = true;
        self.batches[0] += 1;
    }
}
