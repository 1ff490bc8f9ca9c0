//! The verbs network, for InfiniBand and RoCE. It loads libibverbs at run time.
//!
//! There is one reliable connection to each peer. The endpoint promises no order among writes,
//! because adaptive routing can reorder them and firmware may enable it without being asked. Puts
//! use PCIe's relaxed ordering and stores do not, so a store cannot overtake a put that has
//! completed.
//!
//! This code has run only on Soft-RoCE with host memory. It has never run on a real NIC, on
//! InfiniBand, or with GPU memory.

mod connect_info;
mod endpoint;
mod error;
mod faults;
mod gid;
mod gpu_link;
mod link;
mod memory;
mod port;
mod retransmission;
#[cfg(test)]
mod tests;

use crate::Network;

/// The network that uses InfiniBand or RoCE through libibverbs.
pub const VERBS: Network = Network {
    is_rdma: true,
    needs_receiver: false,
    is_collective: false,
    is_usual: true,
    remedy: "see `ibv_devinfo`; choose with --nic and --gid-index, and raise `ulimit -l`",
    devices: port::devices,
    open: |device, settings| {
        let port = port::Port::open(device, settings)?;
        let mlx5 = settings.has_gpu_queues.then(|| gpu_link::Mlx5::of(&port)).transpose()?;
        Ok(Box::new(endpoint::Verbs::new(port)?.with_gpu_queues(mlx5)))
    },
};

/// For fuzzing: whether the bytes decode to connection info from which a path can be derived.
#[cfg(feature = "fuzzing")]
pub fn read_verbs_connect_info(bytes: &[u8]) -> bool {
    connect_info::ConnectInfo::decode(bytes)
        .is_some_and(|connect_info| connect_info.port_info.path_to(&connect_info.port_info).is_ok())
}
