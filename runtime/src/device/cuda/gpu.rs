//! One rank's use of a GPU.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute::*};
use hocket_plan::abi::KernelSpec;

use super::call_streams::CallStreams;
use super::copier::Copier;
use super::driver::{self, Cleanup, Context, cuda, gpu_count, output, with_relaxed_capture};
use super::memory::Pool;
use super::modules::{Entries, Modules};
use super::process::{ProcessGpus, SharedGpu};
use super::ranges::{Mapper, Ranges};
use super::stream::{Event, Stream};
use super::tracker::CallTracker;
use super::{commands, launch, nvml};
use crate::device::host_memory;
use crate::device::interface::Device;
use crate::device::launch::{Command, Kernel, Launch};
use crate::device::memory::{Memory, Owner, Sharing};
use crate::device::profile::{GpuProfile, Profile};
use crate::error::{Result, usage};
use crate::programs::{Kernels, Programs};
use crate::team::{Team, agree};
use hocket_topology::Hardware;

/// The driver copies up to this many bytes from pageable memory without waiting for the stream.
const INLINE_COPY_BYTES: usize = 64 << 10;

pub struct Gpu {
    stream: Stream,
    streams: Arc<CallStreams>,
    /// The stream for launches that run concurrently with the calls, and the event that forks this
    /// stream from the calls' stream and joins it again.
    beside: OnceLock<Result<(Stream, Event)>>,
    /// The stream for copies that must not wait behind the rank's calls.
    side_stream: Stream,
    pool: Pool,
    mapper: Mapper,
    modules: Arc<Modules>,
    tracker: Arc<CallTracker>,
    context: Arc<Context>,
    process: Arc<ProcessGpus>,
    multiprocessors: u32,
    /// The number of multiprocessors that this rank may use. A new communicator can lower the
    /// number, but never raise it.
    share: Arc<AtomicU32>,
    /// The largest number of ranks that any one of this rank's communicators has on this GPU.
    most_ranks: AtomicU32,
    /// The number of blocks in the last launch, if that launch lets the next kernel start early.
    /// Otherwise it is zero.
    yielding_blocks: AtomicU32,
}

/// Allocates GPU memory that ranks can later register as a window.
pub fn allocate_registrable(ordinal: u32, bytes: u64) -> Result<Memory> {
    with_relaxed_capture(|| Gpu::open(ordinal)?.mapper.registrable(bytes))
}

/// The index by which NVML knows the visible GPU with this ordinal, if NVML is installed.
pub fn nvml_index(ordinal: u32) -> Option<u32> {
    nvml::index(ProcessGpus::current().gpu(ordinal).ok()?.context.uuid().ok()?)
}

impl Gpu {
    pub fn has_other_ranks(&self) -> bool {
        self.modules.ranks() > 1
    }

    pub fn open(ordinal: u32) -> Result<Self> {
        let count = gpu_count()?;
        if ordinal >= count {
            return usage(format!("there is no GPU {ordinal}, as only {count} are visible"));
        }
        let process = ProcessGpus::current();
        let SharedGpu { context, side_stream, share, modules, tracker } = process.gpu(ordinal)?;
        let multiprocessors = context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        let pool = Pool::new(&context)?;
        let stream = pool.stream(&context)?;
        let streams = Arc::new(CallStreams::new(stream.clone()));
        tracker.add_rank(&streams);
        let mapper = Mapper {
            context: context.clone(),
            side_stream: side_stream.clone(),
            process: process.clone(),
        };
        Ok(Self {
            stream,
            streams,
            beside: OnceLock::new(),
            side_stream,
            pool,
            mapper,
            modules,
            tracker,
            context,
            process,
            multiprocessors,
            share,
            most_ranks: AtomicU32::new(1),
            yielding_blocks: AtomicU32::new(0),
        })
    }

    pub fn copier(&self) -> Result<Copier> {
        let staging = self.allocate_in_host(Copier::STAGING_BYTES)?;
        let copier = with_relaxed_capture(|| Copier::new(&self.context.separate()?, staging));
        self.context.bind().and(copier)
    }

    /// Waits for all kernels in the GPU's context, including the program's own.
    pub fn await_kernels(&self) -> Result<()> {
        // SAFETY: the context is bound.
        self.context.bind().and_then(|()| unsafe { cuda!(cuCtxSynchronize()) })
    }

    /// Keeps `value` until memory is next freed, and the kernels have ended.
    pub fn keep_for_kernels(&self, value: Owner) {
        // SAFETY: `keep` binds the context.
        self.keep(move || unsafe { cuda!(cuCtxSynchronize()) }.map(|()| drop(value)));
    }

    pub fn call_streams(&self) -> &CallStreams {
        &self.streams
    }

    pub fn ordinal(&self) -> u32 {
        self.context.ordinal
    }

    /// Returns an owner for a resource that `release` frees. After the owner is dropped, `release`
    /// is deferred until running it cannot stall any rank.
    fn keep(&self, release: impl FnOnce() -> Result<()> + Send + Sync + 'static) -> Arc<Cleanup> {
        let (context, process) = (self.context.clone(), self.process.clone());
        Arc::new(Cleanup::new(move || {
            process.free_later([Cleanup::new(move || context.bind().and_then(|()| release()))]);
            Ok(())
        }))
    }

    /// Pins and maps host memory, so that GPUs can address it.
    fn pin(&self, memory: Memory) -> Result<Memory> {
        self.pin_with(memory, 0)
    }

    fn pin_with(&self, memory: Memory, flags: u32) -> Result<Memory> {
        let (address, bytes) = (memory.address, memory.bytes);
        let flags = flags | sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        if self.context.attribute(CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)? == 0
        {
            return usage("this GPU cannot use the host's addresses");
        }
        self.context.bind()?;
        // SAFETY: the memory is mapped, and stays so until it has been unregistered.
        unsafe {
            cuda!(cuMemHostRegister_v2(address as _, bytes as usize, flags))?;
            let release = move || cuda!(cuMemHostUnregister(address as _)).map(|()| drop(memory));
            Ok(Memory::new(address, bytes, self.keep(release)))
        }
    }

    /// Maps pages that another library has allocated. The result has the GPU's address for them.
    pub fn map_from_host(&self, memory: Memory, is_register: bool) -> Result<Memory> {
        let flags = if is_register { sys::CU_MEMHOSTREGISTER_IOMEMORY } else { 0 };
        let pinned = with_relaxed_capture(|| self.pin_with(memory, flags))?;
        // SAFETY: the address is that of registered memory.
        let address = unsafe {
            output(|it| cuda!(cuMemHostGetDevicePointer_v2(it, pinned.address as _, 0)))
        }?;
        Ok(Memory { address, ..pinned })
    }

    fn entries(&self, kernel: &Kernel) -> Entries {
        self.modules.entries(kernel.code())
    }

    fn beside(&self) -> Result<&(Stream, Event)> {
        let make = || Ok((Stream::new(&self.context)?, Event::new(&self.context)?));
        self.beside.get_or_init(make).as_ref().map_err(Clone::clone)
    }

    /// Decides how a launch uses programmatic dependent launch. Returns whether this kernel may
    /// start while the previous kernel runs, and whether it lets the next kernel start early.
    ///
    /// A kernel that starts early occupies multiprocessors while it waits for the previous kernel.
    /// Another communicator's call may then find no free multiprocessors. If two GPUs started the
    /// two communicators' calls in opposite orders, the GPUs would deadlock.
    ///
    /// So a launch lets the next kernel start early only if that kernel is Hocket's own and the GPU
    /// has no other communicator. It also leaves room for a communicator that is created later.
    fn overlap(&self, blocks: u32) -> (bool, bool) {
        let (is_supported, share) =
            (self.context.capability.has_dependent_launch(), self.most_blocks());
        let yields = is_supported
            && !self.streams.is_borrowed()
            && !self.streams.has_hidden_call()
            && 2 * blocks <= share.min(self.multiprocessors.saturating_sub(Hardware::MAX_BLOCKS))
            && self.tracker.ranks() <= self.most_ranks.load(Ordering::Relaxed);
        let previous =
            self.yielding_blocks.swap(if yields { blocks } else { 0 }, Ordering::Relaxed);
        (is_supported && previous + blocks <= share, yields)
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        self.tracker.remove_rank();
    }
}

impl Device for Gpu {
    fn profile(&self, with_fabric: bool) -> Result<Profile> {
        let (context, uuid) = (&self.context, self.context.uuid()?);
        let has_fabric =
            with_fabric && context.has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED);
        let gpu = GpuProfile {
            uuid,
            address: context.address()?,
            capability: context.capability,
            share: self.share.load(Ordering::Relaxed),
            multiprocessors: self.multiprocessors,
            has_multicast: context.has(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED),
            fabric: has_fabric.then(|| nvml::fabric(uuid)).flatten(),
        };
        Ok(Profile { name: context.name()?, gpu: Some(gpu), unreachable: context.unreachable()? })
    }

    fn allocate(&self, bytes: u64) -> Result<Memory> {
        let stream = self.stream.raw()?;
        // SAFETY: the stream is alive.
        with_relaxed_capture(|| unsafe { self.pool.allocate(bytes, stream, &self.stream) })
    }

    fn allocate_in_host(&self, bytes: u64) -> Result<Memory> {
        let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
        self.context.bind()?;
        // SAFETY: the driver allocates `bytes` bytes, which are freed once.
        unsafe {
            let allocate = |start| cuda!(cuMemHostAlloc(start, bytes as usize, flags));
            let start = with_relaxed_capture(|| output(allocate))?;
            start.cast::<u8>().write_bytes(0, bytes as usize);
            let address = start as u64;
            Ok(Memory::new(address, bytes, self.keep(move || cuda!(cuMemFreeHost(address as _)))))
        }
    }

    fn allocate_for_nic(&self, bytes: u64) -> Result<Memory> {
        self.mapper.private(bytes, None)
    }

    fn export_to_nic(&self, memory: &Memory) -> Option<(u32, Option<OwnedFd>)> {
        Some((self.context.ordinal, self.mapper.dma_buf(memory)))
    }

    fn window(&self, team: &Team, bytes: u64, sharing: Sharing) -> Result<Memory> {
        match sharing {
            Sharing::Host => host_memory::window(team, bytes, |memory| self.pin(memory)),
            Sharing::Gpu => self.mapper.new_window(team, bytes, None, None),
            Sharing::Multicast => self.mapper.multicast_window(team, bytes, None),
        }
    }

    fn register(&self, team: &Team, memory: &Memory, sharing: Sharing) -> Result<Memory> {
        self.context.bind()?;
        with_relaxed_capture(|| match sharing {
            Sharing::Multicast => self.mapper.existing_multicast_window(team, memory),
            _ => self.mapper.existing_window(team, memory),
        })
    }

    unsafe fn release(&self, memory: &Memory) -> Result<()> {
        self.context.bind().map(|()| Ranges::of(memory).unmap())
    }

    fn restore(&self, team: &Team, memory: &Memory) -> Result<()> {
        let (at, bytes) = (Ranges::of(memory), memory.bytes);
        let own = Some(&at.own);
        match at.multicast {
            Some(_) => self.mapper.multicast_window(team, bytes, Some(at)).map(drop),
            None if memory.stride > 0 => self.mapper.new_window(team, bytes, None, own).map(drop),
            None => {
                agree(team.group(), "restore memory", self.mapper.private(bytes, own).map(drop))
                    .map(drop)
            }
        }
    }

    fn share_with(&self, ranks: u32) {
        self.share.fetch_min((self.multiprocessors / ranks).max(1), Ordering::Relaxed);
        self.most_ranks.fetch_max(ranks, Ordering::Relaxed);
    }

    fn most_blocks(&self) -> u32 {
        self.share.load(Ordering::Relaxed)
    }

    unsafe fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        // Synchronise first. A copy from pageable memory waits for the stream inside the driver,
        // where it could block a peer's launch.
        self.synchronize()?;
        // SAFETY: the caller's promise, and the copy ends before the borrow of `data` does.
        unsafe {
            cuda!(cuMemcpyAsync(address, data.as_ptr() as u64, data.len(), self.stream.raw()?))
        }?;
        self.synchronize()
    }

    unsafe fn write_now(&self, address: u64, data: &[u8]) -> Result<()> {
        let stream = self.stream.raw()?;
        // SAFETY: as in `write`.
        with_relaxed_capture(|| unsafe {
            cuda!(cuMemcpyAsync(address, data.as_ptr() as u64, data.len(), stream))?;
            self.stream.synchronize()
        })
    }

    unsafe fn read(&self, address: u64, data: &mut [u8]) -> Result<()> {
        self.synchronize()?;
        // SAFETY: as in `write`.
        unsafe {
            cuda!(cuMemcpyAsync(data.as_mut_ptr() as u64, address, data.len(), self.stream.raw()?))
        }?;
        self.synchronize()
    }

    unsafe fn post(&self, address: u64, word: u64) {
        // SAFETY: the caller's promise.
        driver::report(self.side_stream.raw().and_then(|stream| unsafe {
            cuda!(cuStreamWriteValue64_v2(stream, address, word, 0))
        }));
    }

    unsafe fn peek(&self, address: u64, words: &mut [u64]) -> Result<()> {
        let (to, bytes) = (words.as_mut_ptr(), size_of_val(words));
        // SAFETY: the caller's promise, and the copy ends before the borrow of `words` does.
        unsafe { cuda!(cuMemcpyAsync(to as u64, address, bytes, self.side_stream.raw()?)) }?;
        self.side_stream.synchronize()
    }

    fn load(
        &self,
        programs: &Arc<dyn Programs>,
        spec: &KernelSpec,
        when: Kernels,
    ) -> Result<Kernel> {
        self.modules.kernel(programs, spec, when, self.process.clone()).map(Kernel::new)
    }

    fn upload(&self, data: &[u8]) -> Result<Memory> {
        // A first call uploads its table. The copy would make an idle GPU look busy, and so keep
        // that call and those queued behind it on the general kernel.
        self.modules.load_if_idle(&self.streams);
        // The side stream may share a hardware queue with a call that is waiting for a peer. So it
        // is used only when the calls' stream is being captured.
        let is_capturing = self.streams.is_capturing()?;
        let stream = if is_capturing { self.side_stream.raw() } else { self.streams.current() }?;
        let bytes = data.len();
        // SAFETY: the stream is alive, and both new allocations are long enough. The result keeps
        // the pinned allocation alive.
        with_relaxed_capture(|| unsafe {
            let memory = self.pool.allocate(bytes as u64, stream, &self.stream)?;
            let pinned = (bytes > INLINE_COPY_BYTES).then(|| self.allocate_in_host(bytes as u64));
            let pinned = pinned.transpose()?;
            let source = pinned.as_ref().map_or(data.as_ptr(), |pinned| {
                (pinned.address as *mut u8).copy_from(data.as_ptr(), bytes);
                pinned.address as _
            });
            cuda!(cuMemcpyHtoDAsync_v2(memory.address, source.cast(), bytes, stream))?;
            if is_capturing {
                self.side_stream.synchronize()?;
            }
            Ok(Memory { owner: Arc::new((memory.owner, pinned)), ..memory })
        })
    }

    fn blocks_in_clusters(&self, kernel: &Kernel, cluster: u32) -> Result<u32> {
        if !self.context.capability.has_clusters() {
            return usage("thread-block clusters need a GPU of compute capability 9.0 or later");
        }
        launch::resident_blocks(self.stream.raw()?, self.entries(kernel), cluster)
            .map(|blocks| blocks / (self.multiprocessors / self.most_blocks()))
    }

    unsafe fn launch(&self, mut launch: Launch) -> Result<()> {
        self.modules.prepare_launch(launch.kernel.code(), &self.streams)?;
        let _launching = self.context.launch_lock();
        self.streams.note_call(launch.attributes.is_on_side);
        let stream = if launch.attributes.is_on_side {
            self.beside()?.0.raw()
        } else {
            self.streams.current()
        }?;
        // A cluster needs free multiprocessors in particular places, which a kernel that started
        // early could occupy. So a launch with clusters counts as using the rank's whole share.
        let weight =
            if launch.attributes.cluster == 1 { launch.work().blocks } else { self.most_blocks() };
        let (overlaps, yields) = self.overlap(weight);
        launch.work().yields_early = yields.into();
        let ordering = launch::StreamOrdering {
            overlaps,
            has_domains: self.context.capability.has_sync_domains(),
        };
        // SAFETY: the caller's promise.
        unsafe { launch::start(stream, self.entries(launch.kernel), launch, ordering) }
    }

    fn side_by_side(
        &self,
        side: &mut (dyn FnMut() -> Result<()> + Send),
        main: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let (calls, (stream, relay)) = (self.streams.current()?, self.beside()?);
        // SAFETY: both streams are alive.
        let pass = |from, to| unsafe { relay.pass(from, to) };
        pass(calls, stream.raw()?)?;
        let outcome = side().and_then(|()| main());
        let joined = pass(stream.raw()?, calls);
        self.streams.note_join();
        outcome.and(joined)
    }

    unsafe fn queue(&self, commands: &[Command]) -> Result<()> {
        let _launching = self.context.launch_lock();
        self.streams.note_call(false);
        // SAFETY: the caller's promise.
        unsafe { commands::queue(self.streams.current()?, commands) }
    }

    fn synchronize(&self) -> Result<()> {
        self.stream.synchronize()?;
        self.streams.await_borrowed().map(|()| self.modules.load_if_idle(&self.streams))
    }

    fn is_idle(&self) -> bool {
        let query = || Ok(self.streams.is_idle());
        self.context.bind().and_then(|()| with_relaxed_capture(query)).unwrap_or(false)
    }
}
