//! Finds the *route* between two ranks: the links that their data takes, without passing through
//! any other rank.
//!
//! Routes are not stored. Each is found by a search that visits only the switches between the two
//! ranks, and no other GPUs or NICs.

use hocket_plan::Rank;
use itertools::{Itertools, chain};
use rustc_hash::FxHashMap;

use crate::graph::Graph;
use crate::{DeviceId, LinkId, LinkKind, Topology};

/// One link of a route.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hop {
    /// The link.
    pub link: LinkId,
    /// The fraction of the route's traffic that the link carries. It is above 0 and at most 1.
    pub share: f64,
}

pub(crate) type Usable = fn(LinkKind) -> bool;

pub(crate) const NETWORK: Usable = |kind| kind == LinkKind::Network;

impl Topology {
    /// Returns the links that carry a transfer, or `None` if another rank would have to forward it.
    ///
    /// Inside a domain, a route uses NVLink or xGMI if it can, and otherwise PCIe. Between domains,
    /// it uses the two ranks' own [NICs](Self::nics). The traffic is divided among all paths with
    /// the fewest links, in proportion to their bandwidth. Each link is listed once, after the
    /// links that feed it.
    pub fn route(&self, from: Rank, to: Rank) -> Option<Vec<Hop>> {
        if from == to {
            return Some(Vec::new());
        }
        let locally = |from: DeviceId, to: DeviceId| {
            split_traffic(&self.graph, &[from], &[to], LinkKind::is_gpu_fabric)
                .or_else(|| split_traffic(&self.graph, &[from], &[to], LinkKind::carries_memory))
        };
        if !self.domains().separates(from, to) {
            return locally(from.into(), to.into());
        }
        let across = split_traffic(&self.graph, &self.ports(from), &self.ports(to), NETWORK)?;
        let (mut outbound, mut inbound) = (Vec::new(), Vec::new());
        for &Hop { link, share } in &across {
            let link = &self[link];
            let scaled = |hop: Hop| Hop { share: hop.share * share, ..hop };
            if self[link.from].kind.is_nic() {
                outbound.push(locally(from.into(), link.from)?.into_iter().map(scaled).collect());
            }
            if self[link.to].kind.is_nic() {
                inbound.push(locally(link.to, to.into())?.into_iter().map(scaled).collect());
            }
        }
        // The paths branch out from the sender and converge at the receiver. The receiver's paths
        // are merged in reverse, so that each link stays after the links that feed it.
        let outbound = merge(outbound.into_iter().flat_map(Vec::into_iter));
        let inbound = merge(inbound.into_iter().flat_map(Vec::into_iter).rev());
        Some(chain!(outbound, across, inbound.into_iter().rev()).collect())
    }

    /// The microseconds that the first byte takes along a route, on average over its paths.
    pub fn latency_us(&self, route: &[Hop]) -> f64 {
        route.iter().map(|hop| self[hop.link].latency.as_secs_f64() * 1e6 * hop.share).sum()
    }

    /// Whether `from` can send to `to` without another rank forwarding the data.
    pub fn is_linked(&self, from: Rank, to: Rank) -> bool {
        self.route(from, to).is_some()
    }

    /// Returns the devices through which a rank reaches the network: its NICs, and its GPU, which
    /// may have network links of its own.
    pub(crate) fn ports(&self, rank: Rank) -> Vec<DeviceId> {
        chain!([rank.into()], self.nics(rank).iter().copied()).collect()
    }
}

fn merge(hops: impl Iterator<Item = Hop>) -> Vec<Hop> {
    let mut merged: Vec<Hop> = Vec::new();
    for hop in hops {
        match merged.iter_mut().find(|known| known.link == hop.link) {
            Some(known) => known.share = (known.share + hop.share).min(1.0),
            None => merged.push(hop),
        }
    }
    merged
}

/// What a search knows about a device that it has reached.
#[derive(Clone, Copy)]
struct Reached {
    depth: u32,
    /// The total bandwidth of the shortest paths to the device, as if they shared no link.
    width: f64,
    /// The fraction of the traffic that passes through the device.
    share: f64,
}

/// Divides one unit of traffic among the shortest paths from any source to any sink.
fn split_traffic(
    graph: &Graph,
    sources: &[DeviceId],
    sinks: &[DeviceId],
    usable: Usable,
) -> Option<Vec<Hop>> {
    let link = |id: LinkId| &graph.links[id.index()];
    let start = Reached { depth: 0, width: f64::INFINITY, share: 0.0 };
    let mut reached: FxHashMap<_, _> = sources.iter().map(|&source| (source, start)).collect();
    let final_links = sinks.iter().flat_map(|sink| &graph.entering[sink.index()]);
    let final_links = final_links.filter(|&&id| usable(link(id).kind));
    let width = |id, from: &Reached| from.width.min(link(id).bandwidth.0 as f64);

    // The links that lead one level deeper, each with the bandwidth of the paths through it.
    let mut inner = Vec::new();
    let (mut frontier, mut depth) = (sources.to_vec(), 0);
    let last = loop {
        let arrives = |&id: &LinkId| Some((id, width(id, reached.get(&link(id).from)?)));
        let last = final_links.clone().filter_map(arrives).collect_vec();
        if !last.is_empty() {
            break last;
        }
        if frontier.is_empty() {
            return None;
        }
        depth += 1;
        for device in std::mem::take(&mut frontier) {
            let from = reached[&device];
            for &id in graph.onward[device.index()].iter().filter(|&&id| usable(link(id).kind)) {
                let to = reached.entry(link(id).to).or_insert_with(|| {
                    frontier.push(link(id).to);
                    Reached { depth, width: 0.0, share: 0.0 }
                });
                if to.depth == depth {
                    to.width += width(id, &from);
                    inner.push((id, width(id, &from)));
                }
            }
        }
    };

    let end = Reached { depth, width: last.iter().map(|(_, width)| width).sum(), share: 1.0 };
    let mut hops = Vec::new();
    for (id, width) in chain!(inner, last).rev() {
        let to = if sinks.contains(&link(id).to) { end } else { reached[&link(id).to] };
        if to.share > 0.0 {
            let share = (to.share * width / to.width).min(1.0);
            reached.entry(link(id).from).and_modify(|from| from.share += share);
            hops.push(Hop { link: id, share });
        }
    }
    hops.reverse();
    Some(hops)
}
