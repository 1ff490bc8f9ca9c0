//! The calls that a program can make. Most stand for the function of the CUDA driver with a similar
//! name, and their fields are that function's arguments.

#![allow(missing_docs, reason = "the calls and their arguments are CUDA's")]

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::code::Refusal;
use crate::description::{Description, GpuId, ProcessId, Statistics};

/// The addresses that the driver gives to GPU memory. No ordinary allocation of a process lies
/// here.
pub const DEVICE_ADDRESSES: std::ops::Range<u64> = 1 << 60..1 << 61;
/// The sizes and addresses of virtual memory and of multicast objects are multiples of this.
pub const GRANULARITY: u64 = 2 << 20;
/// The bits of `CUmemAllocationHandleType`.
pub const DESCRIPTOR_HANDLE: u32 = 1;
pub const FABRIC_HANDLE: u32 = 8;

/// Stands for a stream, an event, a module or any other object of the driver.
pub type Handle = u64;

#[derive(Serialize, Deserialize)]
pub struct Call {
    pub caller: Caller,
    pub request: Request,
}

/// The calling thread, and what it has set.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Caller {
    pub process: ProcessId,
    pub thread: u64,
    /// The GPU of the current context.
    pub context: Option<GpuId>,
    pub capture_mode: CaptureMode,
}

impl Caller {
    /// This process, for a call that does not depend on the thread.
    pub fn of_process() -> Self {
        let process = ProcessId(std::process::id());
        Self { process, thread: 0, context: None, capture_mode: CaptureMode::Relaxed }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

pub type Reply = Result<Value, Refusal>;

#[derive(Debug, Serialize, Deserialize)]
pub enum Value {
    Words(Vec<u64>),
    Bytes(Vec<u8>),
    Description(Description),
    Statistics(Statistics),
}

impl Value {
    pub const NOTHING: Self = Self::Words(Vec::new());

    pub fn word(word: u64) -> Self {
        Self::Words(vec![word])
    }

    pub fn words(&self) -> &[u64] {
        match self {
            Self::Words(words) => words,
            _ => &[],
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Describe,
    Statistics,
    /// Makes the process known. When the connection that carried this closes, the process has
    /// ended.
    Attach {
        visible: Vec<GpuId>,
    },
    /// Says which rank runs a table, and which line of its algorithm each entry comes from.
    SourceMap {
        table: Vec<u8>,
        rank: u32,
        lines: Vec<Option<String>>,
    },
    Memory(MemoryRequest),
    Module(ModuleRequest),
    Stream(StreamRequest),
    Nic(NicRequest),
}

#[derive(Serialize, Deserialize)]
pub enum MemoryRequest {
    Allocate {
        bytes: u64,
    },
    Free {
        address: u64,
    },
    Info,
    AddressRange {
        address: u64,
    },
    CanAccessPeer {
        gpu: GpuId,
        peer: GpuId,
    },
    EnablePeerAccess {
        peer: GpuId,
    },
    CreatePool {
        gpu: GpuId,
    },
    DestroyPool {
        pool: Handle,
    },
    /// The program has mapped `file` at `address`.
    AllocateHost {
        address: u64,
        bytes: u64,
        file: PathBuf,
    },
    FreeHost {
        address: u64,
    },
    /// `file` identifies the file that is mapped at the address, if other processes may share it.
    RegisterHost {
        address: u64,
        bytes: u64,
        file: Option<FileRange>,
    },
    UnregisterHost {
        address: u64,
    },
    Reserve {
        bytes: u64,
        alignment: u64,
    },
    Unreserve {
        address: u64,
        bytes: u64,
    },
    Create {
        bytes: u64,
        gpu: GpuId,
        handle_types: u32,
    },
    Release {
        handle: Handle,
    },
    Retain {
        address: u64,
    },
    Map {
        address: u64,
        bytes: u64,
        offset: u64,
        handle: Handle,
    },
    Unmap {
        address: u64,
        bytes: u64,
    },
    /// Each GPU is given or denied access.
    SetAccess {
        address: u64,
        bytes: u64,
        gpus: Vec<(GpuId, bool)>,
    },
    Export {
        handle: Handle,
        handle_type: u32,
    },
    Import {
        token: u64,
        handle_type: u32,
    },
    ExportDmaBuf {
        address: u64,
        bytes: u64,
    },
    CreateMulticast {
        gpus: u32,
        bytes: u64,
        handle_types: u32,
    },
    AddToMulticast {
        object: Handle,
        gpu: GpuId,
    },
    BindToMulticast {
        object: Handle,
        offset: u64,
        address: u64,
        bytes: u64,
    },
    UnbindFromMulticast {
        object: Handle,
        gpu: GpuId,
        offset: u64,
        bytes: u64,
    },
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileRange {
    pub device: String,
    pub inode: u64,
    pub offset: u64,
}

#[derive(Serialize, Deserialize)]
pub enum ModuleRequest {
    /// Compiles PTX for the current context's GPU, without loading it.
    Assemble {
        ptx: String,
    },
    Load {
        ptx: String,
    },
    Unload {
        module: Handle,
    },
    /// Returns the function's handle, followed by the start and the end of each parameter.
    Function {
        module: Handle,
        name: String,
    },
    AllowDynamicShared {
        function: Handle,
        bytes: u32,
    },
    Registers {
        function: Handle,
    },
    ResidentClusters {
        function: Handle,
        cluster: u32,
    },
}

#[derive(Serialize, Deserialize)]
pub enum StreamRequest {
    Create {
        is_blocking: bool,
    },
    Destroy {
        stream: Handle,
    },
    Id {
        stream: Handle,
    },
    Query {
        stream: Handle,
    },
    Synchronize {
        stream: Handle,
    },
    SynchronizeContext,
    Submit {
        stream: Handle,
        work: Vec<WorkRequest>,
    },
    /// Copies to pageable memory, and returns the bytes.
    Download {
        stream: Handle,
        address: u64,
        bytes: u64,
    },
    AllocateFromPool {
        stream: Handle,
        pool: Handle,
        bytes: u64,
    },
    /// Ends the host function that was returned last, and waits for the next one.
    NextHostFunction,

    CreateEvent {
        is_timed: bool,
    },
    DestroyEvent {
        event: Handle,
    },
    RecordEvent {
        event: Handle,
        stream: Handle,
    },
    WaitEvent {
        stream: Handle,
        event: Handle,
        is_external: bool,
    },
    QueryEvent {
        event: Handle,
    },
    SynchronizeEvent {
        event: Handle,
    },
    ElapsedTime {
        start: Handle,
        end: Handle,
    },

    BeginCapture {
        stream: Handle,
        mode: CaptureMode,
    },
    EndCapture {
        stream: Handle,
    },
    /// Returns the status, and during a capture its graph and the nodes that the stream ends in.
    CaptureInfo {
        stream: Handle,
    },
    AddCaptureDependencies {
        stream: Handle,
        nodes: Vec<Handle>,
    },
    AddEventRecordNode {
        graph: Handle,
        after: Vec<Handle>,
        event: Handle,
    },
    /// Adds or removes the edges from the first node of each pair to the second.
    ChangeEdges {
        graph: Handle,
        edges: Vec<[Handle; 2]>,
        adds: bool,
    },
    Instantiate {
        graph: Handle,
    },
    DestroyGraph {
        graph: Handle,
    },
    LaunchGraph {
        executable: Handle,
        stream: Handle,
    },
}

#[derive(Serialize, Deserialize)]
pub enum WorkRequest {
    Kernel(LaunchRequest),
    Copy {
        to: u64,
        from: u64,
        bytes: u64,
    },
    /// A copy from pageable memory.
    Upload {
        to: u64,
        data: Vec<u8>,
    },
    /// Repeats the four bytes of `pattern`.
    Fill {
        address: u64,
        bytes: u64,
        pattern: u32,
    },
    Store {
        address: u64,
        word: u64,
    },
    Await {
        address: u64,
        at_least: u64,
    },
    HostFunction {
        function: u64,
        argument: u64,
    },
    Free {
        address: u64,
    },
}

#[derive(Serialize, Deserialize)]
pub struct LaunchRequest {
    pub function: Handle,
    pub parameters: Vec<u8>,
    pub blocks: u32,
    pub threads: u32,
    pub cluster: u32,
    pub dynamic_shared_bytes: u32,
    pub may_start_early: bool,
}

#[derive(Serialize, Deserialize)]
pub enum NicRequest {
    /// Returns a new endpoint on a NIC. When the connection that carried this closes, the endpoint
    /// is closed.
    Open {
        name: String,
    },
    /// Returns the region's key.
    Register {
        endpoint: Handle,
        address: u64,
        bytes: u64,
    },
    Deregister {
        key: Handle,
    },
    /// Adds an mlx5 queue to the endpoint `peer`, and returns its number. `fields` are those of a
    /// `NicQueue`, and `first` is the number of the first entry.
    AddQueue {
        endpoint: Handle,
        peer: Handle,
        fields: [u64; 8],
        first: u64,
    },
    /// Posts transfers, and returns the tickets of those that have completed.
    Progress {
        endpoint: Handle,
        posts: Vec<Post>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Post {
    pub ticket: u64,
    /// The peer's endpoint, the key of its region, and the offset in that region.
    pub peer: Handle,
    pub key: Handle,
    pub offset: u64,
    pub transfer: Transfer,
}

/// Puts and gets name local memory by a region's key and an address in that region.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Transfer {
    Put { key: Handle, address: u64, bytes: u32 },
    Get { key: Handle, address: u64, bytes: u32 },
    Store(u64),
}
