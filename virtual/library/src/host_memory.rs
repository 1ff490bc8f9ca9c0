//! Pinned memory of the host, which the machine accesses as well as the program.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use hocket_virtual_protocol::{
    Code, DEVICE_ADDRESSES, FileRange, MACHINE_VARIABLE, MemoryRequest, Request,
};
use memmap2::MmapRaw;

use crate::arguments::{Out, set};
use crate::session::call;

/// By address: the length, and for memory that this library allocated, its mapping.
type Pinned = BTreeMap<u64, (u64, Option<MmapRaw>)>;

fn pinned() -> MutexGuard<'static, Pinned> {
    static PINNED: Mutex<Pinned> = Mutex::new(BTreeMap::new());
    PINNED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Whether an address is in ordinary memory of the host, which the machine cannot reach.
pub fn is_pageable(address: u64) -> bool {
    let is_pinned = || {
        pinned()
            .range(..=address)
            .next_back()
            .is_some_and(|(start, (bytes, _))| address - start < *bytes)
    };
    !DEVICE_ADDRESSES.contains(&address) && !is_pinned()
}

/// Makes a file beside the machine's socket, and maps it.
fn map_new_file(bytes: u64) -> std::io::Result<(PathBuf, MmapRaw)> {
    static FILES: AtomicU64 = AtomicU64::new(0);
    let name = format!("memory-{}-{}", std::process::id(), FILES.fetch_add(1, Ordering::Relaxed));
    let path =
        PathBuf::from(std::env::var_os(MACHINE_VARIABLE).unwrap_or_default()).with_file_name(name);
    let file = File::create_new(&path)?;
    file.set_len(bytes.max(1))?;
    Ok((path, MmapRaw::map_raw(&file)?))
}

/// The part of a file that is mapped at an address, if other processes can map it too.
fn shared_file_at(address: u64) -> Option<FileRange> {
    std::fs::read_to_string("/proc/self/maps").ok()?.lines().find_map(|line| {
        let [range, rights, offset, device, inode] =
            line.split_whitespace().take(5).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (start, end) =
            range.split_once('-').and_then(|(start, end)| hex(start).zip(hex(end)))?;
        ((start..end).contains(&address) && rights.ends_with('s')).then_some(())?;
        Some(FileRange {
            device: device.into(),
            inode: inode.parse().ok()?,
            offset: hex(offset)? + address - start,
        })
    })
}

export!(
    fn cuMemHostAlloc(start: Out<u64>, bytes: u64, _flags: u32) {
        let (file, mapping) =
            map_new_file(bytes).map_err(|error| Code::OutOfMemory.because(error.to_string()))?;
        let address = mapping.as_ptr() as u64;
        let outcome = call(Request::Memory(MemoryRequest::AllocateHost {
            address,
            bytes,
            file: file.clone(),
        }));
        std::fs::remove_file(file).ok();
        outcome?;
        pinned().insert(address, (bytes, Some(mapping)));
        set(start, address)
    }

    fn cuMemFreeHost(address: u64) {
        call(Request::Memory(MemoryRequest::FreeHost { address }))
            .map(|_| _ = pinned().remove(&address))
    }

    fn cuMemHostRegister_v2(address: u64, bytes: u64, _flags: u32) {
        call(Request::Memory(MemoryRequest::RegisterHost {
            address,
            bytes,
            file: shared_file_at(address),
        }))?;
        pinned().insert(address, (bytes, None));
        Ok(())
    }

    fn cuMemHostGetDevicePointer_v2(result: Out<u64>, address: u64, _flags: u32) {
        let is_pinned = pinned()
            .range(..=address)
            .next_back()
            .is_some_and(|(start, it)| address < start + it.0);
        Code::InvalidValue.unless(is_pinned, "the memory is not pinned")?;
        set(result, address)
    }

    fn cuMemHostUnregister(address: u64) {
        call(Request::Memory(MemoryRequest::UnregisterHost { address }))
            .map(|_| _ = pinned().remove(&address))
    }
);
