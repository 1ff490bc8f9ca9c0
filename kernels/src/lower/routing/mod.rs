//! Makes the tables of a routing, and reads them in the kernels of routed programs.
//!
//! | Module | What it is for |
//! | --- | --- |
//! | `kernel` | The routing kernel, which makes the tables |
//! | `masks` | Finding the tokens that a place holds in a block's slice |
//! | `tables` | Reading the tables |
//!
//! [`hocket_plan::abi::RoutingLayout`] describes the tables.

mod kernel;
mod masks;
mod tables;

pub use kernel::emit;
pub use masks::{SliceTokens, own_columns, token_step};
pub use tables::{check_room, count_ones};
