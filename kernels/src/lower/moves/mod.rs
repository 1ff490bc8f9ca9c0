//! Moves data: reads the sources of each move, reduces them, and writes the destinations.
//!
//! A block's slice of a move is divided twice. It is cut into *segments*, each of which is moved by
//! one warp. The warp covers a segment in a few *passes*, and in each pass every thread moves one
//! *unit*, which is usually one vector.
//!
//! | Module | What it is for |
//! | --- | --- |
//! | `mover` | The entry to this module: chooses how to run a batch of moves |
//! | `segments` | Dividing segments among the warps |
//! | `layout` | Dividing a segment into units |
//! | `places` | Reading the sources of one move, and writing its destinations |
//! | `reduce`, `reduce_general` | Combining the sources |
//! | `flagged`, `bare` | Accessing the units of one place |
//! | `shifting`, `ragged`, `elements` | Accessing units that are misaligned or incomplete |
//! | `tma` | Copying with the Tensor Memory Accelerator instead of with threads |

mod bare;
mod elements;
mod flagged;
mod layout;
mod mover;
mod places;
mod ragged;
mod reduce;
mod reduce_general;
mod segments;
mod shifting;
mod tma;

pub use layout::{THREADS_IN_LINE, carries_flag};
pub use mover::Mover;
pub use tma::prepare as prepare_tma;
