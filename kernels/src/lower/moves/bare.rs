//! Reads and writes bare places, choosing the kind of access that each unit's [`Width`] calls for.

use super::layout::{Unit, Width};
use super::{ragged, shifting};
use crate::ir::Val;
use crate::lower::block::ThreadBlock;

/// The address of a bare place, and the cache policy for its whole vectors if it has one.
#[derive(Clone, Copy)]
pub struct Place<'a> {
    pub address: Val<'a>,
    pub policy: Option<Val<'a>>,
}

/// Issues the loads for the units of a place. If the units need shifting, the results are not their
/// data until [`shifting::finish_read`] has run.
pub fn read<'a>(block: ThreadBlock<'_, 'a>, place: Place<'a>, units: &[Unit<'a>]) -> Vec<Val<'a>> {
    let Place { address, policy } = place;
    let read = |unit: &Unit<'a>| match (unit.width, block.backend.cache_policies().zip(policy)) {
        (Width::Whole(bytes), Some((cache, policy))) => {
            cache.load_with(policy, unit.offset.within(address), bytes, unit.is_read)
        }
        (Width::Whole(bytes), None) => {
            block.backend.load(unit.offset.within(address), bytes, unit.is_read)
        }
        _ if shifting::is_needed(block, unit) => shifting::start_read(block, address, unit),
        _ => ragged::read(block, address, unit),
    };
    units.iter().map(read).collect()
}

/// Writes units to a place with any alignment.
pub fn write<'a>(
    block: ThreadBlock<'_, 'a>,
    place: Place<'a>,
    units: &[Unit<'a>],
    data: &[Val<'a>],
) {
    let is_vector = |unit: &&Unit<'a>| shifting::is_needed(block, unit) && unit.width.bytes() == 16;
    let count = units.iter().take_while(is_vector).count();
    let ((vectors, others), (vector_data, other_data)) =
        (units.split_at(count), data.split_at(count));
    if let Some(first) = vectors.first() {
        block.ir.if_else(
            shifting::skew(place.address, first).is(0),
            || write_unshifted(block, place, vectors, vector_data),
            || shifting::write(block, place.address, vectors, vector_data),
        );
    }
    write_unshifted(block, place, others, other_data);
}

/// Writes units without shifting them. A unit of [`Width::Shifted`] must be aligned in the place.
pub fn write_unshifted<'a>(
    block: ThreadBlock<'_, 'a>,
    place: Place<'a>,
    units: &[Unit<'a>],
    data: &[Val<'a>],
) {
    for (unit, &data) in units.iter().zip(data) {
        let (address, bytes) = (|| unit.offset.within(place.address), unit.width.bytes());
        match (unit.width, block.backend.cache_policies().zip(place.policy)) {
            (Width::Ragged(_), _) => ragged::write(block, place.address, unit, data),
            (_, Some((cache, policy))) => {
                cache.store_with(policy, address(), data, bytes, unit.has_data)
            }
            (_, None) => block.backend.store(address(), data, bytes, unit.has_data),
        }
    }
}
