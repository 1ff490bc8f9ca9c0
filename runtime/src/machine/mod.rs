//! Describes the machine that a communicator runs on, either from a topology that the user gives or
//! by detecting the hardware.

mod detected;
mod local;
mod nics;
mod placement;
mod sysfs;

pub use detected::Cards;
pub use local::{gpu_card, load_topology};
pub use nics::Neighbours;
pub use placement::{Placement, configured_site};
pub use sysfs::Sysfs;
