//! Starts a call that has been prepared, as a kernel or on the copy engines.

mod barrier;
mod collective;
mod copy_engine;
mod kernel;
mod lane_times;
mod timeline;
mod watchdog;

pub use collective::Launcher;
pub use kernel::launch_kernel;
pub use lane_times::{LaneTimer, LaneTimers, LaneTimes};
pub use timeline::{Activity, Span, Timeline};
