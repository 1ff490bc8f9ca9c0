//! The communicators of a Python program, which it names by number.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use hocket::{
    Arguments, Backend, Buffer, Call, Config, Counts, DataType, Error, Experts, Given, Hardware,
    Kind, Library, Operator, Rank, Routing, RowFor, View,
};
use hocket_plan::{Collective, Signature};
use hocket_runtime::interop::{Caller, Embedded, Process, SplitCall, Streams, release_memory};
use hocket_runtime::{Group, Programs};
use serde::{Deserialize, Serialize};
use strum::VariantNames;

use crate::interface::{self, Array, Named, Routed};

static ALL: Mutex<BTreeMap<u64, Arc<Communicator>>> = Mutex::new(BTreeMap::new());

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    id: String,
    rank: Rank,
    ranks: u32,
    /// The GPU's ordinal, or `None` for the CPU.
    gpu: Option<u32>,
    /// In seconds. Zero means no limit.
    timeout: f64,
    invariant: bool,
    topology: Option<String>,
    nodes: Option<u32>,
    transport: Option<String>,
    interface: Option<String>,
    nics: Option<String>,
}

pub struct Communicator {
    process: Process,
    rank: Rank,
    gpu: Option<u32>,
    hardware: Hardware,
    programs: Arc<dyn Programs>,
    /// This is the only lock that is held while a thread waits for other ranks.
    state: Mutex<State>,
    /// Lets another thread abort a call that holds `state`.
    group: Mutex<Option<Group>>,
    /// The addresses of the windows that Python still refers to.
    used_windows: Mutex<Vec<u64>>,
}

struct State {
    /// `None` once the communicator is closed.
    open: Option<Embedded>,
    /// One plain buffer that covers the whole address space.
    everywhere: Buffer,
    windows: Vec<Buffer>,
    /// A call that has only sent so far, with the stream on which it did.
    unreceived: Option<(SplitCall, usize)>,
}

impl State {
    /// Returns the communicator, once any call that has only sent has been completed on `stream`,
    /// or else on that call's own stream.
    fn settled(&mut self, stream: Option<usize>) -> Result<&mut Embedded, Error> {
        let open = self.open.as_mut().ok_or_else(closed)?;
        if let Some((call, own)) = self.unreceived.take() {
            // SAFETY: PyTorch never destroys a stream, and the package keeps the call's tensors.
            unsafe { open.receive_on(streams(&[stream.unwrap_or(own)]), call) }?;
        }
        Ok(open)
    }
}

fn streams(handles: &[usize]) -> Streams<'_> {
    Streams { handles, launched: None, orders_graphs: true }
}

/// What Python needs to know in order to make the output of a call.
#[derive(Serialize)]
pub struct Layout {
    input_parts: u32,
    output_parts: u32,
    /// Whether the call writes all of this rank's output.
    fills_output: bool,
    /// Whether the operator applies, which is so unless the collective only copies.
    reduces: bool,
    signature: Option<Signature>,
    /// Whether a call has to give the length of a row.
    has_rows: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn usage<T>(message: impl Into<String>) -> Result<T, Error> {
    Err(Error::Usage(message.into()))
}

fn closed() -> Error {
    Error::Usage("the communicator is closed".into())
}

fn named<T: FromStr + VariantNames>(name: &str, what: &str) -> Result<T, Error> {
    name.parse().or_else(|_| {
        usage(format!("`{name}` is no {what}: choose one of {}", T::VARIANTS.join(", ")))
    })
}

impl Settings {
    fn config(&self) -> Result<Config, Error> {
        let Ok(timeout) = Duration::try_from_secs_f64(self.timeout) else {
            return usage(format!("the timeout cannot be {} seconds", self.timeout));
        };
        let mut config = Config::default();
        config.backend = if self.gpu.is_some() { Backend::Cuda } else { Backend::Cpu };
        (config.gpu, config.timeout) = (self.gpu, Some(timeout).filter(|it| !it.is_zero()));
        (config.invariant, config.nodes) = (self.invariant, self.nodes);
        config.topology =
            self.topology.as_deref().map(hocket::load_topology).transpose()?.map(Arc::new);
        config.transport =
            self.transport.as_deref().map(|it| named(it, "transport")).transpose()?;
        config.network.interface = self.interface.clone();
        config.network.nics = self.nics.clone();
        Ok(config)
    }
}

/// Sets up one rank, together with the others, and returns the communicator's number.
pub fn join(settings: Settings) -> Result<u64, Error> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let Settings { rank, ranks, gpu, .. } = settings;
    let (config, programs) = (settings.config()?, Library::new().programs());
    let _context = gpu.map(|_| Caller::note());
    let group = Group::join(settings.id.parse()?, rank, ranks, &config.options())?;
    let open = Embedded::from(hocket::Communicator::join(group, &config, programs.clone())?);
    // SAFETY: only the arrays that the program passes to calls are accessed.
    let everywhere = unsafe { open.adopt(0, DataType::U8, usize::MAX, ()) };
    let communicator = Communicator {
        process: Process::current(),
        rank,
        gpu,
        hardware: open.hardware().clone(),
        programs,
        group: Mutex::new(Some(open.host_group().clone())),
        state: Mutex::new(State {
            open: Some(open),
            everywhere,
            windows: Vec::new(),
            unreceived: None,
        }),
        used_windows: Mutex::default(),
    };
    let number = COUNT.fetch_add(1, Ordering::Relaxed);
    lock(&ALL).insert(number, Arc::new(communicator));
    Ok(number)
}

pub fn find(number: u64) -> Result<Arc<Communicator>, Error> {
    match lock(&ALL).get(&number) {
        Some(found) if found.process.is_current() => Ok(found.clone()),
        Some(_) => usage("a forked child cannot use its parent's communicator"),
        None => Err(closed()),
    }
}

/// Waits for a communicator's calls, and leaves its group. A call that another thread is making is
/// aborted. The windows stay until Python has freed them all.
pub fn close(number: u64) {
    let Ok(communicator) = find(number) else { return };
    let _context = communicator.context();
    if communicator.state.try_lock().is_err() {
        communicator.abort();
    }
    lock(&communicator.group).take();
    let mut state = lock(&communicator.state);
    // Peers may be waiting for this rank to pass their data on.
    state.settled(None).ok();
    state.open.take();
    drop(state);
    communicator.forget_if_unused(number);
}

/// Notes that Python no longer refers to a window. The garbage collector calls this at any time, so
/// it waits for nothing. The memory is freed when the next window is made, or with the
/// communicator.
pub fn free(number: u64, address: u64) {
    let Ok(communicator) = find(number) else { return };
    let _context = communicator.context();
    lock(&communicator.used_windows).retain(|&used| used != address);
    communicator.forget_if_unused(number);
}

impl Communicator {
    /// Restores the thread's CUDA context when it is dropped.
    fn context(&self) -> Option<Caller> {
        self.gpu.map(|_| Caller::note())
    }

    fn forget_if_unused(self: Arc<Self>, number: u64) {
        if lock(&self.group).is_none() && lock(&self.used_windows).is_empty() {
            let _entry = lock(&ALL).remove(&number);
        }
    }

    /// # Safety
    /// The stream is alive, and the arrays stay valid while the call runs.
    pub unsafe fn run(&self, call: &interface::Call) -> Result<(), Error> {
        let subject = call.subject.get();
        let own = subject.parse().map_or(Call::algorithm(subject), Call::new);
        let own = own.operator(named::<Operator>(call.operator.get(), "operator")?);
        let (_context, mut state) = (self.context(), lock(&self.state));
        if subject.is_empty() && call.named.get().is_empty() {
            return state.settled(Some(call.stream)).map(drop);
        }
        state.settled(None)?;
        let State { open, everywhere, windows, unreceived } = &mut *state;
        let (mut counts, mut only_sends) = (None, false);
        let view = |array: &Array, name: &str| self.view(array, name, windows, everywhere);
        let side = |it: &Array, name| (!it.data_type.get().is_empty()).then(|| view(it, name));
        let buffers =
            [side(&call.input, "input").transpose()?, side(&call.output, "output").transpose()?];
        let (mut named, mut lists) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for Named(name, given) in call.named.get() {
            let name = name.get();
            match *given {
                interface::Given::Elements(ref it) => named.push((name, view(it, name)?.into())),
                interface::Given::Tensor(ref it, piece) => {
                    lists.entry(name).or_default().push((view(it, name)?, piece))
                }
                interface::Given::Scalar(number) => named.push((name, Given::Scalar(number))),
                interface::Given::RowStride(stride) => named.push((name, Given::RowStride(stride))),
                interface::Given::Routing(ref it, routed) => {
                    only_sends = routed.only_sends;
                    named.push((name, self.routing(view(it, name)?, routed)?.into()))
                }
                interface::Given::Counts(ref it, capacity) => {
                    counts = Some((view(it, name)?, capacity))
                }
            }
        }
        named.extend(lists.iter().map(|(&name, tensors)| (name, Given::List(tensors))));
        let arguments = Arguments { row: call.row, named: &named };
        let (handles, own) = ([call.stream], &own.root(Rank(call.root)));
        let (streams, open) = (streams(&handles), open.as_mut().ok_or_else(closed)?);
        // SAFETY: the caller's promise.
        unsafe {
            match (subject, buffers, &named[..], counts) {
                ("", [Some(given), _], &[(_, Given::Routing(it))], _) => {
                    open.route_on(streams, it, given)
                }
                (
                    _,
                    [Some(input), Some(output)],
                    &[(_, Given::Elements(received))],
                    Some((sent, capacity)),
                ) => {
                    let counts = Counts { sent, received: Some(received), row: call.row, capacity };
                    open.run_counted_on(streams, own, [input, output], counts)
                }
                _ if only_sends => {
                    let sent = open.send_on(streams, own, buffers, &arguments)?;
                    *unreceived = Some((sent, call.stream));
                    Ok(())
                }
                _ => open.run_on(streams, own, buffers, &arguments),
            }
        }
    }

    fn routing<'b>(&self, memory: View<'b>, routed: Routed) -> Result<Routing<'b>, Error> {
        let Routed { experts: count, choices, capacity, has_row_for_expert, is_weighted, .. } =
            routed;
        let row_for = if has_row_for_expert { RowFor::Expert } else { RowFor::Rank };
        let experts = Experts { count, choices, capacity, row_for };
        Routing::in_memory(experts, self.hardware.ranks, memory, is_weighted)
    }

    fn view<'b>(
        &self,
        &Array { address, len, device, data_type }: &Array,
        name: &str,
        windows: &'b [Buffer],
        everywhere: &'b Buffer,
    ) -> Result<View<'b>, Error> {
        let (data_type, gpu) = (named(data_type.get(), "data type")?, u32::try_from(device).ok());
        if gpu != self.gpu {
            let device = |gpu: Option<u32>| gpu.map_or("cpu".into(), |gpu| format!("cuda:{gpu}"));
            let (found, own) = (device(gpu), device(self.gpu));
            return usage(format!("the {name} is on {found}, but the communicator is on {own}"));
        }
        if address == 0 && len > 0 {
            return usage(format!("the {name} has no memory"));
        }
        let within = |buffer: &'b Buffer| {
            buffer.elements_at(address.checked_sub(buffer.view().address())?, data_type, len)
        };
        match windows.iter().filter(|_| len > 0).chain([everywhere]).find_map(within) {
            Some(view) => Ok(view),
            None => usage(format!("the {name} is not aligned for {data_type}")),
        }
    }

    pub fn layout(&self, subject: &str, root: Rank) -> Result<Layout, Error> {
        let collective = match subject.parse::<Kind>() {
            Ok(kind) => Collective::standard(kind, self.hardware.ranks, root),
            Err(_) => self.programs.collective(subject, &self.hardware, root)?,
        };
        let (input_parts, output_parts) = (collective.input_parts(), collective.output_parts());
        Ok(Layout {
            input_parts,
            output_parts,
            fills_output: (0..output_parts)
                .all(|it| !collective.required(self.rank, it).is_empty()),
            reduces: collective.kind().is_none_or(Kind::reduces),
            signature: collective.signature().cloned(),
            has_rows: collective.has_rows(),
        })
    }

    /// Makes a window, together with the other ranks, and returns its address.
    pub fn allocate(&self, bytes: usize) -> Result<u64, Error> {
        let (_context, mut state) = (self.context(), lock(&self.state));
        state.settled(None)?;
        let (State { open, windows, .. }, used) = (&mut *state, lock(&self.used_windows).clone());
        let open = open.as_mut().ok_or_else(closed)?;
        let before = windows.len();
        windows.retain(|window| used.contains(&window.view().address()));
        if windows.len() < before && self.gpu.is_some() {
            release_memory()?;
        }
        let window = open.window(DataType::U8, bytes)?;
        let address = window.view().address();
        windows.push(window);
        lock(&self.used_windows).push(address);
        Ok(address)
    }

    pub fn barrier(&self) -> Result<(), Error> {
        let (_context, mut state) = (self.context(), lock(&self.state));
        let open = state.settled(None)?;
        open.synchronize().and_then(|()| open.barrier()).and_then(|()| open.synchronize())
    }

    pub fn synchronize(&self) -> Result<(), Error> {
        let _context = self.context();
        lock(&self.state).settled(None)?.synchronize()
    }

    pub fn abort(&self) {
        lock(&self.group)
            .iter()
            .for_each(|group| group.fail(format!("rank {} aborted", self.rank)));
    }
}
