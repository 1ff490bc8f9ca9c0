//! Registers memory with the NIC, and explains why that failed if it does.

use std::os::fd::AsRawFd;
use std::sync::Arc;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::memory_region::{MemoryRegion, RegisterMemoryRegionErrorKind};
use sideway::ibverbs::protection_domain::ProtectionDomain;

use super::error::root_cause;
use crate::{Action, Error, Placement, Region, Result};

/// The access rights of a region that peers use.
pub fn shared_access() -> AccessFlags {
    AccessFlags::LocalWrite | AccessFlags::RemoteWrite | AccessFlags::RemoteRead
}

/// A region that is registered twice. Puts use the registration with PCIe's relaxed ordering, and
/// all else uses the strict one. A strict write never overtakes an earlier write of either kind, so
/// a signal still arrives after its data.
pub struct Registration {
    strict: Arc<MemoryRegion>,
    relaxed: Arc<MemoryRegion>,
}

impl Registration {
    /// Both registrations are strict if relaxed ordering is not wanted, or the driver refuses it.
    ///
    /// # Safety
    /// The memory must outlive the result.
    pub unsafe fn new(
        domain: &Arc<ProtectionDomain>,
        region: Region,
        is_relaxed: bool,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        let with = |access| unsafe { register(domain, region, access) };
        let strict = with(shared_access())?;
        let relaxed = is_relaxed.then(|| with(shared_access() | AccessFlags::RelaxedOrdering).ok());
        Ok(Self { relaxed: relaxed.flatten().unwrap_or(strict.clone()), strict })
    }

    /// Both remote keys in one word, which [`remote_key`] takes apart.
    pub fn token(&self) -> u64 {
        u64::from(self.relaxed.rkey()) << 32 | u64::from(self.strict.rkey())
    }

    /// Both local keys, in the same form.
    pub fn local_token(&self) -> u64 {
        u64::from(self.relaxed.lkey()) << 32 | u64::from(self.strict.lkey())
    }

    pub fn local_key(&self, action: Action) -> u32 {
        if is_relaxed(action) { &self.relaxed } else { &self.strict }.lkey()
    }
}

pub fn remote_key(token: u64, action: Action) -> u32 {
    (if is_relaxed(action) { token >> 32 } else { token }) as u32
}

fn is_relaxed(action: Action) -> bool {
    matches!(action, Action::Put { .. })
}

/// Registers a region. The NIC then addresses its bytes by their virtual addresses in this process.
///
/// # Safety
/// The memory must outlive the result.
pub unsafe fn register(
    domain: &Arc<ProtectionDomain>,
    region: Region,
    access: AccessFlags,
) -> Result<Arc<MemoryRegion>> {
    let Region { address, bytes, placement, .. } = region;
    let mut as_dma_buf = "it has no dma-buf".to_string();
    if let Placement::Gpu { dma_buf: Some(file), .. } = placement {
        let in_page = address % rustix::param::page_size() as u64;
        // SAFETY: the caller keeps the memory valid, and the dma-buf starts at its first page.
        match unsafe {
            domain.reg_dmabuf_mr(in_page, bytes as usize, address, file.as_raw_fd(), access)
        } {
            Ok(registered) => return Ok(registered),
            Err(error) => as_dma_buf = format!("as a dma-buf: {}", root_cause(&error)),
        }
    }
    // SAFETY: the caller keeps the memory valid.
    unsafe { domain.reg_mr(address as usize, bytes as usize, access) }.map_err(|error| {
        let cause = root_cause(&error);
        Error::System(match (placement, &error.0) {
            (Placement::Gpu { device, .. }, _) => format!(
                "the NIC cannot reach the memory of GPU {device} ({as_dma_buf}; by address: \
                 {cause}); use NVIDIA's open driver on Linux 5.12 or later, or load nvidia-peermem"
            ),
            (_, RegisterMemoryRegionErrorKind::Ibverbs(error)) => {
                format!("verbs could not register {bytes} bytes: {cause}{}", limit_hint(error))
            }
            _ => format!("verbs could not register {bytes} bytes: {cause}"),
        })
    })
}

/// Advice about the limit on locked memory, to append to a message. It is empty if that limit
/// cannot have caused `error`.
pub fn limit_hint(error: &std::io::Error) -> String {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: it writes only `limit`.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    // The kernel answers EPERM when the limit is zero.
    let is_exhausted = matches!(error.raw_os_error(), Some(libc::ENOMEM | libc::EPERM));
    if !is_exhausted || limit.rlim_cur == libc::RLIM_INFINITY {
        return String::new();
    }
    format!(
        "; this process may lock only {} KiB of memory, so raise that with `ulimit -l unlimited`, \
         or Docker's `--ulimit memlock=-1`",
        limit.rlim_cur / 1024
    )
}
