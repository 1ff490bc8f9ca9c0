//! One end of a plugin's connection, with the memory that is registered for it.

use std::os::fd::{AsFd, OwnedFd};

use hocket_plugins::net::{Connection, Device, Message, Net, Registration, Request};
use rustc_hash::FxHashMap;

use crate::RegionId;
use crate::pages::Words;

pub type Outcome<T> = Result<T, String>;

/// A region, as each connection registers it.
pub struct Memory {
    pub address: u64,
    pub bytes: u64,
    /// `Some` for GPU memory, which may have a dma-buf.
    pub gpu: Option<Option<OwnedFd>>,
}

#[derive(Default)]
pub struct Regions(pub FxHashMap<RegionId, Memory>);

/// Bytes in a region, or else among an end's own words.
#[derive(Clone, Copy)]
pub struct Span {
    pub region: Option<RegionId>,
    pub address: u64,
    pub bytes: u32,
}

impl Regions {
    /// Checks that `bytes` bytes at `offset` are inside a region.
    pub fn span(&self, region: RegionId, offset: u64, bytes: u64) -> Outcome<Span> {
        let fits = |it: &&Memory| bytes <= 1 << 30 && offset.saturating_add(bytes) <= it.bytes;
        let memory = self.0.get(&region).filter(fits);
        let memory = memory.ok_or("an access is outside the registered memory")?;
        Ok(Span { region: Some(region), address: memory.address + offset, bytes: bytes as u32 })
    }

    /// The same for bytes at an address.
    pub fn span_at(&self, region: RegionId, address: u64, bytes: u32) -> Outcome<Span> {
        let start = self.0.get(&region).map_or(0, |memory| memory.address);
        self.span(region, address.wrapping_sub(start), bytes.into())
    }
}

pub struct End {
    net: &'static Net,
    device: &'static Device,
    connection: Connection,
    is_sending: bool,
    registrations: FxHashMap<Option<RegionId>, Registration>,
    /// Room for headers.
    pub words: Words,
}

impl End {
    pub fn new(
        (net, device): (&'static Net, &'static Device),
        connection: Connection,
        is_sending: bool,
        words: Words,
    ) -> Self {
        Self { net, device, connection, is_sending, registrations: Default::default(), words }
    }

    pub fn own_span(&self, first_word: usize, words: usize) -> Span {
        let address = self.words[first_word..][..words].as_ptr() as u64;
        Span { region: None, address, bytes: 8 * words as u32 }
    }

    pub fn most_requests(&self) -> usize {
        self.net.most_requests()
    }

    /// Registers memory, unless that has been done.
    pub fn registration(
        &mut self,
        region: Option<RegionId>,
        regions: &Regions,
    ) -> Outcome<Registration> {
        if let Some(&known) = self.registrations.get(&region) {
            return Ok(known);
        }
        let (address, bytes) = (self.words.as_ptr() as u64, size_of_val(&*self.words) as u64);
        let own = Memory { address, bytes, gpu: None };
        let memory = region.map_or(Some(&own), |id| regions.0.get(&id));
        let Memory { address, bytes, gpu } = memory.ok_or("a region has been deregistered")?;
        let gpu = gpu.as_ref().map(|file| file.as_ref().map(AsFd::as_fd));
        // SAFETY: the connection is open, and memory is forgotten here before it goes.
        let made =
            unsafe { self.net.register((self.device, self.connection), (*address, *bytes), gpu) }?;
        self.registrations.insert(region, made);
        Ok(made)
    }

    /// Begins to send or to receive, unless the plugin has no room for that now.
    pub fn begin(&mut self, span: Span, regions: &Regions) -> Outcome<Option<Request>> {
        let registration = self.registration(span.region, regions)?;
        let message = Message { address: span.address, bytes: span.bytes, registration };
        // SAFETY: the connection is open, and the span is inside the registered memory.
        unsafe {
            match self.is_sending {
                true => self.net.send(self.connection, message),
                false => self.net.receive(self.connection, message),
            }
        }
    }

    /// Returns the length of a request's message once it has ended, and then takes the request.
    pub fn test(&self, request: &mut Option<Request>) -> Outcome<Option<u32>> {
        let Some(begun) = request.take() else { return Ok(None) };
        // SAFETY: this end is open, and a request that has ended or failed is not put back.
        let bytes = unsafe { self.net.test(begun) }?;
        *request = bytes.is_none().then_some(begun);
        Ok(bytes)
    }

    /// No request may be using the region.
    pub fn forget(&mut self, region: RegionId) {
        if let Some(registration) = self.registrations.remove(&Some(region)) {
            // SAFETY: the connection is open, and the registration is its own.
            unsafe { self.net.deregister(self.connection, registration) };
        }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        // SAFETY: the connection is open, and its requests go with it.
        unsafe {
            self.registrations.values().for_each(|&it| self.net.deregister(self.connection, it));
            self.net.close(self.connection, self.is_sending);
        }
    }
}
