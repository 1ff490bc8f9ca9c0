//! Notices that a call has failed, explains why, and says where a running call is.

mod diagnosis;
mod monitor;
mod observed;

pub use monitor::{Health, Monitor};
pub use observed::register;
