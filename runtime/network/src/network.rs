//! How the runtime finds the NICs of a network and opens endpoints on them.

use crate::endpoint::Endpoint;
use crate::error::Result;
use crate::settings::Settings;

/// Describes one kind of network, and opens its endpoints. The runtime knows nothing else about it.
#[derive(Clone, Copy)]
pub struct Network {
    /// Whether NICs move the data, in which case the data may be in GPU memory. Otherwise the proxy
    /// thread moves it.
    pub is_rdma: bool,
    /// Whether a write that has completed may still be waiting for the receiver's endpoint.
    pub needs_receiver: bool,
    /// Whether the endpoints of all ranks must [join](Endpoint::join) each other first, and then
    /// register every region together.
    pub is_collective: bool,
    /// Whether the runtime may choose this network when the user has not asked for it.
    pub is_usual: bool,
    /// Advice for the user, which is shown when this network fails.
    pub remedy: &'static str,
    /// Lists the names of the NICs that the settings allow, or says why there is none.
    pub devices: fn(&Settings) -> Result<Vec<String>>,
    /// Opens an endpoint on one of the NICs that `devices` listed.
    pub open: fn(&str, &Settings) -> Result<Box<dyn Endpoint>>,
}
