//! An endpoint for networks whose *rails* are not joined. There, a NIC reaches only the NICs that
//! have the same position in their hosts.
//!
//! A rank receives on its own NIC. It sends through whichever NIC of its host is on the receiver's
//! rail, so two ranks on different rails have one connection for each direction.

use std::collections::BTreeMap;
use std::net::TcpStream;

use hocket_plan::Rank;

use crate::{Endpoint, Error, Key, Operation, Properties, Region, RegionId, Result, Ticket};

/// An endpoint on each rail, which together act as one. They must not need a stream to connect.
pub struct RailLocal {
    endpoints: BTreeMap<usize, Box<dyn Endpoint>>,
    own: usize,
    /// The rail on which each rank receives.
    rails: Vec<usize>,
}

impl RailLocal {
    /// Opens an endpoint on each of `rails`, which has the rail of every rank. `own` is this
    /// rank's.
    pub fn open(
        own: usize,
        rails: Vec<usize>,
        open: impl Fn(usize) -> Result<Box<dyn Endpoint>>,
    ) -> Result<Self> {
        let mut endpoints = BTreeMap::new();
        for &rail in &rails {
            if let std::collections::btree_map::Entry::Vacant(entry) = endpoints.entry(rail) {
                entry.insert(open(rail)?);
            }
        }
        Ok(Self { endpoints, own, rails })
    }

    fn on(&mut self, rail: usize) -> &mut dyn Endpoint {
        &mut **self.endpoints.get_mut(&rail).expect("every rank's rail has an endpoint")
    }

    /// The rails that carry anything between this rank and a peer. Both list them in one order.
    fn shared_with(&self, peer: Rank) -> Vec<usize> {
        let mut rails = vec![self.own, self.rails[peer.index()]];
        rails.sort_unstable();
        rails.dedup();
        rails
    }
}

impl Endpoint for RailLocal {
    fn properties(&self) -> Properties {
        self.endpoints[&self.own].properties()
    }

    unsafe fn register(&mut self, region: Region) -> Result<Key> {
        let mut keys = BTreeMap::new();
        for (&rail, endpoint) in &mut self.endpoints {
            // SAFETY: the caller's promise.
            keys.insert(rail, unsafe { endpoint.register(region) }?);
        }
        Ok(keys[&self.own])
    }

    fn deregister(&mut self, region: RegionId) {
        self.endpoints.values_mut().for_each(|endpoint| endpoint.deregister(region));
    }

    fn invite(&mut self, peer: Rank) -> Result<Vec<u8>> {
        let invitations = self.shared_with(peer).into_iter().map(|rail| self.on(rail).invite(peer));
        let invitations: Vec<_> = invitations.collect::<Result<_>>()?;
        Ok(postcard::to_extend(&invitations, Vec::new()).expect("bytes can be encoded"))
    }

    fn connect(&mut self, peer: Rank, connect_info: &[u8], _: Option<TcpStream>) -> Result<()> {
        let invitations: Vec<Vec<u8>> = postcard::from_bytes(connect_info)
            .map_err(|_| Error::Peer(peer, "it does not keep to rails".into()))?;
        let mut both = self.shared_with(peer).into_iter().zip(invitations);
        both.try_for_each(|(rail, invitation)| self.on(rail).connect(peer, &invitation, None))
    }

    fn post(&mut self, operation: Operation) -> Result<bool> {
        self.on(self.rails[operation.peer.index()]).post(operation)
    }

    fn progress(&mut self, completed: &mut Vec<Ticket>) -> Result<bool> {
        self.endpoints.values_mut().try_fold(false, |any, it| Ok(any | it.progress(completed)?))
    }

    fn is_drained(&self, peer: Rank) -> bool {
        self.endpoints[&self.own].is_drained(peer)
    }

    fn deliver(&mut self) {
        self.endpoints.values_mut().for_each(|endpoint| endpoint.deliver());
    }

    fn abandon(&mut self) {
        self.endpoints.values_mut().for_each(|endpoint| endpoint.abandon());
    }
}
