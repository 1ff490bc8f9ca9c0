//! Sends, receives, puts and signals, and the groups that run them together.

use std::ffi::{c_int, c_uint, c_void};

use hocket_engine::Rank;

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
    make: impl FnOnce(Rank) -> Outcome<Queued>,
) -> Outcome {
    // SAFETY: the caller's promise.
    let comm = unsafe { Comm::ready(comm) }?;
    let queued = make(comm.rank(peer, "peer")?)?;
    group::add(comm, Task::Queue(stream, queued));
    Ok(())
}

fn check_signal(index: c_int, context: c_int, flags: c_uint) -> Outcome {
    match (index, context, flags) {
        (0, 0, 0) => Ok(()),
        _ => invalid("each pair of ranks has one signal, so sigIdx, ctx and flags must be 0"),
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
        let send = |to| {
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
        let receive = |from| {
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
        let put = |to| {
            check_signal(index, context, flags)?;
            let bytes = buffer(start, count, 1, abi::data_type(data_type)?, "localbuff")?;
            Ok(Queued::Signal((count > 0).then_some((bytes, window, offset as u64)), to))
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
        let signal = |to| check_signal(index, context, flags).map(|()| Queued::Signal(None, to));
        // SAFETY: the caller's promise.
        group::member(|| unsafe { queue(comm, stream, peer, signal) })
    }

    fn ncclWaitSignal(count: c_int, waits: *const SignalWait, comm: Handle, stream: Stream) {
        let add = |wait: &SignalWait| {
            check_signal(wait.index, wait.context, 0)?;
            let Ok(count @ 1..) = u32::try_from(wait.count) else {
                return invalid(format!("opCnt cannot be {}", wait.count));
            };
            // SAFETY: the caller's promise.
            unsafe { queue(comm, stream, wait.peer, |from| Ok(Queued::Wait(count, from))) }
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
