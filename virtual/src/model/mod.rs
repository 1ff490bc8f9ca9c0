//! PTX's memory model, as a checker that watches one execution.
//!
//! Two accesses to the same byte *conflict* if at least one is a write. A conflict is a *data race*
//! unless the accesses are morally strong with each other, or one is causally ordered before the
//! other. These are the terms of the chapter "Memory Consistency Model" of the PTX ISA.
//!
//! The checker keeps two kinds of state:
//!
//! - Each thread has a [`View`], which says which earlier accesses are ordered before the thread's
//!   next one. Barriers, fences and strong accesses pass views between threads (`block_order`).
//! - Each 16 bytes of memory have a *cell*, which remembers the last write and the reads since
//!   then. A new access is compared with those (`cell`).
//!
//! Strong accesses do not race, but they need not be seen at once. A cell therefore also remembers
//! the values that recent strong writes replaced, and a strong load may return one of them.
//!
//! # Two rules beyond the ISA
//!
//! Unless it is *strict*, the checker accepts two orderings that GPUs provide but that the ISA's
//! axioms do not state. NCCL's own kernels rely on both.
//!
//! 1. The boundary between two operations of a stream acts as a fence with system scope.
//! 2. A write does not race with an access that had *finished* before the writing thread read a
//!    flag. A read has finished once its block has passed a barrier, and any access has finished
//!    once a fence has released it. The flag itself may be written and read with relaxed accesses.

mod address_space;
mod allocation;
mod block_order;
mod cell;
mod checker;
mod contents;
mod event;
mod stamp;
mod view;

pub use address_space::{AddressSpace, Binding, Mapping, Multicast, Place, Target};
pub use allocation::{Allocation, Charge, Home, UNINITIALISED};
pub use block_order::{AsyncKnowledge, BlockOrder, SequentialFences};
pub use cell::Delay;
pub use checker::{Access, Checker};
pub use contents::{Contents, word_of};
pub use event::{Alias, Event, Message, Operation, Origin, Site, SourceMap};
pub use stamp::{OperationId, Time, TimelineId, Unit};
pub use view::{Completion, Level, View};
