//! One process's use of the driver. This hands each call to the part that it concerns.

use std::cell::RefCell;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use hocket_virtual_protocol::{
    Caller, Code, GpuId, Handle, MemoryRequest, ModuleRequest, ProcessId, Refusal, StreamRequest,
    WorkRequest,
};

use super::answer::{Answer, Result};
use super::graph::NodeKind;
use super::host_memory::HostMemory;
use super::memory::DeviceMemory;
use super::modules::{Assembler, Modules};
use super::multicast;
use super::queue::{HostCall, Owner};
use super::shared::{Finding, Shared};
use super::streams::{Streams, context_of};
use super::virtual_memory::VirtualMemory;
use super::work::Work;
use crate::executor::KernelFault;
use crate::model::{AddressSpace, Completion};

/// A copy from pageable memory waits for its stream if it is longer than this.
const STAGED_COPY_BYTES: usize = 64 << 10;
const MAX_BATCH: usize = 255;

pub struct Process {
    id: ProcessId,
    first_gpu: GpuId,
    space: Rc<RefCell<AddressSpace>>,
    memory: DeviceMemory,
    virtual_memory: VirtualMemory,
    modules: Modules,
    streams: Streams,
    /// The fault that has made a GPU's context unusable. Every later call in that context fails.
    faults: BTreeMap<GpuId, Refusal>,
    /// The GPUs on which a call is waiting for all kernels, by the thread of that call. No other
    /// thread can launch on such a GPU meanwhile.
    draining: BTreeMap<u64, GpuId>,
    host_calls: VecDeque<HostCall>,
    running_host_call: Option<HostCall>,
}

impl Process {
    pub fn new(id: ProcessId, visible: &[GpuId]) -> Result<Self> {
        let space = Rc::<RefCell<AddressSpace>>::default();
        Ok(Self {
            id,
            first_gpu: *visible
                .first()
                .ok_or_else(|| Code::NoDevice.because("no GPU is visible"))?,
            memory: DeviceMemory::new(space.clone()),
            virtual_memory: VirtualMemory::new(space.clone(), visible.to_vec()),
            space,
            modules: Modules::default(),
            streams: Streams::default(),
            faults: BTreeMap::new(),
            draining: BTreeMap::new(),
            host_calls: VecDeque::new(),
            running_host_call: None,
        })
    }

    pub fn space(&self) -> &Rc<RefCell<AddressSpace>> {
        &self.space
    }

    /// Gives each of the process's queues its turn, and returns whether any has tasks left.
    pub fn advance(&mut self, shared: &mut Shared) -> bool {
        let mut owner =
            Owner { process: self.id, space: &self.space, host_calls: &mut self.host_calls };
        let mut has_tasks = false;
        for queue in self.streams.queues() {
            let mut queue = queue.borrow_mut();
            match self.faults.entry(queue.gpu) {
                Entry::Occupied(_) => queue.cancel(&mut shared.world),
                Entry::Vacant(fault) => {
                    let outcome = queue.advance(&mut shared.world, &mut owner);
                    if let Err(KernelFault { code, cause }) = outcome {
                        fault.insert(code.because(&cause));
                        shared.findings.push(Finding::Fault(cause));
                    }
                }
            }
            has_tasks |= !queue.is_empty();
        }
        has_tasks
    }

    /// Stops all that the process has running, as its death does.
    pub fn end(mut self, shared: &mut Shared) {
        self.streams.queues().iter().for_each(|queue| queue.borrow_mut().cancel(&mut shared.world));
    }

    pub fn check_context(&self, caller: &Caller) -> Result<()> {
        caller.context.and_then(|gpu| self.faults.get(&gpu)).cloned().map_or(Ok(()), Err)
    }

    /// Runs a call that first waits for all kernels of the current context.
    fn after_kernels(&mut self, caller: &Caller, call: impl FnOnce(&mut Self) -> Result) -> Result {
        let gpu = context_of(caller)?;
        if self.streams.has_kernels(gpu) {
            self.draining.insert(caller.thread, gpu);
            return Ok(Answer::Later);
        }
        self.draining.remove(&caller.thread);
        call(self)
    }

    pub fn memory_call(
        &mut self,
        shared: &mut Shared,
        caller: &Caller,
        request: &MemoryRequest,
    ) -> Result {
        use MemoryRequest::*;
        if matches!(
            request,
            Allocate { .. }
                | Free { .. }
                | AllocateHost { .. }
                | FreeHost { .. }
                | RegisterHost { .. }
                | UnregisterHost { .. }
        ) {
            self.streams.captures.check_unsafe_call(caller)?;
        }
        let (space, process) = (&self.space.clone(), self.id);
        let (host, memory, mapper) =
            (HostMemory { space, process }, &mut self.memory, &mut self.virtual_memory);
        match *request {
            Allocate { bytes } => memory.allocate(shared, context_of(caller)?, bytes),
            Free { address } => self.after_kernels(caller, |own| own.memory.free(address)),
            Info => {
                let gpu = context_of(caller)?;
                Answer::words([shared.free_bytes(gpu), shared.world.hardware.gpu(gpu).memory_bytes])
            }
            AddressRange { address } => {
                context_of(caller).and_then(|_| memory.address_range(address))
            }
            CanAccessPeer { gpu, peer } => {
                Answer::word((gpu != peer && shared.world.hardware.has_peer_path(gpu, peer)).into())
            }
            EnablePeerAccess { peer } => {
                memory.enable_peer_access(shared, context_of(caller)?, peer)
            }
            CreatePool { gpu } => memory.create_pool(gpu),
            DestroyPool { pool } => memory.destroy_pool(pool),
            AllocateHost { address, bytes, ref file } => {
                host.allocate(context_of(caller)?, address, bytes, file)
            }
            FreeHost { address } => self.after_kernels(caller, |_| host.unpin(address, true)),
            RegisterHost { address, bytes, ref file } => {
                host.register(shared, context_of(caller)?, address, bytes, file.as_ref())
            }
            UnregisterHost { address } => {
                self.after_kernels(caller, |_| host.unpin(address, false))
            }
            Reserve { bytes, alignment } => mapper.reserve(shared, bytes, alignment),
            Unreserve { address, bytes } => mapper.unreserve(address, bytes),
            Create { bytes, gpu, handle_types } => mapper.create(shared, bytes, gpu, handle_types),
            Release { handle } => mapper.release(handle),
            Retain { address } => mapper.retain(address),
            Map { address, bytes, offset, handle } => mapper.map(address, bytes, offset, handle),
            Unmap { address, bytes } => mapper.unmap(address, bytes),
            SetAccess { address, bytes, ref gpus } => {
                mapper.set_access(shared, address, bytes, gpus)
            }
            Export { handle, handle_type } => mapper.export(shared, handle, handle_type),
            Import { token, handle_type } => mapper.import(shared, token, handle_type),
            ExportDmaBuf { address, bytes } => mapper.export_dma_buf(address, bytes),
            CreateMulticast { gpus, bytes, handle_types } => multicast::create(
                mapper,
                shared,
                caller.context.unwrap_or(self.first_gpu),
                gpus,
                bytes,
                handle_types,
            ),
            AddToMulticast { object, gpu } => multicast::add_gpu(mapper, shared, object, gpu),
            BindToMulticast { object, offset, address, bytes } => {
                multicast::bind(mapper, shared, object, offset, address, bytes)
            }
            UnbindFromMulticast { object, gpu, offset, bytes } => {
                multicast::unbind(mapper, object, gpu, offset, bytes)
            }
        }
    }

    pub fn module_call(
        &mut self,
        shared: &mut Shared,
        assembler: &mut Assembler,
        caller: &Caller,
        request: &ModuleRequest,
    ) -> Result {
        use ModuleRequest::*;
        let gpu = context_of(caller)?;
        match *request {
            Assemble { ref ptx } => assembler.assemble(shared, gpu, ptx).and(Answer::DONE),
            Load { ref ptx } => self.after_kernels(caller, |own| {
                own.modules.load(assembler.assemble(shared, gpu, ptx)?, gpu)
            }),
            Unload { module } => self.after_kernels(caller, |own| own.modules.unload(module)),
            Function { module, ref name } => self.modules.function(module, name),
            AllowDynamicShared { function, bytes } => {
                self.modules.allow_dynamic_shared(shared, function, bytes)
            }
            Registers { function } => self.modules.registers(function),
            ResidentClusters { function, cluster } => {
                self.modules.resident_clusters(shared, function, cluster)
            }
        }
    }

    pub fn stream_call(
        &mut self,
        shared: &mut Shared,
        caller: &Caller,
        request: &StreamRequest,
    ) -> Result {
        use StreamRequest::*;
        let (streams, world) = (&mut self.streams, &mut shared.world);
        let mut resolve = |stream| streams.resolve(caller, stream);
        match *request {
            Create { is_blocking } => streams.create(context_of(caller)?, is_blocking),
            Destroy { stream } => streams.destroy(stream),
            Id { stream } => Answer::word(resolve(stream)?.0),
            Query { stream } | Synchronize { stream } => {
                let (stream, _) = resolve(stream)?;
                let ends = streams.end_of(stream)?;
                self.wait_or_query(caller, ends, matches!(request, Synchronize { .. }))
            }
            QueryEvent { event } | SynchronizeEvent { event } => {
                let ends = streams.end_of_event(event)?;
                self.wait_or_query(caller, ends, matches!(request, SynchronizeEvent { .. }))
            }
            SynchronizeContext => {
                streams.captures.check_context(context_of(caller)?)?;
                Answer::after(streams.end_of_context(context_of(caller)?))
            }
            Submit { stream, ref work } => self.submit(shared, caller, stream, work),
            Download { stream, address, bytes } => {
                let (stream, to) = (resolve(stream)?, Rc::<RefCell<Vec<u8>>>::default());
                streams.captures.check_stream(stream.0, Code::CaptureUnsupported)?;
                check_range(&self.space, address, bytes)?;
                let end = streams.submit(
                    world,
                    stream,
                    Work::Download { to: to.clone(), from: address, bytes },
                )?;
                Ok(Answer::After(Vec::from_iter(end), to))
            }
            AllocateFromPool { stream, pool, bytes } => {
                let stream = resolve(stream)?;
                if !streams.captures.is_capturing(stream.0) {
                    streams.captures.check_unsafe_call(caller)?;
                }
                let address = self.memory.allocate_from_pool(shared, pool, bytes)?;
                streams
                    .submit(&mut shared.world, stream, Work::Allocate(address))
                    .and(Answer::word(address))
            }
            NextHostFunction => self.next_host_call(shared),

            CreateEvent { is_timed } => streams.create_event(context_of(caller)?, is_timed),
            DestroyEvent { event } => streams.destroy_event(event),
            RecordEvent { event, stream } => {
                resolve(stream).and_then(|it| streams.record_event(world, event, it))
            }
            WaitEvent { stream, event, is_external } => {
                resolve(stream).and_then(|it| streams.wait_event(world, it, event, is_external))
            }
            ElapsedTime { start, end } => streams.elapsed_time([start, end]),

            BeginCapture { stream, mode } => {
                resolve(stream).and_then(|it| streams.begin_capture(caller, it, mode))
            }
            EndCapture { stream } => {
                resolve(stream).and_then(|it| streams.captures.end(caller, it.0))
            }
            CaptureInfo { stream } => resolve(stream).and_then(|it| streams.captures.info(it.0)),
            AddCaptureDependencies { stream, ref nodes } => {
                resolve(stream).and_then(|it| streams.captures.add_dependencies(it.0, nodes))
            }
            AddEventRecordNode { graph, ref after, event } => {
                let (gpu, graph) =
                    (streams.gpu_of_event(event)?, streams.captures.graphs.get_mut(graph)?);
                graph.check_nodes(after)?;
                Answer::word(graph.add(gpu, NodeKind::RecordEvent(event), after.iter().copied()))
            }
            ChangeEdges { graph, ref edges, adds } => {
                let graph = streams.captures.graphs.get_mut(graph)?;
                edges.iter().try_for_each(|&edge| graph.change_edge(edge, adds)).and(Answer::DONE)
            }
            Instantiate { graph } => streams.instantiate(graph),
            DestroyGraph { graph } => streams.destroy_graph(graph),
            LaunchGraph { executable, stream } => match resolve(stream)? {
                (_, gpu) if self.draining.values().any(|&it| it == gpu) => Ok(Answer::Later),
                (stream, _) => streams.launch_graph(world, executable, stream),
            },
        }
    }

    fn wait_or_query(&mut self, caller: &Caller, ends: Vec<Rc<Completion>>, waits: bool) -> Result {
        self.streams.captures.check_unsafe_call(caller)?;
        Code::NotReady.unless(
            waits || ends.iter().all(|end| end.view().is_some()),
            "the work has not ended",
        )?;
        Answer::after(ends)
    }

    fn next_host_call(&mut self, shared: &mut Shared) -> Result {
        if let Some(call) = self.running_host_call.take() {
            call.completion.complete(call.start);
            shared.world.note_progress();
        }
        let Some(call) = self.host_calls.pop_front() else { return Ok(Answer::Later) };
        shared.world.host.synchronise(&call.start);
        Answer::words(self.running_host_call.insert(call).function)
    }

    fn submit(
        &mut self,
        shared: &mut Shared,
        caller: &Caller,
        stream: Handle,
        all: &[WorkRequest],
    ) -> Result {
        let (stream, gpu) = self.streams.resolve(caller, stream)?;
        if self.draining.values().any(|&it| it == gpu) {
            return Ok(Answer::Later);
        }
        Code::InvalidValue
            .unless((1..=MAX_BATCH).contains(&all.len()), "a batch has 1 to 255 operations")?;
        let all: Vec<Work> = all
            .iter()
            .map(|it| self.check_work(shared, caller, (stream, gpu), it))
            .collect::<Result<_>>()?;
        let waits =
            matches!(&all[..], [Work::Upload { data, .. }] if data.len() > STAGED_COPY_BYTES);
        let mut last = None;
        for work in all {
            last = self.streams.submit(&mut shared.world, (stream, gpu), work)?;
        }
        Answer::after(last.filter(|_| waits))
    }

    fn check_work(
        &mut self,
        shared: &Shared,
        caller: &Caller,
        (stream, gpu): (Handle, GpuId),
        request: &WorkRequest,
    ) -> Result<Work> {
        let check = |address, bytes| check_range(&self.space, address, bytes);
        let check_word = |address: u64| {
            let is_reachable = self.space.borrow().locate(gpu, address, 8, true).is_ok();
            Code::InvalidValue.unless(
                address.is_multiple_of(8) && is_reachable,
                "the GPU cannot access an aligned word there",
            )
        };
        match *request {
            WorkRequest::Kernel(ref launch) => {
                Ok(Work::Kernel(self.modules.launch(shared, gpu, launch)?.into()))
            }
            WorkRequest::Copy { to, from, bytes } => {
                check(to, bytes).and(check(from, bytes)).map(|()| Work::Copy { to, from, bytes })
            }
            WorkRequest::Upload { to, ref data } => {
                check(to, data.len() as u64).map(|()| Work::Upload { to, data: data[..].into() })
            }
            WorkRequest::Fill { address, bytes, pattern } => {
                check(address, bytes).map(|()| Work::Fill { address, bytes, pattern })
            }
            WorkRequest::Store { address, word } => {
                check_word(address).map(|()| Work::Store { address, word })
            }
            WorkRequest::Await { address, at_least } => {
                check_word(address).map(|()| Work::Await { address, at_least })
            }
            WorkRequest::HostFunction { function, argument } => {
                Ok(Work::HostFunction([function, argument]))
            }
            WorkRequest::Free { address } => {
                Code::InvalidValue.unless(
                    !self.streams.captures.is_capturing(stream),
                    "a graph frees only its own allocations",
                )?;
                self.streams.captures.check_unsafe_call(caller)?;
                self.memory.free_later(address).map(|()| Work::Free(address))
            }
        }
    }
}

fn check_range(space: &RefCell<AddressSpace>, address: u64, bytes: u64) -> Result<()> {
    space
        .borrow()
        .locate_for_copy(address, bytes)
        .map(drop)
        .map_err(|why| Code::InvalidValue.because(why))
}
