//! Registers memory with the network. A window stays registered until it is dropped, and a plain
//! buffer is registered only for the duration of one call.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard, Weak};

use hocket_bootstrap::Group;
use hocket_network::{Key, Placement, Region, RegionId};

use super::Gin;
use super::gpu_rings::GpuRings;
use super::lease::Lease;
use super::proxy::{Proxy, Shared};
use super::send_buffers::{SendBuffers, holds};
use crate::device::{Memory, RankDevice};
use crate::error::{Error, Result};
use crate::team::agree;

/// The region ids of a call's plain input and output buffers. Window numbers never get this high.
const BORROWED: [RegionId; 2] = [RegionId(u32::MAX - 1), RegionId(u32::MAX)];
/// The region id of the first send buffer. Window numbers do not get this high either.
const FIRST_SEND_BUFFER: u32 = 1 << 31;

fn region<'a>(
    id: RegionId,
    memory: &Memory,
    exported: &'a Option<(u32, Option<OwnedFd>)>,
) -> Region<'a> {
    let placement = exported.as_ref().map_or(Placement::Host, |(device, dma_buf)| Placement::Gpu {
        device: *device,
        dma_buf: dma_buf.as_ref().map(AsFd::as_fd),
    });
    Region { id, address: memory.address, bytes: memory.bytes, placement }
}

impl Gin {
    /// Registers `memory` as region `number`, and exchanges the remote keys, so that every rank can
    /// access every other rank's copy. All ranks must call this together.
    ///
    /// `lease` is a weak reference to the region's owner. Once the owner has been dropped,
    /// [`Self::deregister_dropped`] deregisters the region.
    pub fn register(
        &self,
        group: &Group,
        device: &RankDevice,
        number: u32,
        memory: &Memory,
        lease: Option<Weak<()>>,
    ) -> Result<()> {
        let exported = self.is_direct.then(|| device.export_to_nic(memory)).flatten();
        self.share(group, number, memory, exported, lease)?;
        let list = |rings: &GpuRings| rings.list(&self.proxies, device, RegionId(number));
        let listed = self.gpu_rings.as_ref().map(list);
        listed.map_or(Ok(()), |own| agree(group, "list a region for its kernels", own).map(drop))
    }

    /// Does the same as [`Self::register`] for host memory, whatever the rank's device is.
    pub fn register_in_host(
        &self,
        group: &Group,
        number: u32,
        memory: &Memory,
        lease: Weak<()>,
    ) -> Result<()> {
        self.share(group, number, memory, None, Some(lease))
    }

    fn share(
        &self,
        group: &Group,
        number: u32,
        memory: &Memory,
        exported: Option<(u32, Option<OwnedFd>)>,
        lease: Option<Weak<()>>,
    ) -> Result<()> {
        if self.network.is_collective {
            let region = region(RegionId(number), memory, &exported);
            // SAFETY: the caller holds the memory.
            let check = |mut it: MutexGuard<Proxy>| unsafe { it.endpoint.try_register(region) };
            let own = self.proxies.each().try_for_each(check).map_err(Error::from);
            agree(group, "register memory with its NIC", own)?;
        }
        let own = self.register_here(RegionId(number), memory, exported);
        self.leases().extend(lease.map(|owner| Lease::new(number, memory, owner)));
        let keys = agree(group, "register memory with its NIC", own)?;
        for (context, mut proxy) in self.proxies.each().enumerate() {
            proxy.regions.last_mut().expect("it was pushed").keys =
                keys.iter().map(|own| own[context]).collect();
        }
        Ok(())
    }

    /// Registers memory with this rank's endpoints, and returns its key on each. `exported` is what
    /// [`crate::device::Device::export_to_nic`] has returned for the memory.
    fn register_here(
        &self,
        id: RegionId,
        memory: &Memory,
        exported: Option<(u32, Option<OwnedFd>)>,
    ) -> Result<Vec<Key>> {
        let region = region(id, memory, &exported);
        let register = |mut proxy: MutexGuard<Proxy>| {
            proxy.regions.push(Shared { id, memory: memory.clone(), keys: Vec::new() });
            // SAFETY: the proxy keeps the memory alive for as long as the memory is registered.
            Ok(unsafe { proxy.endpoint.register(region) }?)
        };
        self.proxies.each().map(register).collect()
    }

    fn leases(&self) -> MutexGuard<'_, Vec<Lease>> {
        self.leases.lock().expect("nothing panics under it")
    }

    pub fn send_buffers(&self) -> &Arc<SendBuffers> {
        &self.send_buffers
    }

    /// Whether the NICs can read these addresses, because they lie in a window or in a send buffer.
    pub fn can_send_from(&self, device: &RankDevice, addresses: Range<u64>) -> bool {
        let is_registered = || {
            let is_current =
                |it: &Lease| it.owner.strong_count() > 0 && holds(&it.addresses, &addresses);
            self.leases().iter().any(is_current)
        };
        self.is_direct
            && (is_registered() || self.register_send_buffer(device, &addresses).is_some())
    }

    fn register_send_buffer(&self, device: &RankDevice, wanted: &Range<u64>) -> Option<()> {
        // A call must neither allocate pinned memory to list a region, nor wait for other ranks.
        (self.gpu_rings.is_none() && !self.network.is_collective).then_some(())?;
        let (Range { start, end }, owner) = self.send_buffers.first_use(wanted)?;
        let start = start / 8 * 8;
        let memory = Memory::new(start, end.checked_next_multiple_of(8)? - start, Arc::new(()));
        // Only a GPU's own memory has a dma-buf. The pages of managed memory, for example, can
        // move.
        let exported = device.export_to_nic(&memory);
        exported.as_ref().is_none_or(|(_, dma_buf)| dma_buf.is_some()).then_some(())?;
        let number = FIRST_SEND_BUFFER + self.send_buffer_count.fetch_add(1, Relaxed);
        match self.register_here(RegionId(number), &memory, exported) {
            Ok(_) => {
                tracing::info!(bytes = memory.bytes, "the NICs send from a registered buffer");
                self.leases().push(Lease::new(number, &memory, owner));
                Some(())
            }
            Err(why) => {
                tracing::info!("sends from a registered buffer are staged: {why}");
                self.deregister(number);
                None
            }
        }
    }

    /// Deregisters the regions whose owners have been dropped, unless a call is running.
    pub fn deregister_dropped(&self, device: &RankDevice) {
        let (mut leases, is_dropped) =
            (self.leases(), |lease: &Lease| lease.owner.strong_count() == 0);
        if leases.iter().any(is_dropped) && device.is_idle() {
            leases
                .extract_if(.., |it| is_dropped(it))
                .for_each(|lease| self.deregister(lease.number));
        }
    }

    pub fn deregister(&self, number: u32) {
        self.gpu_rings.iter().for_each(|rings| rings.unlist(RegionId(number)));
        for mut proxy in self.proxies.each() {
            proxy.endpoint.deregister(RegionId(number));
            proxy.regions.retain(|region| region.id != RegionId(number));
        }
    }

    /// Registers two buffers while `call` runs, so that they can be the local side of this rank's
    /// puts and gets. Each buffer is given as an address and a length. Only TCP registers memory
    /// quickly enough to do this for every call.
    ///
    /// # Safety
    /// Both buffers must be host memory that stays valid until this function returns.
    pub unsafe fn borrowing(
        &self,
        buffers: [(u64, u64); 2],
        call: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let regions = || {
            BORROWED
                .into_iter()
                .zip(buffers)
                .filter(|&(_, (address, bytes))| address != 0 && bytes > 0)
        };
        let borrow = |(id, (address, bytes))| {
            let memory = Memory::new(address, bytes, self.memory.owner.clone());
            self.register_here(id, &memory, None).map(drop)
        };
        let outcome = regions().try_for_each(borrow).and_then(|()| call());
        regions().for_each(|(id, _)| self.deregister(id.0));
        outcome
    }
}
