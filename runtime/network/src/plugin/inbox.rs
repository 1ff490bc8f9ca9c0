//! Obeys the items that one peer sends.
//!
//! Payloads are received straight into their regions, and several at once. A store is made only
//! when all payloads before it have arrived.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};

use hocket_plugins::net::Request;

use super::end::{End, Outcome, Regions, Span};
use super::header::{HEADER_WORDS, ITEM_WORDS, Item, Kind, MAX_ITEMS};
use super::outbox::{CAPACITY, Outbox, Outgoing};
use crate::{RegionId, Ticket};

#[derive(Clone, Copy)]
enum Step {
    Header,
    /// Receives a payload, which may complete one of this rank's gets.
    Payload(Span, Option<Ticket>),
    Store(Span, u64),
    StoreInGpu(Span),
    Goodbye,
}

pub struct Inbox {
    pub end: Option<End>,
    /// What is left to do, in order. The first `begun` have their requests, if they need any.
    steps: VecDeque<(Step, Option<Request>)>,
    begun: usize,
    /// This rank's gets whose replies have not been announced yet.
    pub gets: VecDeque<(Span, Ticket)>,
    /// Whether the peer has said goodbye, so that everything has arrived.
    pub has_ended: bool,
}

impl Inbox {
    pub fn new() -> Self {
        let mut steps = VecDeque::with_capacity(1 + MAX_ITEMS);
        steps.push_back((Step::Header, None));
        Self {
            end: None,
            steps,
            begun: 0,
            gets: VecDeque::with_capacity(CAPACITY),
            has_ended: false,
        }
    }

    pub fn uses(&self, region: RegionId) -> bool {
        let spans = self.steps.iter().filter_map(|(step, _)| match *step {
            Step::Payload(span, _) | Step::Store(span, _) | Step::StoreInGpu(span) => Some(span),
            Step::Header | Step::Goodbye => None,
        });
        spans.chain(self.gets.iter().map(|it| it.0)).any(|it| it.region == Some(region))
    }

    /// Returns whether anything happened. Replies go to `outbox`, unless that has said goodbye.
    pub fn progress(
        &mut self,
        regions: &Regions,
        mut outbox: Option<&mut Outbox>,
        completed: &mut Vec<Ticket>,
    ) -> Outcome<bool> {
        let mut has_moved = false;
        loop {
            self.begin_steps(regions)?;
            let (Some(end), Some((step, request))) = (&self.end, self.steps.front_mut()) else {
                return Ok(has_moved);
            };
            let (step, needs_request) = (*step, !matches!(step, Step::Store(..) | Step::Goodbye));
            let arrived = if needs_request { end.test(request)? } else { Some(0) };
            let Some(bytes) = arrived else { return Ok(has_moved) };
            self.steps.pop_front();
            (self.begun, has_moved) = (self.begun - 1, true);
            match step {
                Step::Header => {
                    return self.read_header(bytes, regions, outbox.take()).map(|()| true);
                }
                Step::Payload(_, ticket) => completed.extend(ticket),
                Step::Store(Span { address, .. }, value) => {
                    // SAFETY: the word is aligned, and its region stays while a step uses it.
                    unsafe { AtomicU64::from_ptr(address as *mut u64) }
                        .store(value, Ordering::Release)
                }
                Step::StoreInGpu(_) => {}
                Step::Goodbye => self.has_ended = true,
            }
        }
    }

    fn begin_steps(&mut self, regions: &Regions) -> Outcome<()> {
        let Some(end) = &mut self.end else { return Ok(()) };
        while let Some((step, request)) =
            self.steps.get_mut(self.begun).filter(|_| self.begun < end.most_requests())
        {
            let span = match *step {
                Step::Header => Some(end.own_span(0, HEADER_WORDS)),
                Step::StoreInGpu(_) if self.begun > 0 => break,
                Step::Payload(span, _) | Step::StoreInGpu(span) => Some(span),
                Step::Store(..) | Step::Goodbye => None,
            };
            *request = span.map(|span| end.begin(span, regions)).transpose()?.flatten();
            if span.is_some() && request.is_none() {
                break;
            }
            self.begun += 1;
        }
        Ok(())
    }

    fn read_header(
        &mut self,
        bytes: u32,
        regions: &Regions,
        mut outbox: Option<&mut Outbox>,
    ) -> Outcome<()> {
        let words = &self.end.as_ref().expect("it has received the header").words;
        for words in
            words[..HEADER_WORDS].chunks(ITEM_WORDS).take(bytes as usize / size_of::<Item>())
        {
            let words: [u64; ITEM_WORDS] =
                std::array::from_fn(|at| words[at].load(Ordering::Relaxed));
            let item: Item = bytemuck::cast(words);
            let span = |bytes| regions.span(RegionId(item.region), item.offset, bytes);
            let word = |is_on_gpu| {
                let is_right =
                    |_: &Span| regions.0[&RegionId(item.region)].gpu.is_some() == is_on_gpu;
                let found =
                    Some(span(8)?).filter(|it| item.offset.is_multiple_of(8) && is_right(it));
                found.ok_or(String::from("a store is misaligned, or is for another kind of memory"))
            };
            let step = match Kind::from_repr(item.kind).ok_or("a header is damaged")? {
                Kind::Put => Step::Payload(span(item.bytes)?, None),
                Kind::Get => {
                    let (item, payload) =
                        (Item { kind: Kind::Reply as u32, ..item }, span(item.bytes)?);
                    let reply = Outgoing { item, payload: Some(payload), ticket: None };
                    if let Some(outbox) = &mut outbox {
                        outbox.push(reply);
                    }
                    continue;
                }
                Kind::Reply => {
                    let (span, ticket) = self.gets.pop_front().ok_or("a reply has no get")?;
                    Step::Payload(span, Some(ticket))
                }
                Kind::Store => Step::Store(word(false)?, item.value),
                Kind::StoreInGpu => Step::StoreInGpu(word(true)?),
                Kind::Goodbye => {
                    self.steps.push_back((Step::Goodbye, None));
                    return Ok(());
                }
            };
            self.steps.push_back((step, None));
        }
        self.steps.push_back((Step::Header, None));
        Ok(())
    }
}
