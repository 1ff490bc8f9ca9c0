//! What a user can configure about the networks.

mod verbs;

use std::net::IpAddr;

use hocket_plan::NameFilter;

pub use verbs::{Pkey, VerbsConfig};

/// The settings of all the networks. Each network reads the ones that apply to it.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The only address that an endpoint may listen on. It is loopback for a local job.
    pub address: IpAddr,
    /// The NICs that may be used, as a [`NameFilter`]. An empty filter allows all of them.
    pub devices: String,
    /// The index of the RoCE GID to use. By default, the port's most suitable GID is chosen.
    pub gid_index: Option<u8>,
    /// The verbs traffic class.
    pub traffic_class: u8,
    /// The verbs service level.
    pub service_level: u8,
    /// The remaining settings for InfiniBand and RoCE.
    pub verbs: VerbsConfig,
    /// The libfabric provider to use. By default, the first that drives an RDMA NIC is chosen.
    pub provider: Option<String>,
    /// The net plugins to try, each as in `NCCL_NET_PLUGIN`. An empty name stands for the default.
    pub plugins: Vec<String>,
    /// The RMA plugins to try, each as in `NCCL_RMA_PLUGIN`.
    pub rma_plugins: Vec<String>,
    /// The name that a plugin's network must have.
    pub plugin_network: Option<String>,
    /// Whether each connection also gets a [queue for the GPU](crate::GpuQueue).
    pub has_gpu_queues: bool,
}

impl Settings {
    /// The default settings for a rank that listens on `address`.
    pub fn new(address: IpAddr) -> Self {
        Self {
            address,
            devices: String::new(),
            gid_index: None,
            traffic_class: 0,
            service_level: 0,
            verbs: VerbsConfig::default(),
            provider: None,
            plugins: Vec::new(),
            rma_plugins: Vec::new(),
            plugin_network: None,
            has_gpu_queues: false,
        }
    }

    /// Whether the settings allow this InfiniBand or RoCE device, or this port of it.
    pub(crate) fn allows_verbs_on(&self, device: &str, port: Option<u8>) -> bool {
        [&self.devices, &self.verbs.nics].iter().all(|list| NameFilter(list).allows(device, port))
    }
}
