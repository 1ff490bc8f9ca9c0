//! Fills the table of counts of an uneven call, and reads it in that call's kernel.
//!
//! | Module | What it is for |
//! | --- | --- |
//! | `kernel` | The counts kernel, which fills the table |
//! | `table` | Reading the table |
//!
//! [`hocket_plan::abi::CountsLayout`] describes the table.

mod kernel;
mod table;

pub use kernel::emit;
pub use table::CountTable;
