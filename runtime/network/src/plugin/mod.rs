//! A network over one of NCCL's net plugins.
//!
//! A plugin has only sends and receives. So an endpoint sends its peer a *header* that lists some
//! operations, and the peer's endpoint then receives each put's data at the right place, sends the
//! data for each get, and makes each store. The data itself is never copied.

mod end;
mod header;
mod inbox;
mod link;
mod outbox;

use std::collections::BTreeMap;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use hocket_plan::Rank;
use hocket_plugins::Library;
use hocket_plugins::net::{Device, Handle, Net};

use crate::{
    Endpoint, Error, Key, Network, Operation, Placement, Properties, Region, RegionId, Result,
    Settings, Ticket,
};
use end::{Memory, Regions};
use link::Link;

/// The first of the net plugins in the settings that works.
pub const PLUGIN: Network = Network {
    is_rdma: true,
    needs_receiver: true,
    is_collective: false,
    is_usual: true,
    remedy: "see the plugin's own messages in the log, or do without the plugin",
    devices: |settings| Ok(names_of(&load(settings)?.devices)),
    open: |name, settings| {
        let net = load(settings)?;
        let device = net.devices.iter().find(|device| device.name == name);
        let nic =
            (net, device.ok_or_else(|| Error::Absent(format!("{} has no {name}", net.file)))?);
        let (regions, links, failure, completed, is_abandoned) = Default::default();
        Ok(Box::new(Plugin { nic, regions, links, failure, completed, is_abandoned }))
    },
};

/// How long an endpoint waits for its peers when it is dropped, or when a region is deregistered.
const LINGER: Duration = Duration::from_secs(2);

/// Whether `names` has a plugin of a `kind` such as `net`, or allows the default one and that is
/// installed.
pub fn expects_plugin(kind: &str, names: &[String]) -> bool {
    let is_installed =
        || !matches!(Library::open(kind, ""), Err(hocket_plugins::Error::Missing(_)));
    names.iter().any(|name| !name.is_empty() || is_installed())
}

/// Returns the first plugin that loads, or all the reasons why none does.
pub fn first_plugin<P>(
    names: &[String],
    load: impl Fn(&str) -> std::result::Result<P, hocket_plugins::Error>,
) -> Result<P> {
    let mut causes = Vec::new();
    for name in names {
        match load(name) {
            Ok(plugin) => return Ok(plugin),
            Err(error) => causes.push(error.to_string()),
        }
    }
    let none = || "no plugin is named".into();
    Err(Error::Absent(if causes.is_empty() { none() } else { causes.join(", and ") }))
}

/// A plugin may list a NIC several times.
pub fn names_of(devices: &[Device]) -> Vec<String> {
    let mut seen = std::collections::HashSet::new();
    devices.iter().map(|it| it.name.clone()).filter(|name| seen.insert(name.clone())).collect()
}

fn load(settings: &Settings) -> Result<&'static Net> {
    let traffic_class = Some(settings.traffic_class).filter(|&it| it > 0);
    let network = settings.plugin_network.as_deref();
    first_plugin(&settings.plugins, |name| {
        Net::load(&Library::open("net", name)?, network, traffic_class)
    })
}

struct Plugin {
    nic: (&'static Net, &'static Device),
    regions: Regions,
    links: BTreeMap<Rank, Link>,
    /// The first failure of a link, which has then been dropped.
    failure: Option<Error>,
    /// What has completed outside a call of `progress`.
    completed: Vec<Ticket>,
    is_abandoned: bool,
}

impl Plugin {
    fn error(&self, peer: Rank, why: String) -> Error {
        Error::Peer(peer, format!("in {}, {why}", self.nic.0.file))
    }

    fn drive(&mut self) -> bool {
        let (mut has_moved, mut failed) = (false, None);
        self.links.retain(|&peer, link| {
            let outcome = link.progress(&self.regions, &mut self.completed);
            outcome.map(|it| has_moved |= it).map_err(|why| failed = Some((peer, why))).is_ok()
        });
        self.failure = self.failure.take().or(failed.map(|(peer, why)| self.error(peer, why)));
        has_moved
    }

    fn linger(&mut self, is_busy: impl Fn(&Link) -> bool) {
        let start = Instant::now();
        while !self.is_abandoned && self.links.values().any(&is_busy) && start.elapsed() < LINGER {
            if !self.drive() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

impl Endpoint for Plugin {
    fn properties(&self) -> Properties {
        let (net, device) = self.nic;
        let description = format!("{} of the plugin {}", device.name, net.name);
        Properties { description, is_ordered: false, copied_bytes: 0, needs_stream: false }
    }

    unsafe fn register(&mut self, Region { id, address, bytes, placement }: Region) -> Result<Key> {
        let gpu = match placement {
            Placement::Host => None,
            Placement::Gpu { .. } if !self.nic.1.reaches_gpus => {
                return Err(Error::Absent(format!(
                    "{} does not reach GPU memory",
                    self.nic.0.file
                )));
            }
            // Later connections have to register the region too.
            Placement::Gpu { dma_buf, .. } => {
                let copy = dma_buf.map(|file| file.try_clone_to_owned()).transpose();
                Some(copy.map_err(|why| Error::System(format!("cannot keep a dma-buf: {why}")))?)
            }
        };
        let key = Key { base: gpu.is_some().into(), token: id.0.into() };
        self.regions.0.insert(id, Memory { address, bytes, gpu });
        let mut register =
            || self.links.values_mut().try_for_each(|it| it.register(id, &self.regions));
        self.nic.0.check_length(bytes).and_then(|()| register()).map(|()| key).map_err(|why| {
            self.deregister(id);
            Error::System(format!("in {}, {why}", self.nic.0.file))
        })
    }

    /// A plugin cannot cancel a request. So a link that does not finish with the region is closed.
    fn deregister(&mut self, region: RegionId) {
        self.linger(|link| link.uses(region));
        while let Some((&peer, _)) = self.links.iter().find(|(_, link)| link.uses(region)) {
            self.links.remove(&peer);
            let error = self.error(peer, "memory was deregistered during a transfer".into());
            self.failure.get_or_insert(error);
        }
        self.links.values_mut().for_each(|link| link.forget(region));
        self.regions.0.remove(&region);
    }

    fn invite(&mut self, peer: Rank) -> Result<Vec<u8>> {
        let (link, handle) = Link::listen(self.nic).map_err(|why| self.error(peer, why))?;
        self.links.insert(peer, link);
        Ok([&handle.0, self.nic.0.name.as_bytes()].concat())
    }

    fn connect(&mut self, peer: Rank, connect_info: &[u8], _: Option<TcpStream>) -> Result<()> {
        let own = self.nic.0.name.as_bytes();
        let outcome = match (self.links.get_mut(&peer), connect_info.split_first_chunk()) {
            (Some(link), Some((&handle, name))) if name == own => link.connect(Handle(handle)),
            _ => Err("the peer has another plugin".into()),
        };
        outcome.map_err(|why| self.error(peer, why))
    }

    fn post(&mut self, operation: Operation) -> Result<bool> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let link = self.links.get_mut(&operation.peer).ok_or("there is no connection".into());
        let outcome = link.and_then(|it| it.post(operation, &self.regions, &mut self.completed));
        outcome.map_err(|why| self.error(operation.peer, why))
    }

    fn progress(&mut self, completed: &mut Vec<Ticket>) -> Result<bool> {
        let has_moved = self.drive() || !self.completed.is_empty();
        completed.append(&mut self.completed);
        self.failure.clone().map_or(Ok(has_moved), Err)
    }

    fn is_drained(&self, peer: Rank) -> bool {
        self.links.get(&peer).is_none_or(Link::is_drained)
    }

    fn deliver(&mut self) {
        self.links.values_mut().for_each(Link::say_goodbye);
        self.linger(|link| !link.is_finished());
        for (peer, _) in self.links.iter().filter(|it| !self.is_abandoned && !it.1.is_finished()) {
            tracing::warn!("rank {peer} has not confirmed that it has received everything");
        }
        self.is_abandoned = true;
    }

    fn abandon(&mut self) {
        self.is_abandoned = true;
    }
}

impl Drop for Plugin {
    fn drop(&mut self) {
        self.deliver();
    }
}
