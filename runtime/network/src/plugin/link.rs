//! The two connections with one peer, one in each direction.

use std::cell::Cell;
use std::time::{Duration, Instant};

use hocket_plugins::net::{Device, Handle, Listener, Net};

use super::end::{End, Outcome, Regions};
use super::header::{HEADER_WORDS, Item, Kind};
use super::inbox::Inbox;
use super::outbox::{self, CAPACITY, Outbox, Outgoing};
use crate::pages::Words;
use crate::{Action, Operation, RegionId, Ticket};

const LONGEST_SILENCE: Duration = Duration::from_secs(5);

pub struct Link {
    nic: (&'static Net, &'static Device),
    listener: Listener,
    /// The peer's handle. It is boxed because a plugin may remember its address.
    handle: Option<Box<Handle>>,
    inbox: Inbox,
    outbox: Outbox,
    has_said_goodbye: bool,
    /// Since when nothing has arrived, once the peer is known to have gone.
    silent_since: Cell<Option<Instant>>,
}

impl Link {
    pub fn listen(nic: (&'static Net, &'static Device)) -> Outcome<(Self, Handle)> {
        let ((listener, own), inbox, outbox) = (nic.0.listen(nic.1)?, Inbox::new(), Outbox::new());
        Ok((
            Self {
                nic,
                listener,
                handle: None,
                inbox,
                outbox,
                has_said_goodbye: false,
                silent_since: None.into(),
            },
            own,
        ))
    }

    /// The first attempt is made on this thread, which belongs to one communicator. AWS's plugin
    /// fails all connections that a thread has begun if one of them is closed while it is busy.
    pub fn connect(&mut self, handle: Handle) -> Outcome<()> {
        self.handle = Some(Box::new(handle));
        self.open_ends()
    }

    fn open_ends(&mut self) -> Outcome<()> {
        let (nic @ (net, device), Some(handle)) = (self.nic, &mut self.handle) else {
            return Ok(());
        };
        let end = |connection, is_sending, words| {
            let words = Words::new(words).map_err(|error| error.to_string());
            words.map(|words| End::new(nic, connection, is_sending, words))
        };
        if self.outbox.end.is_none() {
            // SAFETY: the peer's plugin has made the handle, and it has not connected yet.
            let made = unsafe { net.connect(device, handle) }?;
            self.outbox.end = made.map(|it| end(it, true, outbox::WORDS)).transpose()?;
        }
        if self.inbox.end.is_none() {
            // SAFETY: the listener is open until the link is dropped.
            let made = unsafe { net.accept(self.listener) }?;
            self.inbox.end = made.map(|it| end(it, false, HEADER_WORDS)).transpose()?;
        }
        Ok(())
    }

    /// Returns false if there is no room. What is for a peer that has gone completes at once.
    pub fn post(
        &mut self,
        Operation { key, offset, action, ticket, .. }: Operation,
        regions: &Regions,
        completed: &mut Vec<Ticket>,
    ) -> Outcome<bool> {
        if self.has_said_goodbye && !matches!(action, Action::Get { .. }) {
            completed.push(ticket);
            return Ok(true);
        }
        if !self.outbox.has_room() || self.inbox.gets.len() == CAPACITY {
            return Ok(false);
        }
        let item = |kind: Kind, bytes: u32, value| Item {
            kind: kind as u32,
            region: key.token as u32,
            offset,
            bytes: bytes.into(),
            value,
        };
        let (item, payload, ticket) = match action {
            Action::Put { region, address, bytes } => (
                item(Kind::Put, bytes, 0),
                Some(regions.span_at(region, address, bytes)?),
                Some(ticket),
            ),
            Action::Get { region, address, bytes } => {
                self.inbox.gets.push_back((regions.span_at(region, address, bytes)?, ticket));
                (item(Kind::Get, bytes, 0), None, None)
            }
            Action::Store(value) => {
                let kind = if key.base == 0 { Kind::Store } else { Kind::StoreInGpu };
                (item(kind, 8, value), None, Some(ticket))
            }
        };
        if !self.has_said_goodbye {
            self.outbox.push(Outgoing { item, payload, ticket });
        }
        Ok(true)
    }

    /// Returns whether anything happened.
    pub fn progress(&mut self, regions: &Regions, completed: &mut Vec<Ticket>) -> Outcome<bool> {
        self.open_ends()?;
        let replies = Some(&mut self.outbox).filter(|_| !self.has_said_goodbye);
        let has_received = self.inbox.progress(regions, replies, completed)?;
        if has_received {
            self.silent_since.set(None);
        }
        if self.inbox.has_ended {
            self.say_goodbye();
            if !self.inbox.gets.is_empty() {
                return Err("it has closed before a get has ended".into());
            }
        }
        Ok(self.outbox.progress(regions, completed)? || has_received)
    }

    pub fn say_goodbye(&mut self) {
        if !std::mem::replace(&mut self.has_said_goodbye, true) {
            let item = Item { kind: Kind::Goodbye as u32, ..Item::default() };
            self.outbox.push(Outgoing { item, payload: None, ticket: None });
        }
    }

    /// Whether nothing more can arrive from a peer that has gone. It may have given up before it
    /// could say goodbye.
    pub fn is_drained(&self) -> bool {
        let since = self.silent_since.get().unwrap_or_else(Instant::now);
        self.silent_since.set(Some(since));
        self.inbox.has_ended || self.handle.is_none() || since.elapsed() > LONGEST_SILENCE
    }

    /// Whether the link can be dropped without any loss.
    pub fn is_finished(&self) -> bool {
        self.inbox.has_ended && self.outbox.is_empty() || self.handle.is_none()
    }

    pub fn uses(&self, region: RegionId) -> bool {
        self.inbox.uses(region) || self.outbox.uses(region)
    }

    /// Ends that open later register the region when they first need it.
    pub fn register(&mut self, region: RegionId, regions: &Regions) -> Outcome<()> {
        let mut ends = self.inbox.end.iter_mut().chain(&mut self.outbox.end);
        ends.try_for_each(|end| end.registration(Some(region), regions).map(drop))
    }

    pub fn forget(&mut self, region: RegionId) {
        self.inbox.end.iter_mut().chain(&mut self.outbox.end).for_each(|end| end.forget(region));
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        (self.inbox.end, self.outbox.end) = (None, None);
        // SAFETY: the listener is open, and goes with the link.
        unsafe { self.nic.0.close_listener(self.listener) };
    }
}
