//! What set-up produces for a rank, and what all other parts of a communicator share.

mod call_log;
mod channels;
mod division;
mod inputs;
mod paths;
mod shared;
mod survey;
mod suspension;
mod ways;
mod windows;
mod workspace;

pub use call_log::CallLog;
pub use inputs::Inputs;
pub use shared::Resources;
pub use survey::check_ranks_on_host;
pub use suspension::{MemoryUse, Suspension};
pub use windows::Windows;
