//! Sends, receives, puts and signals, and the groups that run them together.

use std::ffi::{c_int, c_uint, c_void};

use hocket_engine::Rank;
use hocket_runtime::interop::Signal;

use super::{Stream, buffer};
use crate::abi::{self, Header, SignalWait, Simulation};
use crate::comm::{Comm, Handle};
use crate::failure::{Code, Outcome, invalid};
use crate::queued::Queued;
use crate::task::Task;
use crate::windows::WindowId;
use crate::{estimate, group};

/// # Safety
/// As for [`Comm::of`].
unsafe fn queue(
    comm: Handle,
    stream: Stream,
    peer: c_int,
    make: impl FnOnce(&Comm, Rank) -> Outcome<Queued>,
) -> Outcome {
    // SAFETY: the caller's promise.
    let comm = unsafe { Comm::ready(comm) }?;
    let queued = make(&comm, comm.rank(peer, "peer")?)?;
    group::add(comm, Task::Queue(stream, queued));
    Ok(())
}

fn signal(comm: &Comm, peer: Rank, index: c_int, context: c_int, flags: c_uint) -> Outcome<Signal> {
    let (signals, contexts) = (comm.settings.signals, comm.settings.signal_contexts);
    let below = |value: c_int, count, name, field| match u32::try_from(value) {
        Ok(value) if value < count => Ok(value),
        _ => invalid(format!("{name} cannot be {value}, as the config's {field} is {count}")),
    };
    let index = below(index, signals, "sigIdx", "numRmaSig")?;
    let context = below(context, contexts, "ctx", "numRmaCtx")?;
    match flags {
        0 => Ok(Signal { peer, index: context * signals + index }),
        _ => invalid("flags must be 0"),
    }
}

export!(
    fn ncclSend(
        start: *const c_void,
        count: usize,
        data_type: c_int,
        peer: c_int,
        comm: Handle,
        stream: Stream,
    ) {
        let send = |_: &Comm, to| {
            let data_type = abi::data_type(data_type)?;
            Ok(Queued::Send(buffer(start, count, 1, data_type, "sendbuff")?, data_type, to))
        };
        // SAFETY: the caller's promise.
        group::member(|| unsafe { queue(comm, stream, peer, send) })
    }

    fn ncclRecv(
        start: *mut c_void,
        count: usize,
        data_type: c_int,
        peer: c_int,
        comm: Handle,
        stream: Stream,
    ) {
        let receive = |_: &Comm, from| {
            let data_type = abi::data_type(data_type)?;
            Ok(Queued::Receive(buffer(start, count, 1, data_type, "recvbuff")?, data_type, from))
        };
        // SAFETY: the caller's promise.
        group::member(|| unsafe { queue(comm, stream, peer, receive) })
    }

    fn ncclPutSignal(
        start: *const c_void,
        count: usize,
        data_type: c_int,
        peer: c_int,
        window: WindowId,
        offset: usize,
        index: c_int,
        context: c_int,
        flags: c_uint,
        comm: Handle,
        stream: Stream,
    ) {
        let put = |comm: &Comm, to| {
            let signal = signal(comm, to, index, context, flags)?;
            let bytes = buffer(start, count, 1, abi::data_type(data_type)?, "localbuff")?;
            Ok(Queued::Signal((count > 0).then_some((bytes, window, offset as u64)), signal))
        };
        // SAFETY: the caller's promise.
        group::member(|| unsafe { queue(comm, stream, peer, put) })
    }

    fn ncclSignal(
        peer: c_int,
        index: c_int,
        context: c_int,
        flags: c_uint,
        comm: Handle,
        stream: Stream,
    ) {
        let send =
            |comm: &Comm, to| Ok(Queued::Signal(None, signal(comm, to, index, context, flags)?));
        // SAFETY: the caller's promise.
        group::member(|| unsafe { queue(comm, stream, peer, send) })
    }

    fn ncclWaitSignal(count: c_int, waits: *const SignalWait, comm: Handle, stream: Stream) {
        let add = |wait: &SignalWait| {
            let Ok(count @ 1..) = u32::try_from(wait.count) else {
                return invalid(format!("opCnt cannot be {}", wait.count));
            };
            let make = |comm: &Comm, from| {
                Ok(Queued::Wait(count, signal(comm, from, wait.index, wait.context, 0)?))
            };
            // SAFETY: the caller's promise.
            unsafe { queue(comm, stream, wait.peer, make) }
        };
        group::member(|| {
            // SAFETY: the caller's promise.
            unsafe { abi::array(waits, count, "signalDescs") }?.iter().try_for_each(add)
        })
    }

    fn ncclGroupStart() {
        group::start();
        Ok(Code::Success)
    }

    fn ncclGroupEnd() {
        group::end()
    }

    fn ncclGroupSimulateEnd(simulation: *mut Simulation) {
        let name = "NCCL_SIM_INFO_INITIALIZER";
        let time = group::end_with(|batches| estimate::microseconds(batches))?;
        // SAFETY: the caller's promise.
        unsafe {
            let size = Header::size_at(simulation, abi::SIMULATION_MAGIC, name)?;
            if let Some(time) = time.filter(|_| size >= size_of::<Simulation>()) {
                (*simulation).microseconds = time as f32;
            }
        }
        Ok(())
    }
);
