//! Communication between two ranks: sends and receives, and the one-sided puts and signals.

mod list;
mod one_sided;
mod transfers;

pub use one_sided::{OneSided, Signal, Signals};
pub use transfers::{TransferLauncher, Transfers};
