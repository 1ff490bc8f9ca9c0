//! Runs ranks on the CPU.
//!
//! The calling thread polls its rank's lanes, and sleeps when no lane can make progress. A host can
//! therefore run more ranks than it has cores.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hocket_plan::Rank;
use hocket_plan::abi::{BlockState, Frame, HostCode, KernelSpec, Workspace};
use rustix::thread::futex::{self, Timespec};

use super::host_memory;
use super::interface::Device;
use super::launch::{Command, Kernel, Launch, NetworkProgress};
use super::memory::{Memory, Sharing};
use super::profile::Profile;
use crate::error::{Result, cannot, usage};
use crate::programs::{Kernels, Programs};
use crate::team::Team;

/// The number of times that an idle rank polls before it sleeps, if it has a core to itself.
const SPINS: u32 = 20_000;
const YIELDS: u32 = 20;
/// The longest time that a rank sleeps before it polls again. A limit is needed because a peer
/// sends a wake-up only when its own kernel blocks or ends, and the network never sends one.
const SLEEP: Duration = Duration::from_millis(2);
const NETWORK_SLEEP: Duration = Duration::from_micros(100);
/// With more ranks than this on each core, ranks sleep longer in proportion. Their polls would
/// otherwise leave no time for the ranks that have work.
const POLLING_RANKS_ON_CORE: u32 = 8;

pub struct Cpu {
    cores: usize,
    spins: AtomicU32,
    /// The factor by which sleeps are longer than usual.
    sleep_factor: AtomicU32,
    /// The saved state of each block. The first vector is for ordinary launches. The second is for
    /// the launches that the `side` function of `side_by_side` makes.
    frames: [Mutex<Vec<Frame>>; 2],
}

impl Cpu {
    pub fn new() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self { cores, spins: SPINS.into(), sleep_factor: 1.into(), frames: Default::default() }
    }
}

impl Launch<'_> {
    /// The doorbell of a rank in this domain. A doorbell is a futex word that is 1 while its rank
    /// sleeps.
    fn doorbell(&self, rank: Rank) -> Option<&AtomicU32> {
        let workspace = self.team.on_peer(rank, self.workspace.address, self.workspace.stride)?;
        // SAFETY: the word is in the workspace's window, which outlives the launch. The word is
        // accessed only through this function.
        Some(unsafe { AtomicU32::from_ptr((workspace + Workspace::DOORBELL) as *mut u32) })
    }

    /// Wakes the peers that are asleep.
    ///
    /// Without the fence, a wake-up can be lost, and the peer then sleeps until its time limit.
    /// Ranks that have cores of their own seldom sleep, so for them a rare lost wake-up costs less
    /// than a fence on every call.
    fn wake_peers(&self, shares_cores: bool) {
        if shares_cores {
            fence(Ordering::SeqCst);
        }
        for doorbell in self.peers.iter().filter_map(|&peer| self.doorbell(peer)) {
            if doorbell.load(Ordering::Relaxed) == 1 && doorbell.swap(0, Ordering::Relaxed) == 1 {
                // Wake two threads, because a rank has two while its launches run side by side.
                futex::wake(doorbell, futex::Flags::empty(), 2).ok();
            }
        }
    }

    /// Goes to sleep in two steps. The first call sets the doorbell to announce that this rank will
    /// sleep, and the next call sleeps. The caller polls between the two calls, and so sees
    /// whatever a peer stored before the announcement became visible to that peer.
    fn sleep(&self, has_announced: bool, factor: u32) {
        let doorbell = self.doorbell(self.team.rank()).expect("a rank is in its own domain");
        if has_announced && doorbell.load(Ordering::Relaxed) == 1 {
            let limit = factor * if self.network.is_some() { NETWORK_SLEEP } else { SLEEP };
            futex::wait(
                doorbell,
                futex::Flags::empty(),
                1,
                Timespec::try_from(limit).ok().as_ref(),
            )
            .ok();
        } else {
            doorbell.store(1, Ordering::Relaxed);
            fence(Ordering::SeqCst);
        }
    }
}

impl Device for Cpu {
    fn profile(&self, _: bool) -> Result<Profile> {
        Ok(Profile {
            name: format!("{} CPU cores", self.cores),
            gpu: None,
            unreachable: Vec::new(),
        })
    }

    fn allocate(&self, bytes: u64) -> Result<Memory> {
        host_memory::allocate(bytes)
    }

    fn allocate_in_host(&self, bytes: u64) -> Result<Memory> {
        self.allocate(bytes)
    }

    fn allocate_for_nic(&self, bytes: u64) -> Result<Memory> {
        self.allocate(bytes)
    }

    fn export_to_nic(&self, _: &Memory) -> Option<(u32, Option<OwnedFd>)> {
        None
    }

    fn window(&self, team: &Team, bytes: u64, _: Sharing) -> Result<Memory> {
        host_memory::window(team, bytes, Ok)
    }

    fn register(&self, _: &Team, _: &Memory, _: Sharing) -> Result<Memory> {
        usage("the CPU cannot share memory that already exists; make a window instead")
    }

    unsafe fn release(&self, memory: &Memory) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { host_memory::release(memory) }
    }

    fn restore(&self, _: &Team, _: &Memory) -> Result<()> {
        Ok(())
    }

    fn most_blocks(&self) -> u32 {
        u32::MAX
    }

    fn share_with(&self, ranks: u32) {
        self.spins
            .fetch_min(if ranks as usize <= self.cores { SPINS } else { 0 }, Ordering::Relaxed);
        let factor = ranks / (POLLING_RANKS_ON_CORE * self.cores as u32);
        self.sleep_factor.fetch_max(factor, Ordering::Relaxed);
    }

    unsafe fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(data.as_ptr(), address as *mut u8, data.len()) };
        Ok(())
    }

    unsafe fn read(&self, address: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { std::ptr::copy(address as *const u8, data.as_mut_ptr(), data.len()) };
        Ok(())
    }

    unsafe fn post(&self, address: u64, word: u64) {
        // SAFETY: the caller's promise.
        unsafe { AtomicU64::from_ptr(address as *mut u64) }.store(word, Ordering::Release);
    }

    unsafe fn peek(&self, address: u64, words: &mut [u64]) -> Result<()> {
        for (word, address) in words.iter_mut().zip((address..).step_by(8)) {
            // SAFETY: the caller's promise.
            *word = unsafe { AtomicU64::from_ptr(address as *mut u64) }.load(Ordering::Acquire);
        }
        Ok(())
    }

    fn load(&self, programs: &Arc<dyn Programs>, spec: &KernelSpec, _: Kernels) -> Result<Kernel> {
        programs.host_kernel(spec).map(Kernel::new)
    }

    fn upload(&self, data: &[u8]) -> Result<Memory> {
        let memory = self.allocate(data.len() as u64)?;
        // SAFETY: the memory is new and long enough.
        unsafe { self.write(memory.address, data) }.map(|()| memory)
    }

    fn blocks_in_clusters(&self, _: &Kernel, _: u32) -> Result<u32> {
        usage("the CPU has no thread-block clusters")
    }

    unsafe fn launch(&self, mut launch: Launch) -> Result<()> {
        let code: &Arc<dyn HostCode> = launch.kernel.code();
        let (function, frames) =
            (code.function(), &self.frames[usize::from(launch.attributes.is_on_side)]);
        let (mut frames, work) = (frames.lock().expect("nothing panics under it"), launch.work());
        let (blocks, timeout) = (work.blocks as usize, Duration::from_nanos(work.timeout_ns));
        if frames.len() < blocks {
            frames.resize(blocks, bytemuck::Zeroable::zeroed());
        }
        let frames = &mut frames[..blocks];
        frames.iter_mut().for_each(|frame| (frame.resume, frame.position) = (Frame::START, [0; 5]));

        // The host copies the first block's state to the blocks that will run, so the kernel does
        // not have to update the states of all the other blocks. The kernel for sends and receives
        // has no such state.
        if work.states > 0 {
            let states = (work.workspace + Workspace::STATES) as *mut BlockState;
            // SAFETY: the workspace has a state for each block, and only this rank uses them.
            unsafe { (1..blocks).for_each(|block| states.add(block).write(states.read())) };
            work.states = work.blocks;
        }

        let spins = self.spins.load(Ordering::Relaxed);
        let (mut idle_turns, mut idle_since, mut has_expired) = (0, None, false);
        while frames.iter().any(|frame| frame.resume != Frame::FINISHED) {
            let mut has_moved = false;
            for (frame, block) in
                frames.iter_mut().zip(0..).filter(|(frame, _)| frame.resume != Frame::FINISHED)
            {
                let before = (frame.resume, frame.position);
                frame.expired = has_expired.into();
                // SAFETY: the caller's promise, and the frame belongs to this block alone.
                unsafe { function(launch.parameters.as_ptr().cast(), block, frame) };
                has_moved |= before != (frame.resume, frame.position);
            }
            // This thread does the proxy's work, because a separate proxy thread would need a core
            // of its own.
            let has_traffic = launch.network.is_some_and(NetworkProgress::drive);
            if has_moved {
                launch.wake_peers(spins == 0);
                (idle_turns, idle_since, has_expired) = (0, None, false);
            } else if has_traffic {
                idle_turns = 0;
            } else if idle_turns < spins + YIELDS {
                idle_turns += 1;
                // Yield regularly, because the peer may be waiting to run on this core. Polling a
                // network takes longer, so a rank with a network yields after fewer polls.
                let between_yields = if launch.network.is_some() { 4 } else { 64 };
                if idle_turns < spins && idle_turns % between_yields != 0 {
                    std::hint::spin_loop()
                } else {
                    std::thread::yield_now()
                }
            } else {
                launch.sleep(idle_since.is_some(), self.sleep_factor.load(Ordering::Relaxed));
                let since = idle_since.get_or_insert_with(Instant::now);
                has_expired = launch.team.group().has_outlasted(timeout, since);
            }
        }
        Ok(())
    }

    fn side_by_side(
        &self,
        side: &mut (dyn FnMut() -> Result<()> + Send),
        main: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("hocket-transfers".into());
            let thread = thread.spawn_scoped(scope, side).map_err(cannot("start a thread"))?;
            main().and(thread.join().expect("a launch does not panic"))
        })
    }

    unsafe fn queue(&self, commands: &[Command]) -> Result<()> {
        for &command in commands {
            // SAFETY: the caller's promise.
            unsafe {
                match command {
                    Command::Copy { from, to, bytes } => std::ptr::copy_nonoverlapping(
                        from as *const u8,
                        to as *mut u8,
                        bytes as usize,
                    ),
                    Command::Store { address, word } => self.post(address, word),
                    Command::Await { address, at_least } => {
                        let mut seen = [0];
                        while self.peek(address, &mut seen).map(|()| seen[0] < at_least)? {
                            std::thread::yield_now();
                        }
                        if seen[0] == Command::RELEASE {
                            break;
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn is_idle(&self) -> bool {
        true
    }
}
