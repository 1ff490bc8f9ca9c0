//! Multicast objects, and the order in which a program has to set one up: create it, add every GPU,
//! and only then bind memory to it or map it. A call that comes too early blocks.

use std::cell::RefCell;
use std::rc::Rc;

use hocket_virtual_protocol::{Code, GpuId, Handle};

use super::answer::{Answer, Result};
use super::shared::{Object, ObjectKind, Shared};
use super::virtual_memory::{VirtualMemory, check_granular, check_handle_types};
use crate::hardware::Fault;
use crate::model::{Alias, Binding, Charge, Contents, Multicast, Place};

fn multicast(memory: &VirtualMemory, handle: Handle) -> Result<&RefCell<Multicast>> {
    match &memory.object(handle)?.kind {
        ObjectKind::Multicast(object) => Ok(object),
        ObjectKind::Memory(_) => {
            Err(Code::InvalidValue.because("the handle is not a multicast object"))
        }
    }
}

fn check_support(shared: &Shared, gpu: GpuId) -> Result<()> {
    Code::NotSupported
        .unless(shared.world.hardware.gpu(gpu).has_multicast, "the GPU has no multicast")
}

/// `owner` is any GPU of the process.
pub fn create(
    memory: &mut VirtualMemory,
    shared: &Shared,
    owner: GpuId,
    gpus: u32,
    bytes: u64,
    handle_types: u32,
) -> Result {
    check_support(shared, owner)?;
    check_granular(&[bytes])?;
    check_handle_types(shared, owner, handle_types)?;
    Code::InvalidValue
        .unless(gpus > 1 && bytes > 0, "a multicast object has memory on at least two GPUs")?;
    let object = Multicast {
        bytes,
        wanted_gpus: gpus as usize,
        gpus: Vec::new(),
        bindings: Vec::new(),
        slot: None,
    };
    let kind = ObjectKind::Multicast(Rc::new(object.into()));
    memory.add(Object { kind, handle_types, owner }.into())
}

pub fn add_gpu(memory: &VirtualMemory, shared: &Shared, object: Handle, gpu: GpuId) -> Result {
    let (mut object, hardware) = (multicast(memory, object)?.borrow_mut(), &shared.world.hardware);
    check_support(shared, gpu)?;
    let has_room = object.gpus.len() < object.wanted_gpus && !object.gpus.contains(&gpu);
    Code::InvalidValue.unless(has_room, "each of the object's GPUs is added once")?;
    let is_connected =
        |&other: &GpuId| hardware.has_peer_path(gpu, other) && hardware.has_nvlink(gpu, other);
    Code::InvalidDevice
        .unless(object.gpus.iter().all(is_connected), "the GPUs are not on one switch")?;
    object.gpus.push(gpu);
    object.gpus.sort();
    Answer::DONE
}

pub fn bind(
    memory: &VirtualMemory,
    shared: &Shared,
    handle: Handle,
    offset: u64,
    address: u64,
    bytes: u64,
) -> Result {
    let mut object = multicast(memory, handle)?.borrow_mut();
    check_granular(&[offset, address, bytes])?;
    let (start, _, bound) = memory.mapped_at(address)?;
    let ObjectKind::Memory(allocation) = &bound.kind else {
        return Err(Code::InvalidValue.because("only memory can be bound"));
    };
    let fits = |offset: u64, size: u64| offset.checked_add(bytes).is_some_and(|end| end <= size);
    Code::InvalidValue.unless(
        fits(offset, object.bytes) && fits(address - start, allocation.bytes),
        "the binding must fit in the object and in the memory",
    )?;
    let is_shareable = memory.object(handle)?.handle_types == 0 || bound.handle_types != 0;
    Code::InvalidValue.unless(is_shareable, "a shareable object takes only shareable memory")?;
    if object.gpus.len() < object.wanted_gpus {
        return Ok(Answer::Later);
    }
    let gpu = bound.owner;
    Code::InvalidValue.unless(object.gpus.contains(&gpu), "the memory's GPU has not been added")?;
    let overlaps =
        |it: &Binding| it.gpu == gpu && it.offset < offset + bytes && offset < it.offset + it.bytes;
    Code::InvalidValue
        .unless(!object.bindings.iter().any(overlaps), "the GPU has already bound memory there")?;
    if object.slot.is_none() && !shared.world.hardware.has(Fault::FailedMulticastBind) {
        object.slot = Charge::take(&shared.multicast_slots, 1);
    }
    Code::OutOfMemory.unless(object.slot.is_some(), "the switch has no free slot")?;
    let place = Place {
        allocation: allocation.clone(),
        contents: Contents::Own,
        offset: address - start,
        alias: Alias::MULTICAST,
    };
    object.bindings.push(Binding { gpu, offset, bytes, place });
    Answer::DONE
}

pub fn unbind(
    memory: &VirtualMemory,
    object: Handle,
    gpu: GpuId,
    offset: u64,
    bytes: u64,
) -> Result {
    let bindings = &mut multicast(memory, object)?.borrow_mut().bindings;
    let at = bindings.iter().position(|it| (it.gpu, it.offset, it.bytes) == (gpu, offset, bytes));
    bindings.remove(
        at.ok_or_else(|| Code::InvalidValue.because("only a whole binding can be undone"))?,
    );
    Answer::DONE
}
