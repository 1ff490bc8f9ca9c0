//! Combines the hosts of one NVLink domain, such as the compute trays of a GB200 rack. NCCL writes
//! all these hosts to one XML file.

use std::num::NonZeroU16;

use itertools::Itertools;

use super::Host;
use super::host::NVSWITCH;
use crate::description::{Description, Links, Network, Nodes, Switches};
use crate::error::Result;
use crate::names::Names;

/// Describes the hosts as one topology. All their NVSwitches are treated as one switch, as they are
/// in NCCL.
pub(super) fn describe(hosts: &[Host], mut notes: Vec<String>) -> Result<Description> {
    let trays: Vec<Description> = hosts.iter().map(Host::describe).try_collect()?;
    let sharing = trays.iter().flat_map(|tray| &tray.notes).counts();
    for (number, tray) in trays.iter().enumerate() {
        for note in &tray.notes {
            match sharing[note] == trays.len() {
                true => notes.extend((number == 0).then(|| note.clone())),
                false => notes.push(format!("node{number}: {note}")),
            }
        }
    }
    let capability = trays.iter().map(|tray| tray.capability).min().flatten();
    let nodes = trays.into_iter().flat_map(|tray| tray.nodes).collect_vec();
    let description = match nodes.iter().all_equal_value() {
        Ok(node) => alike(node.clone(), nodes.len()),
        Err(_) => unlike(nodes, &mut notes),
    };
    Ok(Description { notes, capability, network: Some(Network::default()), ..description })
}

/// Describes the hosts of several domains. A host cannot see its network, which is assumed to have
/// a leaf switch for each rail, as most clusters of GPUs do.
pub(crate) fn describe_domains(domains: &[Vec<Host>]) -> Result<Description> {
    let (mut whole, mut capabilities) = (Description::of(Vec::new()), Vec::new());
    for (number, hosts) in domains.iter().enumerate() {
        let first = whole.nodes.len();
        for host in hosts {
            let Description { nodes, capability, .. } = host.describe()?;
            let names = format!("node{}", whole.nodes.len()).into();
            whole.nodes.extend(nodes.into_iter().next().map(|node| Nodes { names, ..node }));
            capabilities.push(capability);
        }
        let (switch, links) =
            share_switch(&mut whole.nodes[first..], &format!("{NVSWITCH}{number}"));
        whole.switches.extend(switch);
        whole.links.extend(links);
    }
    let capability = capabilities.into_iter().min().flatten();
    let fewest_nics = whole.nodes.iter().map(|node| node.nics.len() as u16).min();
    let rails = fewest_nics.and_then(NonZeroU16::new).unwrap_or(NonZeroU16::MIN);
    Ok(Description { capability, network: Some(Network { rails, ..Network::default() }), ..whole })
}

fn is_nvswitch(switch: &Switches) -> bool {
    switch.names == NVSWITCH.into()
}

/// Describes identical nodes as one group, so that an argument such as `FILE:4` can change their
/// number.
fn alike(mut node: Nodes, count: usize) -> Description {
    node.names = Names::numbered("node", count);
    for switch in node.switches.iter_mut().filter(|switch| count > 1 && is_nvswitch(switch)) {
        switch.shared_by = u16::try_from(count).ok().and_then(NonZeroU16::new);
    }
    Description::of(vec![node])
}

/// Describes nodes that differ. Only identical nodes can share a switch with `shared_by`, so the
/// NVSwitch is moved outside the nodes.
fn unlike(mut nodes: Vec<Nodes>, notes: &mut Vec<String>) -> Description {
    for (number, node) in nodes.iter_mut().enumerate() {
        node.names = format!("node{number}").into();
    }
    let outside = nodes.iter().filter(|node| !node.switches.iter().any(is_nvswitch));
    let outside = outside.map(|node| &node.names).join(", ");
    let (switch, links) = share_switch(&mut nodes, NVSWITCH);
    if switch.is_some() && !outside.is_empty() {
        notes.push(format!("No NVLink to the switch is given for {outside}."));
    }
    Description { switches: Vec::from_iter(switch), links, ..Description::of(nodes) }
}

/// Takes the NVSwitches out of the nodes. Returns one switch in their place, and the links to it.
fn share_switch(nodes: &mut [Nodes], name: &str) -> (Option<Switches>, Vec<Links>) {
    let (mut switches, mut links) = (Vec::new(), Vec::new());
    for node in nodes {
        switches.extend(node.switches.extract_if(.., |switch| is_nvswitch(switch)));
        for link in node.links.extract_if(.., |link| link.to == NVSWITCH.into()) {
            let from = format!("{}/{}", node.names, link.from).into();
            links.push(Links { from, to: name.into(), ..link });
        }
    }
    let least = switches.into_iter().min_by_key(|switch| switch.multicast);
    (least.map(|switch| Switches { names: name.into(), ..switch }), links)
}
