//! Net plugins, of versions 6 to 12.
//!
//! A net plugin offers sends and receives on connections that have one direction each. A receive
//! gets the oldest message that no earlier receive has got. No function waits: one that returns
//! `None` has to be called again.

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::{Mutex, PoisonError};

use rustix::param::page_size;

use crate::library::{Error, Library, text};
use crate::logger::{checked, logger};

pub(crate) const HOST_MEMORY: c_int = 1;
pub(crate) const GPU_MEMORY: c_int = 2;
const DMA_BUF: c_int = 4;
pub(crate) const NO_TRAFFIC_CLASS: c_int = -1;

type Result<T> = std::result::Result<T, String>;
pub(crate) type Pointer = *mut c_void;

/// The start of a table, which has the same order in all versions. The arguments differ.
#[derive(Clone, Copy)]
#[repr(C)]
struct Table {
    name: usize,
    init: usize,
    devices: usize,
    properties: usize,
    listen: usize,
    connect: usize,
    accept: usize,
    register: usize,
    register_dma_buf: usize,
    deregister: usize,
    send: usize,
    receive: usize,
    flush: usize,
    test: usize,
    close_send: usize,
    close_receive: usize,
    close_listen: usize,
}

/// The properties of a device, with room for those of any version.
#[repr(C)]
struct Properties {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
    memory_kinds: c_int,
    rest: [c_int; 64],
}

/// A NIC of a plugin.
#[derive(Clone, Debug)]
pub struct Device {
    /// Its name, which is usually that of an RDMA device or a network interface.
    pub name: String,
    /// Whether data that it has received is in GPU memory without any further step.
    pub reaches_gpus: bool,
    pub(crate) takes_dma_buf: bool,
    pub(crate) index: c_int,
}

impl Device {
    /// Lists a plugin's devices, given three of its functions. `net_version` is `None` for an RMA
    /// plugin.
    ///
    /// # Safety
    /// The plugin has been initialised.
    pub(crate) unsafe fn all(
        [devices, properties_of, register_dma_buf]: [usize; 3],
        net_version: Option<u32>,
    ) -> Result<Vec<Self>> {
        let mut count = 0 as c_int;
        // SAFETY: the caller's promise.
        checked("devices", || unsafe { call!(devices, &raw mut count) })?;
        let device = |index: c_int| {
            // SAFETY: the properties are plain data, and have room for what the plugin writes.
            let (name, Properties { memory_kinds, rest, .. }) = unsafe {
                let mut properties: Properties = std::mem::zeroed();
                checked("getProperties", || call!(properties_of, index, &raw mut properties))?;
                (text(properties.name), properties)
            };
            // These are `forceFlush` and `netDeviceType`. For a net plugin, the second asks for
            // NCCL's own device code.
            let needs_more = match net_version {
                None => rest[1] != 0,
                Some(6) => false,
                Some(7) => rest[5] != 0,
                Some(8) => rest[6] != 0,
                Some(_) => rest[1] != 0 || rest[7] != 0,
            };
            let reaches_gpus = memory_kinds & (GPU_MEMORY | DMA_BUF) != 0 && !needs_more;
            let takes_dma_buf = memory_kinds & DMA_BUF != 0 && register_dma_buf != 0;
            Ok(Self { name, reaches_gpus, takes_dma_buf, index })
        };
        if count > 0 { (0..count).map(device).collect() } else { Err("there is no device".into()) }
    }
}

/// What a peer needs in order to connect. The plugin keeps the state of that attempt in it.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Handle(pub [u8; 128]);

macro_rules! objects {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub struct $name(Pointer);

        // SAFETY: NCCL too uses a plugin's objects on other threads than those that made them.
        unsafe impl Send for $name {}
    )*};
}

objects! {
    /// Accepts one connection.
    Listener;
    /// One end of a connection, which NCCL calls a *comm*.
    Connection;
    /// Memory that has been registered for one connection.
    Registration;
    /// A send or a receive that has begun.
    Request;
}

/// Bytes that are sent or received, of which there are at most 1 GiB.
#[derive(Clone, Copy)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Message {
    pub address: u64,
    pub bytes: u32,
    pub registration: Registration,
}

/// A net plugin that has been initialised.
#[derive(Clone)]
pub struct Net {
    /// The name in its table, by which `NCCL_NET` asks for it.
    pub name: String,
    /// The name by which its library was found.
    pub file: String,
    /// Its NICs, of which there is at least one.
    pub devices: Vec<Device>,
    table: Table,
    version: u32,
    context: usize,
    traffic_class: c_int,
}

/// Calls a function whose last result is written through a pointer.
pub(crate) fn made(function: &str, call: impl FnOnce(*mut Pointer) -> c_int) -> Result<Pointer> {
    let mut made = null_mut();
    checked(function, || call(&raw mut made)).map(|()| made)
}

fn if_ready(made: Pointer) -> Option<Pointer> {
    NonNull::new(made).map(NonNull::as_ptr)
}

impl Net {
    /// Initialises a library's plugin, unless this process has done so. If a `name` is given, the
    /// plugin must have it.
    pub fn load(
        library: &Library,
        name: Option<&str>,
        traffic_class: Option<u8>,
    ) -> std::result::Result<&'static Self, Error> {
        type Loaded = BTreeMap<(usize, c_int), std::result::Result<&'static Net, Error>>;
        static LOADED: Mutex<Loaded> = Mutex::new(BTreeMap::new());
        // SAFETY: a symbol of that name is such a table.
        let (table, version) = unsafe { library.table::<Table>("ncclNetPlugin_v", 6..=12) }?;
        // SAFETY: a table's name is a string.
        let own_name = unsafe { text(table.name as _) };
        let file = library.file.clone();
        if let Some(name) = name.filter(|it| !it.eq_ignore_ascii_case(&own_name)) {
            return Err(Error::Failed(format!("{file} has the network {own_name}, not {name}")));
        }
        let traffic_class = traffic_class.map_or(NO_TRAFFIC_CLASS, c_int::from);
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        // Before version 11, a plugin has no contexts, and can be initialised only once.
        let first = loaded.iter().find(|it| it.0.0 == table.init && version < 11);
        let first = first.map(|it| it.1.clone());
        let start = || {
            if let Some(first) = first {
                return Ok(&*Box::leak(Box::new(Self { traffic_class, ..first?.clone() })));
            }
            let (name, devices, context) = (own_name, Vec::new(), 0);
            let mut net = Self { name, file, devices, table, version, context, traffic_class };
            net.start().map_err(|why| Error::Failed(format!("in {}, {why}", net.file)))?;
            tracing::info!("loaded the net plugin {} from {}", net.name, net.file);
            Ok(&*Box::leak(Box::new(net)))
        };
        loaded.entry((table.init, traffic_class)).or_insert_with(start).clone()
    }

    fn start(&mut self) -> Result<()> {
        let (table, mut config) = (self.table, self.traffic_class);
        // SAFETY: these are the arguments of this version.
        unsafe {
            self.context = made("init", |context| match self.version {
                ..=9 => call!(table.init, logger()),
                10 => call!(table.init, logger(), ignore_event as *const ()),
                _ => call!(
                    table.init,
                    context,
                    0_u64,
                    &raw mut config,
                    logger(),
                    ignore_event as *const ()
                ),
            })? as usize;
            let functions = [table.devices, table.properties, table.register_dma_buf];
            self.devices = Device::all(functions, Some(self.version))?;
        }
        Ok(())
    }

    /// The most requests that a connection may have at once.
    pub fn most_requests(&self) -> usize {
        if self.version == 6 { 8 } else { 32 }
    }

    /// Checks that the plugin's version can register this much memory at once.
    pub fn check_length(&self, bytes: u64) -> Result<()> {
        match self.version < 8 && c_int::try_from(bytes).is_err() {
            true => Err(format!("version {} cannot register {bytes} bytes", self.version)),
            false => Ok(()),
        }
    }

    /// Prepares to receive from one peer.
    pub fn listen(&self, device: &Device) -> Result<(Listener, Handle)> {
        let (listen, mut handle) = (self.table.listen, Handle([0; 128]));
        // SAFETY: these are the arguments of this version.
        let listener = made("listen", |listener| unsafe {
            match self.version {
                ..=10 => call!(listen, device.index, &raw mut handle, listener),
                _ => call!(listen, self.context, device.index, &raw mut handle, listener),
            }
        })?;
        Ok((Listener(listener), handle))
    }

    /// Makes the sending end of a connection.
    ///
    /// # Safety
    /// The handle comes from this plugin's `listen` in some process, and has not connected yet.
    pub unsafe fn connect(
        &self,
        device: &Device,
        handle: &mut Handle,
    ) -> Result<Option<Connection>> {
        let (connect, index, handle) = (self.table.connect, device.index, &raw mut *handle);
        let (mut config, mut offload) = (self.traffic_class, null_mut::<c_void>());
        // SAFETY: the caller's promise, and these are the arguments of this version.
        let made = made("connect", |made| unsafe {
            match self.version {
                6 => call!(connect, index, handle, made),
                7..=9 => call!(connect, index, handle, made, &raw mut offload),
                10 => call!(connect, index, &raw mut config, handle, made, &raw mut offload),
                _ => call!(connect, self.context, index, handle, made, &raw mut offload),
            }
        })?;
        Ok(if_ready(made).map(Connection))
    }

    /// Makes the receiving end of a connection.
    ///
    /// # Safety
    /// The listener is open.
    pub unsafe fn accept(&self, Listener(listener): Listener) -> Result<Option<Connection>> {
        let mut offload = null_mut::<c_void>();
        // SAFETY: the caller's promise, and these are the arguments of this version.
        let made = made("accept", |made| unsafe {
            match self.version {
                6 => call!(self.table.accept, listener, made),
                _ => call!(self.table.accept, listener, made, &raw mut offload),
            }
        })?;
        Ok(if_ready(made).map(Connection))
    }

    /// Registers memory. `gpu` is `Some` for GPU memory, and may hold a dma-buf that starts at the
    /// memory's first page.
    ///
    /// # Safety
    /// The connection is open, and the memory stays valid until it is deregistered.
    pub unsafe fn register(
        &self,
        (device, Connection(connection)): (&Device, Connection),
        (address, bytes): (u64, u64),
        gpu: Option<Option<BorrowedFd>>,
    ) -> Result<Registration> {
        let Table { register, register_dma_buf, .. } = self.table;
        let kind = if gpu.is_some() { GPU_MEMORY } else { HOST_MEMORY };
        self.check_length(bytes)?;
        // SAFETY: the caller's promise, and these are the arguments of this version.
        let made = made("regMr", |made| unsafe {
            match gpu.flatten().filter(|_| device.takes_dma_buf) {
                Some(file) => {
                    let (file, before) = (file.as_raw_fd(), address % page_size() as u64);
                    let (page, bytes) = (address - before, bytes + before);
                    call!(register_dma_buf, connection, page, bytes, kind, 0_u64, file, made)
                }
                None if self.version < 8 => {
                    call!(register, connection, address, bytes as c_int, kind, made)
                }
                None => call!(register, connection, address, bytes, kind, made),
            }
        });
        made.map(Registration)
    }

    /// Begins to send a message.
    ///
    /// # Safety
    /// The connection is an open sending end, for which the message is registered.
    pub unsafe fn send(&self, to: Connection, message: Message) -> Result<Option<Request>> {
        let (Message { address, bytes, registration: Registration(memory) }, to) = (message, to.0);
        let (send, tag, event) = (self.table.send, 0 as c_int, null_mut::<c_void>());
        // SAFETY: the caller's promise, and these are the arguments of this version.
        let made = made("isend", |made| unsafe {
            match self.version {
                ..=8 => call!(send, to, address, bytes as c_int, tag, memory, made),
                9 => call!(send, to, address, bytes as usize, tag, memory, made),
                _ => call!(send, to, address, bytes as usize, tag, memory, event, made),
            }
        })?;
        Ok(if_ready(made).map(Request))
    }

    /// Begins to receive a message, which may be shorter than this one.
    ///
    /// # Safety
    /// The connection is an open receiving end, for which the message is registered.
    pub unsafe fn receive(&self, from: Connection, message: Message) -> Result<Option<Request>> {
        let Message { mut address, bytes, registration: Registration(mut memory) } = message;
        let (mut short, mut long, mut tag) = (bytes as c_int, bytes as usize, 0 as c_int);
        let (receive, from, count) = (self.table.receive, from.0, 1 as c_int);
        let (start, tag, memory) = (&raw mut address, &raw mut tag, &raw mut memory);
        let mut event = null_mut::<c_void>();
        // SAFETY: the caller's promise, and these are the arguments of this version.
        let made = made("irecv", |made| unsafe {
            match self.version {
                ..=8 => call!(receive, from, count, start, &raw mut short, tag, memory, made),
                9 => call!(receive, from, count, start, &raw mut long, tag, memory, made),
                _ => call!(
                    receive,
                    from,
                    count,
                    start,
                    &raw mut long,
                    tag,
                    memory,
                    &raw mut event,
                    made
                ),
            }
        })?;
        Ok(if_ready(made).map(Request))
    }

    /// Returns the length of the request's message, if the request has ended.
    ///
    /// # Safety
    /// The request's connection is open, and no earlier test has found that it has ended.
    pub unsafe fn test(&self, Request(request): Request) -> Result<Option<u32>> {
        let (mut has_ended, mut bytes) = (0 as c_int, 0 as c_int);
        // SAFETY: the caller's promise.
        checked("test", || unsafe {
            call!(self.table.test, request, &raw mut has_ended, &raw mut bytes)
        })?;
        Ok((has_ended != 0).then_some(bytes as u32))
    }

    /// Ends a registration. Like the functions that close, this leaves any complaint to the log.
    ///
    /// # Safety
    /// The connection is open, and the registration belongs to it and is not used again.
    pub unsafe fn deregister(&self, connection: Connection, registration: Registration) {
        // SAFETY: the caller's promise.
        unsafe { call!(self.table.deregister, connection.0, registration.0) };
    }

    /// Closes one end of a connection.
    ///
    /// # Safety
    /// It is open, and neither it nor any of its requests is used again.
    pub unsafe fn close(&self, connection: Connection, is_sending: bool) {
        let close = if is_sending { self.table.close_send } else { self.table.close_receive };
        // SAFETY: the caller's promise.
        unsafe { call!(close, connection.0) };
    }

    /// Closes a listener.
    ///
    /// # Safety
    /// It is open, and is not used again.
    pub unsafe fn close_listener(&self, listener: Listener) {
        // SAFETY: the caller's promise.
        unsafe { call!(self.table.close_listen, listener.0) };
    }
}

/// NCCL's `ncclProfilerCallback_t`, through which a plugin reports events of its own.
extern "C" fn ignore_event(_: *mut Pointer, _: c_int, _: Pointer, _: i64, _: Pointer) -> c_int {
    0
}
