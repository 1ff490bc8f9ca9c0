//! Profiler plugins, of versions 4 to 7.
//!
//! A profiler is told when each *event* starts and stops. An event may have a parent, which can
//! have stopped long before. The plugin sets a *mask* of the kinds of event that it wants.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::null;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, PoisonError};

use crate::library::{Error, Library, text};
use crate::logger::{checked, logger};

/// As in NCCL, there is one mask for the process, and the plugin may change it at any time.
static MASK: AtomicI32 = AtomicI32::new(0);

/// A kind of event. Its value is its bit in the mask.
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "`Event` describes them")]
pub enum Kind {
    Group = 0,
    Collective = 1,
    Transfer = 2,
    Lane = 6,
    GroupCall = 8,
    CollectiveCall = 9,
    TransferCall = 10,
    Launch = 11,
    Phase = 15,
}

impl Kind {
    /// The kinds of event that need an event of this kind as their ancestor.
    fn descendants(self) -> &'static [Self] {
        use Kind::*;
        match self {
            GroupCall => {
                &[CollectiveCall, TransferCall, Launch, Group, Collective, Transfer, Lane, Phase]
            }
            Group => &[Collective, Transfer, Lane, Phase],
            CollectiveCall => &[Collective, Lane, Phase],
            TransferCall => &[Transfer],
            Collective => &[Lane, Phase],
            Lane => &[Phase],
            Transfer | Launch | Phase => &[],
        }
    }

    /// Whether the plugin wants such events now.
    pub fn is_wanted(self) -> bool {
        let mask = MASK.load(Ordering::Relaxed);
        self.descendants().iter().chain([&self]).any(|&kind| mask >> kind as i32 & 1 != 0)
    }
}

/// A string that lives for ever, because plugins keep the pointers that they are given.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Name(*const c_char);

impl Name {
    /// Returns the process's one copy of a name.
    pub fn new(name: &str) -> Self {
        static ALL: Mutex<BTreeMap<String, &'static CStr>> = Mutex::new(BTreeMap::new());
        let mut all = ALL.lock().unwrap_or_else(PoisonError::into_inner);
        if !all.contains_key(name) {
            let copy = CString::new(name.replace('\0', " ")).expect("it has no zero byte");
            all.insert(name.into(), Box::leak(copy.into_boxed_c_str()));
        }
        Self(all[name].as_ptr())
    }
}

/// The plugin's handle on an event. The default stands for no event.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(usize);

/// The details of each kind of event, in the layout of version 7. An earlier version has only the
/// first fields.
#[allow(missing_docs, reason = "NCCL's documentation describes the fields")]
pub mod details {
    use super::*;

    #[derive(Clone, Copy)]
    #[repr(C)]
    pub struct GroupCall {
        pub is_captured: bool,
        pub depth: c_int,
    }

    #[derive(Clone, Copy)]
    #[repr(C)]
    pub struct CollectiveCall {
        pub function: Name,
        pub count: usize,
        pub data_type: Name,
        pub root: c_int,
        pub stream: usize,
        pub is_captured: bool,
        pub tag: u64,
    }

    #[derive(Clone, Copy)]
    #[repr(C)]
    pub struct TransferCall {
        pub function: Name,
        pub count: usize,
        pub data_type: Name,
        pub stream: usize,
        pub is_captured: bool,
        pub tag: u64,
    }

    #[derive(Clone, Copy)]
    #[repr(C)]
    pub struct Collective {
        pub number: u64,
        pub function: Name,
        pub buffers: [u64; 2],
        pub count: usize,
        pub root: c_int,
        pub data_type: Name,
        pub lanes: u8,
        pub warps: u8,
        pub algorithm: Name,
        pub protocol: Name,
        pub group: Handle,
        pub variant: Name,
        pub is_symmetric: bool,
        pub tag: u64,
    }

    #[derive(Clone, Copy)]
    #[repr(C)]
    pub struct Transfer {
        pub function: Name,
        pub buffer: u64,
        pub data_type: Name,
        pub count: usize,
        pub peer: c_int,
        pub lanes: u8,
        pub group: Handle,
        pub tag: u64,
    }

    #[derive(Clone, Copy)]
    #[repr(C)]
    pub struct Lane {
        pub lane: u8,
        pub start: u64,
    }

    #[derive(Clone, Copy)]
    #[repr(C)]
    pub struct Phase {
        pub lane: u8,
        pub phase: u8,
        pub name: Name,
        pub start: u64,
    }
}

/// An event that starts.
#[derive(Clone, Copy)]
pub enum Event {
    /// The program's group of calls, or its single call.
    GroupCall(details::GroupCall),
    /// The program's call of a collective, whose parent is a `GroupCall`.
    CollectiveCall(details::CollectiveCall),
    /// The program's send or receive, whose parent is a `GroupCall`.
    TransferCall(details::TransferCall),
    /// The launches on a `cudaStream_t`, whose parent is a `GroupCall`.
    Launch(usize),
    /// The queueing of a group's work.
    Group,
    /// The queueing of a collective, whose parent is its call.
    Collective(details::Collective),
    /// The queueing of a send or a receive, whose parent is its call.
    Transfer(details::Transfer),
    /// The time of one lane in a kernel, whose parent is a `Collective`. NCCL says *channel*.
    Lane(details::Lane),
    /// A part of a lane's time.
    Phase(details::Phase),
}

#[repr(C)]
union Details {
    group_call: details::GroupCall,
    collective_call: details::CollectiveCall,
    transfer_call: details::TransferCall,
    stream: usize,
    collective: details::Collective,
    transfer: details::Transfer,
    lane: details::Lane,
    phase: details::Phase,
    /// A plugin may copy the whole union, which also has members for other events.
    room: [u64; 32],
}

/// In version 4, only the first byte of `kind` counts.
#[repr(C)]
struct Description {
    kind: u64,
    parent: Handle,
    rank: c_int,
    details: Details,
}

/// A change in an event that has not stopped yet.
#[derive(Clone, Copy)]
pub enum State {
    /// A lane or a phase has ended at this time of the GPU's clock.
    Ended(u64),
    /// The program has opened its group.
    GroupOpened,
    /// The program has begun to close its group.
    GroupClosing,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Table {
    name: usize,
    init: usize,
    start: usize,
    stop: usize,
    record: usize,
    finalize: usize,
}

/// A profiler plugin.
pub struct Profiler {
    file: String,
    table: Table,
    version: u32,
}

/// What a profiler is told about a communicator.
#[allow(missing_docs, reason = "the names say it")]
pub struct Communicator<'a> {
    pub id: u64,
    pub name: &'a str,
    pub nodes: u32,
    pub ranks: u32,
    pub rank: u32,
}

/// A profiler's state for one rank of one communicator, which is finalised when this is dropped.
pub struct Context {
    profiler: &'static Profiler,
    context: usize,
    rank: c_int,
}

impl Profiler {
    /// Finds the library's table.
    pub fn load(library: &Library) -> Result<Self, Error> {
        // SAFETY: a symbol of that name is such a table.
        let (table, version) = unsafe { library.table::<Table>("ncclProfiler_v", 4..=7) }?;
        // SAFETY: a table's name is a string.
        let name = unsafe { text(table.name as _) };
        tracing::info!("loaded the profiler plugin {name} from {}", library.file);
        Ok(Self { file: library.file.clone(), table, version })
    }

    /// Begins to profile a communicator.
    pub fn init(&'static self, communicator: Communicator) -> Result<Context, Error> {
        // Not all plugins can be initialised by several threads at once.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let Communicator { id, name, nodes, ranks, rank } = communicator;
        let name = if name.is_empty() { Name(null()) } else { Name::new(name) };
        let [nodes, ranks, rank] = [nodes, ranks, rank].map(|it| it as c_int);
        let (init, mask, mut context) = (self.table.init, MASK.as_ptr(), 0_usize);
        // SAFETY: these are the arguments of this version.
        let outcome = checked("init", || unsafe {
            match self.version {
                4 => call!(init, &raw mut context, mask, name, id, nodes, ranks, rank, logger()),
                _ => call!(init, &raw mut context, id, mask, name, nodes, ranks, rank, logger()),
            }
        });
        outcome.map_err(|why| Error::Failed(format!("in {}, {why}", self.file)))?;
        Ok(Context { profiler: self, context, rank })
    }
}

/// As in NCCL, the errors of these functions are ignored, so that a profiler cannot fail a job.
impl Context {
    /// Starts an event, if the plugin wants it and its version has it.
    pub fn start(&self, mut parent: Handle, event: Event) -> Handle {
        let (mut details, version) = (Details { room: [0; 32] }, self.profiler.version);
        let (kind, ()) = match event {
            Event::GroupCall(it) => (Kind::GroupCall, details.group_call = it),
            Event::CollectiveCall(it) => (Kind::CollectiveCall, details.collective_call = it),
            Event::TransferCall(it) => (Kind::TransferCall, details.transfer_call = it),
            Event::Launch(it) => (Kind::Launch, details.stream = it),
            Event::Group => (Kind::Group, ()),
            Event::Collective(it) => (Kind::Collective, details.collective = it),
            Event::Transfer(it) => (Kind::Transfer, details.transfer = it),
            Event::Lane(it) => (Kind::Lane, details.lane = it),
            Event::Phase(it) => (Kind::Phase, details.phase = it),
        };
        let first_version = match kind {
            Kind::Group | Kind::Collective | Kind::Transfer | Kind::Lane => 4,
            Kind::GroupCall | Kind::CollectiveCall | Kind::TransferCall | Kind::Launch => 5,
            Kind::Phase => 7,
        };
        match event {
            Event::Collective(details::Collective { group, .. })
            | Event::Transfer(details::Transfer { group, .. })
                if version == 4 =>
            {
                parent = group
            }
            _ => {}
        }
        let mut handle = Handle::default();
        if version >= first_version && kind.is_wanted() {
            let mut description =
                Description { kind: 1 << kind as u64, parent, rank: self.rank, details };
            // SAFETY: the description has the layout of this version.
            unsafe {
                call!(
                    self.profiler.table.start,
                    self.context,
                    &raw mut handle,
                    &raw mut description
                )
            };
        }
        handle
    }

    /// Reports a change in an event that this context has started.
    pub fn record(&self, event: Handle, state: State) {
        let (state, mut time): (c_int, u64) = match state {
            State::Ended(time) => (22, time),
            State::GroupOpened => (23, 0),
            State::GroupClosing => (24, 0),
        };
        if event != Handle::default() {
            // SAFETY: the arguments of a state are a union of one word.
            unsafe {
                call!(self.profiler.table.record, event, state, (&raw mut time).cast::<c_void>())
            };
        }
    }

    /// Stops an event that this context has started.
    pub fn stop(&self, event: Handle) {
        if event != Handle::default() {
            // SAFETY: the plugin has made this handle.
            unsafe { call!(self.profiler.table.stop, event) };
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the plugin has made this context.
        unsafe { call!(self.profiler.table.finalize, self.context) };
    }
}
