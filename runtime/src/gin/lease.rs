//! Ties the registration of memory with the network to the life of the memory's owner.

use std::ops::Range;
use std::sync::Weak;

use crate::device::Memory;

/// A region that stays registered for as long as its owner lives.
pub struct Lease {
    pub number: u32,
    pub addresses: Range<u64>,
    pub owner: Weak<()>,
}

impl Lease {
    pub fn new(number: u32, memory: &Memory, owner: Weak<()>) -> Self {
        Self { number, addresses: memory.address..memory.address + memory.bytes, owner }
    }
}
