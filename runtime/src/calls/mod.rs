//! What a program passes to a communicator: calls, buffers, and the defaults for both.

mod buffer;
mod call;
mod defaults;
mod label;
mod routing;

pub use buffer::{Buffer, Element, View, Window, bytes_of};
pub use call::{Arguments, Call, Counts, Factor, Given, Operation, Subject};
pub use defaults::Defaults;
pub use label::Label;
pub use routing::Routing;
