//! The environment variables that choose transports, NICs and addresses.

use std::path::PathBuf;
use std::time::Duration;

use hocket_engine::{Config, Distance, NetworkConfig, Pkey, Transport, UniqueId};
use hocket_status::{NCCL_ADDRESS, parse_address};

use crate::failure::{Outcome, invalid};
use crate::variables::{bit, flag, number, parsed, text};

/// The name prefixes of NCCL's networks and network plugins, each with the corresponding transport
/// in Hocket.
const NETWORKS: [(&str, Transport); 6] = [
    ("socket", Transport::Tcp),
    ("ib", Transport::Verbs),
    ("gib", Transport::Verbs),
    ("libfabric", Transport::Libfabric),
    ("aws libfabric", Transport::Libfabric),
    ("ofi", Transport::Libfabric),
];

/// Where NCCL looks for a PCIe tree if `NCCL_TOPO_FILE` is not set.
const USUAL_TREE: &str = "/var/run/nvidia-topologyd/virtualTopology.xml";

/// Applies the variables to `config`. `named` is the `netName` in the communicator's config, which
/// `NCCL_NET` overrides.
pub fn apply_variables(config: &mut Config, named: Option<String>) {
    let peer_level = level("NCCL_P2P_LEVEL");
    config.peer_memory = bit("NCCL_P2P_DISABLE") != Some(true) && peer_level.is_some();
    config.peer_distance = peer_level.unwrap_or_default();
    let usual_tree = || Some(PathBuf::from(USUAL_TREE)).filter(|path| path.exists());
    config.pcie_tree = text("NCCL_TOPO_FILE").map(PathBuf::from).or_else(usual_tree);
    config.peer_memory_between_hosts = flag("NCCL_MNNVL_ENABLE").unwrap_or(true);
    config.shared_memory = bit("NCCL_SHM_DISABLE") != Some(true);
    config.nvls = flag("NCCL_NVLS_ENABLE").unwrap_or(config.nvls);

    let address = || parsed("NCCL_RAS_ADDR", |it| parse_address(it).ok()).unwrap_or(NCCL_ADDRESS);
    config.status = flag("NCCL_RAS_ENABLE").unwrap_or(true).then(address);

    let network = &mut config.network;
    (network.interface, network.is_ipv6) = interface();
    (network.plugins, network.rma_plugins) =
        (plugins("NCCL_NET_PLUGIN"), plugins("NCCL_RMA_PLUGIN"));
    network.gdaki = flag("HOCKET_GDAKI").unwrap_or(false);
    let nic_level = level("NCCL_NET_GDR_LEVEL");
    (network.is_staged, network.direct_distance) =
        (nic_level.is_none(), nic_level.unwrap_or_default());
    let variable = text("NCCL_NET").map(|name| ("NCCL_NET", name));
    if let Some((setting, name)) = variable.or(named.map(|name| ("netName", name))) {
        let only = NETWORKS.iter().find(|(start, _)| name.to_lowercase().starts_with(start));
        // NCCL's own networks come last, so a plugin can have any other name.
        let is_built_in = ["socket", "ib"].iter().any(|it| name.eq_ignore_ascii_case(it));
        let is_allowed =
            |it| Some(it) == only.map(|it| it.1) || it == Transport::Plugin && !is_built_in;
        network.avoided.extend(Transport::usual().filter(|&it| !is_allowed(it)));
        network.plugin_network = Some(name.clone());
        network.avoided_by.push(format!("{setting}={name}"));
    }
    if flag("NCCL_IB_DISABLE") == Some(true) {
        network.avoided.push(Transport::Verbs);
        network.avoided_by.push("NCCL_IB_DISABLE".into());
        network.verbs.through_libfabric = false;
    }
    apply_to_verbs(network);
}

/// The plugins that a variable lists, where an empty name stands for the default one.
pub fn plugins(variable: &'static str) -> Vec<String> {
    let Some(list) = text(variable) else { return vec![String::new()] };
    let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
    names.filter(|name| !name.eq_ignore_ascii_case("none")).map(Into::into).collect()
}

/// The list of interfaces in `NCCL_SOCKET_IFNAME`, and whether `NCCL_SOCKET_FAMILY` requires IPv6
/// or IPv4.
pub fn interface() -> (Option<String>, Option<bool>) {
    (text("NCCL_SOCKET_IFNAME"), is_ipv6("NCCL_SOCKET_FAMILY"))
}

/// If `NCCL_COMM_ID` gives the address at which rank 0 listens, returns the unique id that every
/// rank derives from that address.
pub fn fixed_id() -> Outcome<Option<UniqueId>> {
    let Some(root) = text("NCCL_COMM_ID") else { return Ok(None) };
    // NCCL sleeps one step longer before each retry, and gives up after the last retry. Hocket
    // waits for the same total time.
    let tries = number("NCCL_SOCKET_RETRY_CNT", |tries| u32::try_from(tries).ok()).unwrap_or(34);
    let step = Duration::from_millis(number("NCCL_SOCKET_RETRY_SLEEP_MSEC", Some).unwrap_or(100));
    let timeout = step.saturating_mul(tries).saturating_mul(tries.saturating_add(1)) / 2;
    let secret = text("HOCKET_SECRET").unwrap_or_default();
    let id = UniqueId::fixed(&root, &secret, Some(timeout));
    id.map(Some).or_else(|why| invalid(format!("NCCL_COMM_ID {why}")))
}

fn apply_to_verbs(network: &mut NetworkConfig) {
    let byte = |name| number(name, |number| u8::try_from(number).ok());
    let saturated = |name| number(name, |number| Some(u8::try_from(number).unwrap_or(u8::MAX)));
    network.gid_index = byte("NCCL_IB_GID_INDEX");
    network.traffic_class = byte("NCCL_IB_TC").unwrap_or(network.traffic_class);
    let level = number("NCCL_IB_SL", |level| (level < 16).then_some(level as u8));
    network.service_level = level.unwrap_or(network.service_level);

    let verbs = &mut network.verbs;
    verbs.relaxed_ordering = flag("NCCL_IB_PCI_RELAXED_ORDERING").unwrap_or(verbs.relaxed_ordering);
    verbs.keeps_order = flag("HOCKET_IB_ORDERED").unwrap_or(verbs.keeps_order);
    verbs.queue_pairs = saturated("NCCL_IB_QPS_PER_CONNECTION").unwrap_or(verbs.queue_pairs);
    verbs.nics = text("NCCL_IB_HCA").unwrap_or_default();
    verbs.ack_timeout = saturated("NCCL_IB_TIMEOUT").unwrap_or(verbs.ack_timeout);
    verbs.retries = saturated("NCCL_IB_RETRY_CNT").unwrap_or(verbs.retries);
    let by_value = number("NCCL_IB_PKEY_VALUE", |key| key.try_into().ok().map(Pkey::Value));
    let by_index = number("NCCL_IB_PKEY", |index| index.try_into().ok().map(Pkey::Index));
    verbs.pkey = by_value.or(by_index).unwrap_or(verbs.pkey);
    let version = number("NCCL_IB_ROCE_VERSION_NUM", |it| matches!(it, 1 | 2).then_some(it));
    verbs.prefers_roce_v1 = version == Some(1);
    // An address family alone is treated as the range of all its addresses. If a range is given
    // too, the range must belong to that family.
    let family = is_ipv6("NCCL_IB_ADDR_FAMILY");
    let is_of_family = |range: &str| family.is_none_or(|is_ipv6| range.contains(':') == is_ipv6);
    let range = parsed("NCCL_IB_ADDR_RANGE", |it| it.parse().ok().filter(|_| is_of_family(it)));
    verbs.addresses = range.or_else(|| if family? { "::/0" } else { "0.0.0.0/0" }.parse().ok());
}

fn is_ipv6(name: &str) -> Option<bool> {
    parsed(name, |family| match family {
        "AF_INET" => Some(false),
        "AF_INET6" => Some(true),
        _ => None,
    })
}

/// Reads a variable such as `NCCL_P2P_LEVEL`, which gives the greatest distance at which a feature
/// is used. Returns `None` for the lowest level, which turns the feature off.
fn level(name: &str) -> Option<Distance> {
    let level = parsed(name, |level| match (level, level.parse::<u32>()) {
        ("LOC", _) | (_, Ok(0)) => Some(None),
        ("NVL" | "NVB" | "C2C", _) => Some(Some(Distance::Nvlink)),
        ("PIX", _) | (_, Ok(1)) => Some(Some(Distance::Switch)),
        ("PXB" | "P2C" | "PXN", _) | (_, Ok(2)) => Some(Some(Distance::Switches)),
        ("PHB", _) | (_, Ok(3)) => Some(Some(Distance::Cpu)),
        ("SYS", _) | (_, Ok(4..)) => Some(Some(Distance::System)),
        _ => None,
    });
    level.unwrap_or(Some(Distance::System))
}
