//! What an `ncclComm_t` points to.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};

use hocket_engine::{Communicator, DataType, Error, Hardware, Rank};
use hocket_runtime::interop::{Attempt, Embedded, Process, SendBuffers, UserProxy};
use hocket_runtime::{Factor, Group};

use crate::device::{DeviceComm, Teams};
use crate::failure::{Code, Failure, Outcome, invalid, lock, misuse, without_panics};
use crate::memory::Memory;
use crate::profiler::Profile;
use crate::settings::Settings;
use crate::windows::Windows;

pub type Handle = *const Comm;

const ALIVE: u64 = u64::from_le_bytes(*b"hocket\0\0");

static ALL: Mutex<Vec<(Process, Weak<Comm>)>> = Mutex::new(Vec::new());

/// A communicator, together with the state that NCCL's interface needs for it.
///
/// `running` is the only lock that a thread holds while it waits for anything. So another thread
/// can always query errors, deregister a window, or abort. A forked child takes none of the
/// communicator's locks.
#[repr(C)]
pub struct Comm {
    /// Equals `ALIVE` until the communicator is destroyed. This field comes first, so that it can
    /// be read safely even through a handle that points to some other kind of object.
    mark: AtomicU64,
    process: Process,
    pub settings: Settings,
    pub place: OnceLock<Place>,
    running: Mutex<Option<Running>>,
    group: Mutex<Option<Group>>,
    /// The number of background threads that are running this communicator's tasks.
    helpers: AtomicU32,
    is_revoked: AtomicBool,
    failure: OnceLock<Failure>,
    pub attempt: Attempt,
    pub windows: Arc<Windows>,
    /// The data type and the factor of each operator from `ncclRedOpCreatePreMulSum`. The entry of
    /// a destroyed operator is `None`.
    pub factors: Mutex<Vec<Option<(DataType, Factor)>>>,
}

/// The properties of a communicator that never change once it has been set up.
pub struct Place {
    pub rank: Rank,
    pub hardware: Hardware,
    pub id: u128,
    pub teams: Arc<Teams>,
    send_buffers: Arc<SendBuffers>,
    is_profiled: bool,
}

pub struct Running {
    /// These are dropped first, while the network can still deliver their last requests.
    pub devices: Vec<DeviceComm>,
    /// Whether the program has bound a device function.
    pub has_functions: bool,
    pub communicator: Embedded,
    pub memory: Memory,
    /// This is dropped after the communicator, whose calls have then ended.
    pub profile: Option<Profile>,
}

impl Running {
    fn has_user_kernels(&self) -> bool {
        self.has_functions || !self.devices.is_empty()
    }

    /// Makes the program's own kernels give up their waits, if it may have any.
    pub fn stop_user_kernels(&self) {
        if self.has_user_kernels() {
            self.communicator.stop_kernels();
        }
    }

    /// Returns an error if a call has failed. The program's own kernels report nothing when they
    /// give up, so with those any failure counts.
    fn check(&self) -> Result<(), Error> {
        self.communicator.check_calls()?;
        if self.devices.is_empty() { Ok(()) } else { self.communicator.health() }
    }

    fn finish(&mut self) -> bool {
        self.devices.iter().flat_map(|device| &device.proxy).for_each(UserProxy::drain);
        self.communicator.finish()
    }
}

impl Comm {
    pub fn new(settings: Settings) -> Arc<Self> {
        let comm = Arc::new(Self {
            mark: ALIVE.into(),
            process: Process::current(),
            settings,
            place: OnceLock::new(),
            running: Mutex::default(),
            group: Mutex::default(),
            helpers: 0.into(),
            is_revoked: false.into(),
            failure: OnceLock::new(),
            attempt: Attempt::default(),
            windows: Arc::default(),
            factors: Mutex::default(),
        });
        let mut all = lock(&ALL);
        all.retain(|(process, comm)| process.is_current() && comm.strong_count() > 0);
        all.push((comm.process, Arc::downgrade(&comm)));
        comm
    }

    /// All live communicators that this process has created.
    pub fn all() -> Vec<Arc<Self>> {
        let all = lock(&ALL);
        let own = all.iter().filter(|(process, _)| process.is_current());
        own.filter_map(|(_, comm)| comm.upgrade()).collect()
    }

    /// Whether this process is a forked child of the process that created the communicator.
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    fn check_process(&self) -> Outcome {
        match self.is_inherited() {
            true => misuse("a forked child cannot use its parent's communicator"),
            false => Ok(()),
        }
    }

    /// Makes a handle for the program. The handle owns one reference, which [`Comm::take`]
    /// releases.
    pub fn handle(self: &Arc<Self>) -> Handle {
        Arc::into_raw(self.clone())
    }

    /// # Safety
    /// `handle` is null, or points to at least eight bytes.
    pub unsafe fn of(handle: Handle) -> Outcome<Arc<Self>> {
        // SAFETY: the caller's promise. Only a pointer from `Comm::handle` has the mark `ALIVE`.
        unsafe {
            match handle.cast::<AtomicU64>().as_ref().map(|mark| mark.load(Ordering::Relaxed)) {
                None => invalid("the communicator is null"),
                Some(ALIVE) => {
                    Arc::increment_strong_count(handle);
                    Ok(Arc::from_raw(handle))
                }
                Some(_) => invalid("the communicator has been destroyed, or is not Hocket's"),
            }
        }
    }

    /// Like [`Self::of`], but fails unless the communicator has been set up and has no operation in
    /// progress.
    ///
    /// # Safety
    /// As for `of`.
    pub unsafe fn ready(handle: Handle) -> Outcome<Arc<Self>> {
        // SAFETY: the caller's promise.
        let comm = unsafe { Self::of(handle) }?;
        comm.check_process()?;
        match comm.helpers.load(Ordering::Acquire) {
            0 => comm.place().map(drop).map(|()| comm),
            _ => invalid("the communicator's last operation is still ncclInProgress"),
        }
    }

    /// Like [`Self::of`], but also invalidates the handle and releases the handle's reference. A
    /// forked child keeps the reference, because it must never drop an inherited communicator.
    ///
    /// # Safety
    /// As for `of`.
    pub unsafe fn take(handle: Handle) -> Outcome<Arc<Self>> {
        // SAFETY: the caller's promise. Clearing the mark ensures that the program's reference is
        // released only once.
        unsafe {
            let comm = Self::of(handle)?;
            if comm.mark.swap(0, Ordering::Relaxed) == ALIVE && !comm.is_inherited() {
                Arc::decrement_strong_count(handle);
            }
            Ok(comm)
        }
    }

    pub fn place(&self) -> Outcome<&Place> {
        self.place.get().ok_or_else(|| self.absence())
    }

    /// Whether a single collective can do without a group, which is also where a profiler sees it.
    pub fn runs_calls_at_once(&self) -> bool {
        self.settings.is_blocking
            && !self.is_revoked()
            && self.place.get().is_some_and(|place| !place.is_profiled)
    }

    fn absence(&self) -> Failure {
        let cause = "the communicator has not been set up, or has been destroyed".into();
        self.failure.get().cloned().unwrap_or(Failure { code: Code::InvalidUsage, cause })
    }

    pub fn rank(&self, number: c_int, name: &str) -> Outcome<Rank> {
        let ranks = self.place()?.hardware.ranks;
        match u32::try_from(number) {
            Ok(rank) if rank < ranks => Ok(Rank(rank)),
            _ => invalid(format!("the {name}, {number}, is not one of the {ranks} ranks")),
        }
    }

    pub fn with<T>(&self, work: impl FnOnce(&mut Running) -> Outcome<T>) -> Outcome<T> {
        self.check_process()?;
        let mut running = lock(&self.running);
        let running = running.as_mut().ok_or_else(|| self.absence())?;
        running.memory.catch_up();
        work(running)
    }

    /// Drops the windows that the program has deregistered or freed. If another thread is using the
    /// communicator, this does nothing, and the next call drops the windows.
    pub fn drop_windows(&self) {
        if let Ok(Some(running)) = self.running.try_lock().as_deref_mut() {
            running.memory.catch_up();
            running.communicator.deregister_dropped();
        }
    }

    /// The buffers from `ncclCommRegister`, once the communicator has been set up in this process.
    pub fn send_buffers(&self) -> Option<&SendBuffers> {
        self.place.get().filter(|_| !self.is_inherited()).map(|place| &*place.send_buffers)
    }

    /// Stores the communicator's host group, so that set-up can be interrupted from now on.
    pub fn enter(&self, group: &Group) {
        *lock(&self.group) = Some(group.clone());
        if self.attempt.is_abandoned() {
            self.interrupt();
        }
    }

    pub fn start(&self, communicator: Communicator) {
        let mut communicator = Embedded::from(communicator);
        let profile = Profile::new(&mut communicator, &self.settings.name);
        let (rank, group) = (communicator.rank(), communicator.host_group());
        self.enter(group);
        let teams = Arc::new(Teams::new(rank, communicator.hardware(), communicator.reach()));
        self.place.get_or_init(|| Place {
            teams: teams.clone(),
            rank,
            hardware: communicator.hardware().clone(),
            id: group.id(),
            send_buffers: communicator.send_buffers(),
            is_profiled: profile.is_some(),
        });
        let mut running = lock(&self.running);
        if !self.attempt.is_abandoned() {
            let memory = Memory::new(&communicator, self.windows.clone(), teams);
            *running = Some(Running {
                devices: Vec::new(),
                has_functions: false,
                memory,
                communicator,
                profile,
            });
        }
    }

    /// Makes any operation that is in progress fail on every rank. If this rank has no operation in
    /// progress, its peers are left to finish their own calls, because programs often call
    /// `ncclCommAbort` in place of `ncclCommDestroy`.
    pub fn interrupt(&self) {
        let is_idle = |running: MutexGuard<Option<Running>>| {
            running.as_ref().is_some_and(|running| !running.communicator.is_busy())
        };
        if !self.is_inherited()
            && (self.helpers.load(Ordering::Acquire) > 0
                || !self.running.try_lock().is_ok_and(is_idle))
            && let Some(group) = &*lock(&self.group)
        {
            group.fail(format!("rank {} aborted", group.rank()));
        }
    }

    /// Waits for the program's own kernels, if any of them may use this communicator.
    pub fn await_user_kernels(&self) -> Outcome {
        let running = lock(&self.running);
        let mut with_kernels = running.iter().filter(|it| it.has_user_kernels());
        Ok(with_kernels.try_for_each(|it| it.communicator.await_kernels())?)
    }

    /// Like [`Self::interrupt`], and also refuses all later calls.
    pub fn revoke(&self) -> Outcome {
        self.check_process()?;
        self.place()?;
        self.is_revoked.store(true, Ordering::Relaxed);
        self.interrupt();
        Ok(())
    }

    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(Ordering::Relaxed)
    }

    pub fn check_not_revoked(&self) -> Outcome {
        if self.is_revoked() { misuse("the communicator has been revoked") } else { Ok(()) }
    }

    /// Like [`Self::interrupt`], but permanent. This also stops a set-up that has not yet connected
    /// to its peers.
    pub fn abandon(&self) {
        self.attempt.abandon();
        self.interrupt();
    }

    /// Waits for the communicator's calls to end, and releases all its resources.
    pub fn stop(&self) {
        let running = lock(&self.running).take();
        drop(running);
        lock(&self.group).take();
    }

    /// Prepares for the process to exit. Returns whether the communicator's calls have ended, and
    /// the data that they sent has been delivered.
    pub fn finish(&self) -> bool {
        match self.running.try_lock().as_deref_mut() {
            Ok(running) => running.as_mut().is_none_or(Running::finish),
            Err(_) => false,
        }
    }

    pub fn leave(&self) {
        lock(&self.group).iter().for_each(Group::leave);
    }

    /// Keeps a failure for `ncclCommGetAsyncError`.
    pub fn note(&self, failure: &Failure) {
        self.failure.get_or_init(|| failure.clone());
    }

    /// Runs `work`, and keeps its failure for `ncclCommGetAsyncError`. A request that is merely
    /// refused is not kept, because it leaves the communicator as it was.
    pub fn noting_failure<T>(&self, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        without_panics(work).inspect_err(|failure| {
            if !matches!(failure.code, Code::InvalidArgument | Code::InvalidUsage) {
                self.note(failure);
            }
        })
    }

    /// Makes the communicator report `ncclInProgress` until the result is dropped.
    pub fn in_progress(self: &Arc<Self>) -> InProgress {
        self.helpers.fetch_add(1, Ordering::Relaxed);
        InProgress(self.clone())
    }

    pub fn state(&self) -> Outcome<Code> {
        self.check_process()?;
        if self.helpers.load(Ordering::Acquire) > 0 {
            return Ok(Code::InProgress);
        }
        if self.is_revoked() {
            return Ok(Code::Success);
        }
        // If another thread holds the lock, that thread will detect any failure itself.
        if let Ok(Some(running)) = self.running.try_lock().as_deref()
            && let Err(error) = running.check()
        {
            self.note(&error.into());
        }
        self.failure.get().cloned().map_or(Ok(Code::Success), Err)
    }

    /// The factor of an operator from `ncclRedOpCreatePreMulSum`, or `None` if there is no operator
    /// at `index`.
    pub fn factor(&self, index: usize, data_type: DataType) -> Outcome<Option<Factor>> {
        match lock(&self.factors).get(index).copied().flatten() {
            Some((own, _)) if own != data_type => {
                misuse(format!("the operator was made for {own}, not {data_type}"))
            }
            found => Ok(found.map(|(_, factor)| factor)),
        }
    }
}

pub struct InProgress(Arc<Comm>);

impl Drop for InProgress {
    fn drop(&mut self) {
        self.0.helpers.fetch_sub(1, Ordering::Release);
    }
}
