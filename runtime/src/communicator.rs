//! One rank's handle on a group of ranks.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use hocket_plan::abi::{
    BlockState, Failure, MAX_THREADS, MIN_THREADS, Slicing, Status, VECTOR_BYTES, Work, Workspace,
};
use hocket_plan::{Collective, DataType, Kind, Machine, Operator, Rank};
use rustc_hash::FxHashMap;

use crate::call::Subject;
use crate::device::{self, Device, Launch, Memory};
use crate::error::{Error, Result, out_of_memory, usage};
use crate::meeting::Meeting;
use crate::operands::Operands;
use crate::prepared::{CallKey, Loaded, Plan, digest, kernel_spec};
use crate::{
    Backend, Buffer, Call, Choice, Config, Hardware, Programs, Query, Recipe, Stream, View, cpu,
    cuda,
};

/// The clock starts this near the point where flags repeat, so every long run exercises that path.
const FIRST_CLOCK: u64 = (1 << 32) - 4096;

/// One rank of a group. Each rank's calls run in order, and all ranks must make the same calls.
///
/// On a GPU a call returns once it is queued on the rank's [`Stream`]. On the CPU it runs on the
/// calling thread. Either way, each rank needs a thread of its own.
pub struct Communicator {
    rank: Rank,
    hardware: Hardware,
    programs: Arc<dyn Programs>,
    meeting: Arc<Meeting>,
    layout: Workspace,
    workspace: Memory,
    /// What a barrier reduces.
    pub(crate) token: Option<Buffer>,
    windows: u64,
    algorithms: Vec<(String, Rank, Arc<Collective>)>,
    loaded: FxHashMap<(Recipe, DataType, Operator), Arc<Loaded>>,
    plans: FxHashMap<CallKey, Plan>,
    device: Arc<dyn Device>,
}

impl Communicator {
    /// Makes all ranks of a group in this process.
    pub fn local(ranks: u32, config: &Config, programs: Arc<dyn Programs>) -> Result<Vec<Self>> {
        Machine::new(ranks, config.nodes).map_err(Error::Usage)?;
        let meeting = Arc::new(Meeting::new(ranks, config.timeout));
        let (devices, hardware, staging) = match config.backend.resolved() {
            Backend::Cuda => cuda::open(ranks)?,
            _ => cpu::open(ranks, &meeting)?,
        };
        let hardware = Hardware { nodes: config.nodes, ..hardware };
        let layout = Workspace { ranks, blocks: hardware.blocks, staging };
        let workspaces = devices[0].allocate_window(layout.bytes())?;
        let state =
            BlockState { clock: FIRST_CLOCK, previous_clock: FIRST_CLOCK, ..BlockState::default() };
        let states = vec![state; layout.blocks as usize];

        let open = |(device, rank): (Arc<dyn Device>, Rank)| {
            let workspace = workspaces.clone().of_rank(rank);
            // SAFETY: the states are inside the new workspace, which nothing uses yet.
            unsafe {
                device.write(workspace.address + Workspace::STATES, bytemuck::cast_slice(&states))
            }?;
            let token =
                Buffer::new(device.clone(), device.allocate(VECTOR_BYTES)?, None, DataType::U32, 4);
            Ok(Self {
                rank,
                hardware: hardware.clone(),
                programs: programs.clone(),
                meeting: meeting.clone(),
                layout,
                workspace,
                token: Some(token),
                windows: 0,
                algorithms: Vec::new(),
                loaded: FxHashMap::default(),
                plans: FxHashMap::default(),
                device,
            })
        };
        devices.into_iter().zip((0..).map(Rank)).map(open).collect()
    }

    /// This rank.
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.hardware.ranks
    }

    /// What the ranks run on.
    pub fn hardware(&self) -> &Hardware {
        &self.hardware
    }

    /// The stream that calls are queued on, unless they run on the CPU.
    pub fn stream(&self) -> Option<Stream> {
        self.device.stream().cloned()
    }

    /// A plain buffer, whose elements are unspecified.
    pub fn allocate(&self, data_type: DataType, len: usize) -> Result<Buffer> {
        let memory = self.device.allocate(bytes_of(data_type, len)?)?;
        Ok(Buffer::new(self.device.clone(), memory, None, data_type, len))
    }

    /// A registered buffer, which peers address directly. All ranks make it together, and use the
    /// same elements of it in a call.
    pub fn window(&mut self, data_type: DataType, len: usize) -> Result<Buffer> {
        let bytes = bytes_of(data_type, len)?;
        let window = self
            .meeting
            .attend(digest(("window", bytes)), || self.device.allocate_window(bytes).map(Some))?;
        self.windows += 1;
        let memory = window.expect("the meeting made one").of_rank(self.rank);
        Ok(Buffer::new(self.device.clone(), memory, Some(self.windows), data_type, len))
    }

    /// Memory that something else allocated, as a plain buffer. `owner` is dropped with the buffer.
    ///
    /// # Safety
    /// `address` points to `len` aligned elements on this rank's device. They stay valid, and nothing
    /// else uses them, while calls on them run.
    pub unsafe fn adopt(
        &self,
        address: u64,
        data_type: DataType,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Buffer {
        Buffer::new(
            self.device.clone(),
            Memory { address, stride: 0, _owner: Arc::new(owner) },
            None,
            data_type,
            len,
        )
    }

    /// Waits for the calls so far, and says whether they succeeded.
    pub fn synchronize(&self) -> Result<()> {
        self.device.synchronize()?;
        self.check_health()
    }

    /// Makes this rank's calls give up at their next long wait, and with them its peers'.
    pub fn abort(&self) {
        self.device.status()[std::mem::offset_of!(Status, abort) / 8].store(1, Ordering::Relaxed);
        self.meeting.cancel(format!("rank {} aborted", self.rank));
        let poison = u64::from(self.rank.0) + 1;
        for peer in (0..self.ranks()).filter(|&peer| peer != self.rank.0) {
            let distance = u64::from(peer)
                .wrapping_sub(self.rank.0.into())
                .wrapping_mul(self.workspace.stride);
            // SAFETY: this is a word of a peer's workspace that exists to be written by other ranks.
            unsafe {
                self.device
                    .post(self.workspace.address.wrapping_add(distance) + Workspace::POISON, poison)
            };
        }
    }

    /// Makes a call. A rank whose collective has no use for a buffer may pass `None`. The call is in
    /// place if the buffers overlap as they do for NCCL.
    pub fn run(&mut self, call: &Call, input: Option<View>, output: Option<View>) -> Result<()> {
        self.check_health()?;
        let (key, operands) = self.plan(call, input, output)?;
        let Plan { loaded, choice } = &self.plans[&key];
        if operands.part_bytes == 0 {
            return Ok(());
        }
        let program = &loaded.program;
        let slicing = Slicing::new(
            program,
            &self.layout,
            operands.part_bytes,
            choice.blocks / program.widest,
            choice.slice_bytes,
        );
        let Some(slicing) = slicing else {
            return usage(format!(
                "{} does not fit in the communicator's scratch with the {} protocol",
                program.name, choice.recipe.protocol
            ));
        };

        let address = |view: Option<View>| {
            view.map_or((0, 0), |view| (view.address(), view.buffer.memory.stride))
        };
        let ((input, input_stride), (output, output_stride)) =
            (address(operands.input), address(operands.output));
        let shared = |view: Option<View>, is_shared| {
            view.filter(|_| is_shared).map(|view| (view.buffer.window, view.start))
        };
        let windows = [
            shared(operands.input, program.registered.input),
            shared(operands.output, program.registered.output),
        ];
        let work = Work {
            input,
            input_stride,
            output,
            output_stride,
            fingerprint: (digest((loaded.identity, slicing, windows)) >> 32) as u32,
            status: self.device.status().as_ptr() as u64,
            timeout_ns: self
                .meeting
                .timeout
                .and_then(|timeout| timeout.as_nanos().try_into().ok())
                .unwrap_or(u64::MAX),
            factor: call.factor.map_or(0, |(bits, _)| bits),
            ..loaded.work(&self.layout, &self.workspace, &slicing)
        };
        let launch = Launch {
            kernel: &loaded.kernel,
            blocks: work.blocks,
            works: &mut [work],
            threads: choice.threads,
            is_aligned: (input | output | operands.part_bytes).is_multiple_of(VECTOR_BYTES),
            peers: &program.peers,
        };
        // SAFETY: the program is verified, its buffers have the lengths that its collective needs, the
        // slicing fits the workspace, and device memory is freed only after the calls queued before.
        unsafe { self.device.launch(launch) }?;
        self.check_health()
    }

    /// How a call would be run. Like the call, this compiles what it needs together with the peers.
    pub fn choice(
        &mut self,
        call: &Call,
        input: Option<View>,
        output: Option<View>,
    ) -> Result<Choice> {
        let (key, _) = self.plan(call, input, output)?;
        Ok(self.plans[&key].choice.clone())
    }

    /// Checks a call, and makes sure that `plans` has its key.
    fn plan<'v>(
        &mut self,
        call: &Call,
        input: Option<View<'v>>,
        output: Option<View<'v>>,
    ) -> Result<(CallKey, Operands<'v>)> {
        if call.root.0 >= self.ranks() {
            return usage(format!(
                "the root, {}, is not one of the {} ranks",
                call.root,
                self.ranks()
            ));
        }
        if [input, output]
            .iter()
            .flatten()
            .any(|view| !Arc::ptr_eq(&view.buffer.device, &self.device))
        {
            return usage("a buffer belongs to another rank or communicator");
        }
        let standard;
        let (algorithm, collective) = match call.subject {
            Subject::Standard(kind) => {
                standard = Collective::standard(kind, self.ranks(), call.root);
                (None, &standard)
            }
            Subject::Algorithm(name) => {
                let index = self.find_algorithm(name, call.root)?;
                (Some(index), &*self.algorithms[index].2)
            }
        };
        let kind = collective.kind();
        let operator = if kind.is_none_or(Kind::reduces) { call.operator } else { Operator::Sum };
        let operands = Operands::check(collective, self.rank, operator, input, output)?;
        match operator {
            Operator::Avg | Operator::PreMulSum if kind.is_none() => {
                return usage(format!("{operator} needs a standard collective"));
            }
            Operator::PreMulSum
                if call.factor.is_none_or(|(_, bytes)| bytes != operands.data_type.bytes()) =>
            {
                return usage(format!(
                    "a pre-multiplied sum needs a factor of type {}",
                    operands.data_type
                ));
            }
            _ => {}
        }
        let parts = collective.input_parts().max(collective.output_parts());
        let key = CallKey {
            kind,
            algorithm,
            root: if kind.is_some_and(Kind::has_root) { call.root } else { Rank(0) },
            bytes: (operands.part_bytes * u64::from(parts)).next_power_of_two(),
            registered: operands.registered,
            in_place: operands.may_alias,
            data_type: operands.data_type,
            operator,
            tuning: call.tuning,
        };
        if !self.plans.contains_key(&key) {
            let choice = self.select(&key)?;
            let loaded = self.load(&choice.recipe, &key)?;
            tracing::info!(rank = self.rank.0, bytes = key.bytes, ?choice, "chose");
            self.plans.insert(key, Plan { loaded, choice });
        }
        Ok((key, operands))
    }

    fn find_algorithm(&mut self, name: &str, root: Rank) -> Result<usize> {
        if let Some(index) =
            self.algorithms.iter().position(|known| known.0 == name && known.1 == root)
        {
            return Ok(index);
        }
        let collective =
            self.meeting.excused(|| self.programs.collective(name, &self.hardware, root))?;
        self.algorithms.push((name.into(), root, Arc::new(collective)));
        Ok(self.algorithms.len() - 1)
    }

    fn select(&self, key: &CallKey) -> Result<Choice> {
        let CallKey { kind, root, bytes, registered, in_place, tuning, .. } = *key;
        let max_blocks = tuning.max_blocks.unwrap_or(u32::MAX).min(self.hardware.blocks);
        if let Some(blocks) =
            tuning.blocks.or(Some(max_blocks)).filter(|blocks| !(1..=max_blocks).contains(blocks))
        {
            return usage(format!(
                "this call can use 1 to {} blocks, not {blocks}",
                max_blocks.max(1)
            ));
        }
        if tuning.threads.is_some_and(|threads| {
            threads % 32 != 0 || !(MIN_THREADS..=MAX_THREADS).contains(&threads)
        }) {
            return usage(format!(
                "a block has {MIN_THREADS} to {MAX_THREADS} threads, in steps of 32"
            ));
        }
        let algorithm = key.algorithm.map(|index| &*self.algorithms[index].0);
        let hardware = &self.hardware;
        self.programs.select(&Query {
            hardware,
            kind,
            algorithm,
            root,
            bytes,
            registered,
            in_place,
            max_blocks,
            tuning,
        })
    }

    fn load(&mut self, recipe: &Recipe, key: &CallKey) -> Result<Arc<Loaded>> {
        let name = (recipe.clone(), key.data_type, key.operator);
        if let Some(loaded) = self.loaded.get(&name) {
            return Ok(loaded.clone());
        }
        let program = self.meeting.excused(|| self.programs.program(recipe, self.rank))?;
        let lacks_window = (program.registered.input && !key.registered.input)
            || (program.registered.output && !key.registered.output);
        let objection = match () {
            _ if lacks_window => Some("needs registered buffers"),
            _ if key.in_place && !program.in_place => {
                Some("needs two registered buffers that do not overlap")
            }
            _ if program.widest > recipe.lanes => {
                Some("has more lanes than the call may use blocks")
            }
            _ if program.scratch.slots[2] > 0 && !self.hardware.keeps_lines_whole => Some(
                "uses the lines protocol, but 128-byte stores are not known to arrive whole here",
            ),
            _ => None,
        };
        if let Some(objection) = objection {
            return usage(format!("this schedule of {} {objection}", program.name));
        }

        let identity = digest(&name);
        let spec = kernel_spec(&program, key.data_type, key.operator);
        let table = bytemuck::cast_slice(&program.table);
        let (kernel, table) =
            self.device.load(&*self.programs, &spec, table, &self.meeting, identity)?;
        let loaded = Arc::new(Loaded { program, kernel, table, identity });
        self.loaded.insert(name, loaded.clone());
        Ok(loaded)
    }

    fn check_health(&self) -> Result<()> {
        device::failure(self.device.status())
            .map_or(Ok(()), |status| Err(Error::Poisoned(self.explain(&status))))
    }

    fn explain(&self, status: &Status) -> String {
        let loaded = self.loaded.values().find(|loaded| loaded.table.address == status.table);
        let program = &loaded.expect("tables live as long as the communicator").program;
        let (awaited, origin) = program.blame(status.entry as usize);
        let place =
            origin.map_or_else(|| format!("in {}", program.name), |origin| format!("at {origin}"));
        let (rank, peer, call) = (self.rank, status.peer, status.call);
        match Failure::from_repr(status.failure) {
            Some(Failure::TimedOut) => {
                let awaited =
                    awaited.map_or("another of its lanes".into(), |peer| format!("rank {peer}"));
                let waited = self.meeting.timeout.unwrap_or_default();
                format!("rank {rank} waited {waited:?} for {awaited} {place}, in call {call}")
            }
            Some(Failure::Mismatch) => format!(
                "ranks {rank} and {peer} disagree on call {call}: its collective, count, type, operator, root, window or tuning differs"
            ),
            Some(Failure::PeerFailed) => {
                format!("rank {rank} gave up {place}, in call {call}, because rank {peer} had")
            }
            _ => format!("rank {rank} was aborted {place}, in call {call}"),
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.abort();
        }
        // Queued calls still use the tables, the kernels and the workspace.
        if let Err(error) = self.device.synchronize() {
            tracing::warn!("rank {} could not finish its calls: {error}", self.rank);
        }
        self.meeting.cancel(format!("rank {} has left", self.rank));
    }
}

fn bytes_of(data_type: DataType, len: usize) -> Result<u64> {
    const MAX_BYTES: u64 = 1 << 46;
    let bytes = (len as u64).saturating_mul(data_type.bytes() as u64);
    if bytes > MAX_BYTES { Err(out_of_memory(bytes, "any")) } else { Ok(bytes.max(1)) }
}
