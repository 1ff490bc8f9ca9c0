//! This process's connections to the machine, and the GPUs that it can see.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};

use hocket_virtual_protocol::{
    Call, Caller, CaptureMode, Code, Connection, Description, GpuDescription, GpuId, HOST_VARIABLE,
    Request, Value, host_name,
};

use crate::arguments::Outcome;

thread_local! {
    pub static CONTEXT: Cell<Option<GpuId>> = const { Cell::new(None) };
    pub static CAPTURE_MODE: Cell<CaptureMode> = const { Cell::new(CaptureMode::Global) };
}

static SESSION: OnceLock<Outcome<Session>> = OnceLock::new();
static IS_FORKED: AtomicBool = AtomicBool::new(false);

struct Session {
    /// In the order of their ordinals.
    visible: Vec<GpuDescription>,
    /// The machine takes the closing of this connection for the end of the process.
    attachment: Connection,
    /// The connections that no thread is using. A call may block, so each needs one to itself.
    idle: Mutex<Vec<Connection>>,
}

/// The machine, with only the GPUs of this process's host.
pub fn host() -> Outcome<&'static Description> {
    static HOST: OnceLock<Outcome<Description>> = OnceLock::new();
    let describe = || {
        let call = Call { caller: Caller::of_process(), request: Request::Describe };
        let Value::Description(mut machine) = Connection::open()?.call(&call)? else {
            unreachable!("the machine answers with a description");
        };
        let host = host_name();
        machine.gpus.retain(|gpu| host == "all" || gpu.host.to_string() == host);
        let why = format!("{HOST_VARIABLE} is `{host}`, and the machine has no such host");
        Code::NoDevice.unless(!machine.gpus.is_empty(), &why).map(|()| machine)
    };
    HOST.get_or_init(describe).as_ref().map_err(Clone::clone)
}

pub fn uuid(gpu: &GpuDescription) -> u128 {
    u128::from(gpu.id.0 + 1) << 96 | u128::from_be_bytes(*b"\0\0\0\0virtual GPU.")
}

/// The UUID as `nvidia-smi` prints it.
pub fn uuid_text(gpu: &GpuDescription) -> String {
    let digits = format!("{:032x}", uuid(gpu));
    format!("GPU-{}", [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]).join("-"))
}

/// Applies `CUDA_VISIBLE_DEVICES`, whose first invalid entry ends the list.
fn visible_gpus(all: &[GpuDescription]) -> Outcome<Vec<GpuDescription>> {
    let Ok(list) = std::env::var("CUDA_VISIBLE_DEVICES") else { return Ok(all.to_vec()) };
    let find = |entry: &str| match entry.trim().parse::<usize>() {
        Ok(index) => all.get(index),
        Err(_) => {
            all.iter().find(|gpu| entry.len() > 4 && uuid_text(gpu).starts_with(entry.trim()))
        }
    };
    let gpus: Vec<_> = list.split(',').map_while(find).cloned().collect();
    let is_repeated =
        |(at, gpu): (usize, &GpuDescription)| gpus[..at].iter().any(|it| it.id == gpu.id);
    Code::InvalidDevice
        .unless(!gpus.iter().enumerate().any(is_repeated), "CUDA_VISIBLE_DEVICES repeats a GPU")?;
    Code::NoDevice.unless(!gpus.is_empty(), "CUDA_VISIBLE_DEVICES hides every GPU").map(|()| gpus)
}

/// A forked child cannot use its parent's GPUs, and must not keep its parent attached.
extern "C" fn detach_child() {
    if let Some(Ok(session)) = SESSION.get()
        && !IS_FORKED.swap(true, Ordering::Relaxed)
    {
        // SAFETY: a static is never dropped, and the child never uses the descriptor.
        unsafe { libc::close(session.attachment.as_fd().as_raw_fd()) };
    }
}

pub fn initialise() -> Outcome {
    let attach = || {
        let (visible, attachment) = (visible_gpus(&host()?.gpus)?, Connection::open()?);
        let request = Request::Attach { visible: visible.iter().map(|gpu| gpu.id).collect() };
        attachment.call(&Call { caller: Caller::of_process(), request })?;
        // SAFETY: the handler only closes a descriptor.
        unsafe { libc::pthread_atfork(None, None, Some(detach_child)) };
        Ok(Session { visible, attachment, idle: Mutex::default() })
    };
    SESSION.get_or_init(attach).as_ref().map_err(Clone::clone).and_then(|_| session()).map(drop)
}

fn session() -> Outcome<&'static Session> {
    match SESSION.get() {
        Some(Ok(session)) if !IS_FORKED.load(Ordering::Relaxed) => Ok(session),
        _ => Err(Code::NotInitialized.because("cuInit has not succeeded in this process")),
    }
}

pub fn visible() -> Outcome<&'static [GpuDescription]> {
    Ok(&session()?.visible)
}

pub fn gpu(ordinal: i32) -> Outcome<&'static GpuDescription> {
    visible()?
        .get(ordinal as usize)
        .ok_or_else(|| Code::InvalidDevice.because("no such GPU is visible"))
}

/// Sends a call of this thread to the machine, and waits for the reply.
pub fn call(request: Request) -> Outcome<Value> {
    let idle = || session().map(|it| it.idle.lock().unwrap_or_else(PoisonError::into_inner));
    let connection = idle()?.pop().map_or_else(Connection::open, Ok)?;
    // SAFETY: it has no preconditions.
    let thread = unsafe { libc::gettid() } as u64;
    let caller = Caller {
        thread,
        context: CONTEXT.get(),
        capture_mode: CAPTURE_MODE.get(),
        ..Caller::of_process()
    };
    let reply = connection.call(&Call { caller, request });
    idle()?.push(connection);
    reply
}

/// The same for a call that returns one word, or nothing.
pub fn call_for_word(request: Request) -> Outcome<u64> {
    call(request).map(|value| value.words().first().copied().unwrap_or_default())
}
