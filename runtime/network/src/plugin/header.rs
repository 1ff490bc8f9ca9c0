//! The message that announces a batch of operations.
//!
//! A connection carries a header, then one message for each of its items that has a *payload*, and
//! then the next header.

use bytemuck::{Pod, Zeroable};

pub const MAX_ITEMS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u32)]
pub enum Kind {
    /// The payload goes into the region.
    Put,
    /// The receiver is to send a `Reply` with bytes of the region.
    Get,
    /// The payload is for the receiver's oldest get.
    Reply,
    /// The receiver writes the item's value to host memory.
    Store,
    /// The value also follows as a payload, because only the NIC can write it to GPU memory.
    StoreInGpu,
    /// Nothing follows. The receiver says the same, and then no receive is left waiting, which some
    /// plugins need in order to close a connection.
    Goodbye,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Item {
    /// A [`Kind`].
    pub kind: u32,
    pub region: u32,
    pub offset: u64,
    pub bytes: u64,
    pub value: u64,
}

pub const ITEM_WORDS: usize = size_of::<Item>() / 8;
pub const HEADER_WORDS: usize = MAX_ITEMS * ITEM_WORDS;
