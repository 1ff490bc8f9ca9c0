//! What a communicator needs from the processor that one rank runs on.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use hocket_plan::abi::KernelSpec;

use super::launch::{Command, Kernel, Launch};
use super::memory::{Memory, Sharing};
use super::profile::Profile;
use crate::error::Result;
use crate::programs::{Kernels, Programs};
use crate::team::Team;

pub trait Device: Send + Sync {
    /// Describes the device. `with_fabric` also asks for the GPU's NVLink fabric, which takes time
    /// and matters only to a job on several hosts.
    fn profile(&self, with_fabric: bool) -> Result<Profile>;
    /// Allocates memory that only this rank uses.
    fn allocate(&self, bytes: u64) -> Result<Memory>;
    /// Allocates zeroed memory that both the host and the device can address.
    fn allocate_in_host(&self, bytes: u64) -> Result<Memory>;
    /// Allocates zeroed device memory that a NIC may be able to access.
    fn allocate_for_nic(&self, bytes: u64) -> Result<Memory>;
    /// Prepares GPU memory for registration with a NIC. Returns the GPU's ordinal, and a dma-buf
    /// for the memory if the driver can make one. The CPU returns `None`.
    fn export_to_nic(&self, memory: &Memory) -> Option<(u32, Option<OwnedFd>)>;
    /// Creates a zeroed window, and returns this rank's copy. All ranks call this together.
    fn window(&self, team: &Team, bytes: u64, sharing: Sharing) -> Result<Memory>;
    /// Makes a window from memory that each rank already has. All ranks call this together.
    fn register(&self, team: &Team, memory: &Memory, sharing: Sharing) -> Result<Memory>;
    /// Frees the physical pages of this rank's copy of a window, or of memory that was allocated
    /// for a NIC. The addresses stay reserved.
    ///
    /// # Safety
    /// Nothing uses any rank's copy until [`Device::restore`].
    unsafe fn release(&self, memory: &Memory) -> Result<()>;
    /// Maps zeroed pages at the addresses of released memory. All ranks call this together.
    fn restore(&self, team: &Team, memory: &Memory) -> Result<()>;
    /// Copies to the device, after all earlier calls have ended.
    ///
    /// # Safety
    /// The bytes at `address` belong to this rank, and no other thread is using them.
    unsafe fn write(&self, address: u64, data: &[u8]) -> Result<()>;
    /// Copies to the device, without waiting for the calls on the program's streams.
    ///
    /// # Safety
    /// The bytes at `address` belong to this rank, and nothing is using those that change.
    unsafe fn write_now(&self, address: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.write(address, data) }
    }
    /// Copies from the device, after all earlier calls have ended.
    ///
    /// # Safety
    /// As for `write`.
    unsafe fn read(&self, address: u64, data: &mut [u8]) -> Result<()>;
    /// Stores a word immediately, without waiting for the calls that are running.
    ///
    /// # Safety
    /// `address` is an aligned word of a window, which is only ever accessed atomically.
    unsafe fn post(&self, address: u64, word: u64);
    /// Reads words immediately, without waiting for the calls that are running.
    ///
    /// # Safety
    /// As for `post`.
    unsafe fn peek(&self, address: u64, words: &mut [u64]) -> Result<()>;
    /// Gets a kernel ready to be launched. For a specialised kernel, this may wait for the
    /// compiler, but never for a call.
    fn load(
        &self,
        programs: &Arc<dyn Programs>,
        spec: &KernelSpec,
        when: Kernels,
    ) -> Result<Kernel>;
    /// Copies `data` into new memory, which all later calls can read. This does not wait for any
    /// call. If a graph is being captured, the copy does not become part of the graph.
    fn upload(&self, data: &[u8]) -> Result<Memory>;
    /// Tells the device that at least `ranks` ranks share the GPU, or the host's cores.
    fn share_with(&self, ranks: u32);
    /// The most blocks that this rank can have resident, in all its launches together.
    fn most_blocks(&self) -> u32;
    /// How many blocks of a kernel this rank can have resident in clusters of this size.
    fn blocks_in_clusters(&self, kernel: &Kernel, cluster: u32) -> Result<u32>;
    /// Launches a kernel, which runs after all earlier calls.
    ///
    /// # Safety
    /// The parameters match the kernel, and the addresses in them stay valid until the kernel has
    /// ended.
    unsafe fn launch(&self, launch: Launch) -> Result<()>;
    /// Runs the launches that `side` makes at the same time as the calls that `main` makes. Later
    /// calls come after both.
    fn side_by_side(
        &self,
        side: &mut (dyn FnMut() -> Result<()> + Send),
        main: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()>;
    /// Runs commands in order, after all earlier calls.
    ///
    /// # Safety
    /// The commands' addresses stay valid until the commands have run, and the source and the
    /// destination of a copy do not overlap.
    unsafe fn queue(&self, commands: &[Command]) -> Result<()>;
    /// Waits for all earlier calls to end.
    fn synchronize(&self) -> Result<()>;
    /// Whether all earlier calls have ended.
    fn is_idle(&self) -> bool;
}
