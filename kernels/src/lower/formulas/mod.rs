//! Runs the moves that are not plain: those that apply a formula, or whose places are not dense.
//!
//! A slice is cut into rows, and a row into *spans* of 256 elements. A warp works on a span, and
//! each of its threads on a *unit* of 8 elements. The warps that share a row are a *team*. A move
//! that has no use for rows is cut into short rows all the same.
//!
//! | Module | What it is for |
//! | --- | --- |
//! | `rows` | Dividing rows among teams, and reducing along them |
//! | `evaluation` | Computing the nodes of the formula for one span |
//! | `accesses` | Reading and writing the units of one place |
//! | `warp` | Running code in all threads of a warp, which the CPU does one after another |

mod accesses;
mod evaluation;
mod rows;
mod warp;

pub use rows::FormulaMover;
