//! RMA plugins, of versions 14 and 15.
//!
//! An RMA plugin offers puts, gets and signals among a group of ranks. All of them connect at once,
//! and register memory at once and in the same order. A signal adds to a word, and a *strong* one
//! does so only after the earlier puts to the same rank have arrived.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null_mut;

use rustix::param::page_size;

use crate::library::{Error, Library, text};
use crate::logger::{checked, logger};
use crate::net::{Device, GPU_MEMORY, HOST_MEMORY, Handle, NO_TRAFFIC_CLASS, Net, Pointer, made};

/// Asks for a registration without PCIe's relaxed ordering.
const STRICT_ORDER: u64 = 1;
const SIGNAL_ADDS: u32 = 2;
const NO_OPTIONS: u32 = 0;

type Result<T> = std::result::Result<T, String>;

#[derive(Clone, Copy)]
#[repr(C)]
struct Table {
    name: usize,
    init: usize,
    devices: usize,
    properties: usize,
    listen: usize,
    connect: usize,
    create_context: usize,
    register: usize,
    register_dma_buf: usize,
    deregister: usize,
    destroy_context: usize,
    close_group: usize,
    close_listen: usize,
    put: usize,
    put_and_signal: usize,
    get: usize,
    flush: usize,
    test: usize,
    progress: usize,
    last_error: usize,
    finalize: usize,
}

/// Memory that all ranks have registered.
#[derive(Clone, Copy)]
pub struct Registration(usize);

/// A transfer that has begun.
pub struct Request(usize);

/// A registration, and an offset in one rank's copy of it.
pub type Place = (Registration, u64);

/// One rank's use of an RMA plugin. Dropping it closes all that it has opened.
pub struct Rma {
    /// The name in its table.
    pub name: String,
    /// The name by which its library was found.
    pub file: String,
    /// Its NICs, of which there is at least one.
    pub devices: Vec<Device>,
    table: Table,
    version: u32,
    /// The plugin's objects in the order in which they are made. Those not yet made are null.
    instance: Pointer,
    listener: Pointer,
    group: Pointer,
    context: Pointer,
}

// SAFETY: NCCL too uses a plugin's objects on other threads than those that made them.
unsafe impl Send for Rma {}

impl Rma {
    /// Initialises a library's plugin.
    pub fn load(library: &Library) -> std::result::Result<Self, Error> {
        // SAFETY: a symbol of that name is such a table.
        let (table, version) = unsafe { library.table::<Table>("ncclRmaPlugin_v", 14..=15) }?;
        // NCCL initialises a library's net plugin first, and AWS's RMA plugin relies on that.
        _ = Net::load(library, None, None);
        let failed = |why| Error::Failed(format!("in {}, {why}", library.file));
        // SAFETY: the name is a string, and these are the function's arguments.
        let (name, instance) = unsafe {
            (text(table.name as _), made("init", |it| call!(table.init, it, 0_u64, logger())))
        };
        let (file, instance) = (library.file.clone(), instance.map_err(failed)?);
        let ([listener, group, context], devices) = ([null_mut(); 3], Vec::new());
        let mut own =
            Self { name, file, devices, table, version, instance, listener, group, context };
        // SAFETY: the functions are those of an initialised plugin.
        let found =
            unsafe { Device::all([table.devices, table.properties, table.register_dma_buf], None) };
        own.devices = found.map_err(failed)?;
        Ok(own)
    }

    /// Returns what the other ranks need in order to connect. It is called once.
    pub fn listen(&mut self, device: &Device) -> Result<Handle> {
        let mut handle = Handle([0; 128]);
        // SAFETY: these are the function's arguments.
        self.listener = made("listen", |listener| unsafe {
            call!(self.table.listen, self.instance, device.index, &raw mut handle, listener)
        })?;
        Ok(handle)
    }

    /// Connects to all ranks, which do this together. It is called once.
    ///
    /// # Safety
    /// Each handle comes from this plugin's `listen` in some process.
    pub unsafe fn connect(
        &mut self,
        handles: &mut [Handle],
        rank: u32,
        traffic_class: Option<u8>,
    ) -> Result<()> {
        let mut each: Vec<_> = handles.iter_mut().map(std::ptr::from_mut).collect();
        let (table, ranks, rank) = (self.table, each.len() as c_int, rank as c_int);
        // There is one context, and it reaches every rank.
        let mut config: [c_int; 3] = [1, traffic_class.map_or(NO_TRAFFIC_CLASS, c_int::from), 1];
        // SAFETY: the caller's promise, and these are the functions' arguments.
        unsafe {
            self.group = made("connect", |it| {
                call!(
                    table.connect,
                    self.instance,
                    each.as_mut_ptr(),
                    ranks,
                    rank,
                    self.listener,
                    it
                )
            })?;
            self.context = made("createContext", |it| {
                call!(table.create_context, self.group, &raw mut config, it)
            })?;
        }
        Ok(())
    }

    /// Registers memory, together with all other ranks. `gpu` is as for [`Net::register`]. Returns
    /// the place of the memory's first byte.
    ///
    /// # Safety
    /// The plugin has connected, and the memory stays valid until it is deregistered.
    pub unsafe fn register(
        &mut self,
        device: &Device,
        (address, bytes): (u64, u64),
        gpu: Option<Option<BorrowedFd>>,
    ) -> Result<Place> {
        let Table { register, register_dma_buf, .. } = self.table;
        let (group, kind) = (self.group, if gpu.is_some() { GPU_MEMORY } else { HOST_MEMORY });
        let file = gpu.flatten().filter(|_| device.takes_dma_buf).map(|file| file.as_raw_fd());
        let before = file.map_or(0, |_| address % page_size() as u64);
        let (start, bytes) = (address - before, bytes + before);
        // SAFETY: the caller's promise, and these are the functions' arguments.
        let made = made("regMrSym", |it| unsafe {
            match file {
                Some(file) => {
                    call!(
                        register_dma_buf,
                        group,
                        start,
                        bytes,
                        kind,
                        0_u64,
                        file,
                        STRICT_ORDER,
                        it
                    )
                }
                None => call!(register, group, start, bytes, kind, STRICT_ORDER, it),
            }
        });
        made.map(|it| (Registration(it as usize), before))
    }

    /// Ends a registration on this rank.
    ///
    /// # Safety
    /// The registration is this plugin's, no request uses it, and it is not used again.
    pub unsafe fn deregister(&mut self, Registration(memory): Registration) {
        // SAFETY: the caller's promise.
        unsafe { call!(self.table.deregister, self.group, memory) };
    }

    /// Begins a put to `rank`, or a get from it.
    ///
    /// # Safety
    /// Both ranges lie in registered memory.
    pub unsafe fn copy(
        &mut self,
        is_get: bool,
        rank: u32,
        [from, to]: [Place; 2],
        bytes: u64,
    ) -> Result<Request> {
        let (name, copy) = if is_get { ("iget", self.table.get) } else { ("iput", self.table.put) };
        let ((Registration(from), source), (Registration(to), target)) = (from, to);
        let (context, index) = (self.context, 0 as c_int);
        // SAFETY: the caller's promise, and these are the arguments of this version.
        let made = made(name, |it| unsafe {
            match self.version {
                14 => call!(copy, context, index, source, from, bytes, target, to, rank, it),
                _ => call!(
                    copy, context, index, source, from, bytes, target, to, rank, NO_OPTIONS, it
                ),
            }
        });
        made.map(|it| Request(it as usize))
    }

    /// Begins a put, which may be empty, and then a strong signal that adds `addend`.
    ///
    /// # Safety
    /// Both ranges and the signal's word lie in registered memory.
    pub unsafe fn put_and_signal(
        &mut self,
        rank: u32,
        ([from, to], bytes): ([Place; 2], u64),
        ((Registration(words), word), addend): (Place, u64),
    ) -> Result<Request> {
        let ((Registration(from), source), (Registration(to), target)) = (from, to);
        macro_rules! call_with {
            ($($last:expr),*) => {
                call!(
                    self.table.put_and_signal, self.context, 0 as c_int, source, from, bytes, target,
                    to, rank, word, words, addend, SIGNAL_ADDS, true, $($last),*
                )
            };
        }
        // SAFETY: the caller's promise, and these are the arguments of this version.
        let made = made("iputSignal", |it| unsafe {
            if self.version == 14 { call_with!(it) } else { call_with!(NO_OPTIONS, it) }
        });
        made.map(|it| Request(it as usize))
    }

    /// Whether a request has ended. A put has then read its source, but may not have arrived.
    ///
    /// # Safety
    /// The request is this plugin's, and no earlier test has found that it has ended.
    pub unsafe fn test(&mut self, Request(request): &Request) -> Result<bool> {
        let mut has_ended = 0 as c_int;
        // SAFETY: the caller's promise.
        checked("test", || unsafe {
            call!(self.table.test, self.group, *request, &raw mut has_ended)
        })?;
        Ok(has_ended != 0)
    }

    /// Lets a plugin that has connected do its work, and report any error.
    pub fn progress(&mut self) -> Result<()> {
        let (Table { progress, last_error, .. }, mut has_error) = (self.table, false);
        // SAFETY: a plugin may leave either function out, and these are their arguments.
        unsafe {
            if progress != 0 {
                checked("rmaProgress", || call!(progress, self.context))?;
            } else if last_error != 0 {
                checked("queryLastError", || call!(last_error, self.context, &raw mut has_error))?;
            }
        }
        if has_error { Err("a transfer has failed".into()) } else { Ok(()) }
    }
}

impl Drop for Rma {
    fn drop(&mut self) {
        let Self { table, context, group, listener, instance, .. } = *self;
        let objects = [
            (table.destroy_context, context),
            (table.close_group, group),
            (table.close_listen, listener),
        ];
        // SAFETY: each object has been made, and is closed once. Any complaint is left to the log.
        unsafe {
            for (close, object) in objects.into_iter().filter(|it| !it.1.is_null()) {
                call!(close, object);
            }
            call!(table.finalize, instance);
        }
    }
}
