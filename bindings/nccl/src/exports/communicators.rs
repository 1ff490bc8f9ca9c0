//! Making and ending communicators.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

use hocket_engine::{Error, Rank, UniqueId};
use hocket_plan::MAX_RANKS;
use hocket_runtime::interop::Caller;

use crate::abi::{self, Config, Out, place};
use crate::comm::{Comm, Handle};
use crate::failure::{Code, Outcome, invalid};
use crate::settings::Settings;
use crate::task::{SetUp, Task};
use crate::{exit, group, transports};

fn read_id(id: &abi::UniqueId) -> Outcome<UniqueId> {
    UniqueId::from_bytes(&id.0)
        .or_else(|why| invalid(format!("the id is not one of Hocket's: {why}")))
}

fn make_id(out: Out<abi::UniqueId>) -> Outcome {
    crate::logging::start();
    let (out, (interface, is_ipv6)) = (place(out, "uniqueId")?, transports::interface());
    if let Some(id) = transports::fixed_id()? {
        out.write(abi::UniqueId(id.to_bytes()));
        return Ok(());
    }
    let id = match UniqueId::reachable_by(interface.as_deref(), is_ipv6) {
        // As in NCCL, a machine with no network falls back to the loopback interface.
        Err(_) if interface.is_none() => UniqueId::local(),
        id => id,
    };
    out.write(abi::UniqueId(id.map_err(Error::from)?.to_bytes()));
    Ok(())
}

fn count_ranks(ranks: c_int) -> Outcome<u32> {
    match u32::try_from(ranks) {
        Ok(ranks @ 1..=MAX_RANKS) => Ok(ranks),
        _ => invalid(format!("a communicator has 1 to {MAX_RANKS} ranks, not {ranks}")),
    }
}

/// Runs the body of a function that creates communicators, and stores their handles. If the
/// function fails before it returns, the handles are null.
fn making(
    handles: &mut [MaybeUninit<Handle>],
    body: impl FnOnce(&mut dyn FnMut(Settings) -> Arc<Comm>) -> Outcome,
) -> Outcome<Code> {
    let mut made = Vec::new();
    handles.fill(MaybeUninit::new(std::ptr::null()));
    let outcome = group::member(|| {
        body(&mut |settings| {
            let comm = Comm::new(settings);
            exit::prepare();
            made.push(comm.clone());
            comm
        })
    });
    for (handle, comm) in handles.iter_mut().zip(made).filter(|_| outcome.is_ok()) {
        handle.write(comm.handle());
    }
    outcome
}

/// # Safety
/// `config` is null or an `ncclConfig_t`.
unsafe fn join(
    handle: Out<Handle>,
    ranks: c_int,
    ids: &[abi::UniqueId],
    rank: c_int,
    config: *const Config,
) -> Outcome<Code> {
    making(std::slice::from_mut(place(handle, "comm")?), |make| {
        let ranks = count_ranks(ranks)?;
        let Some(rank) = u32::try_from(rank).ok().filter(|&rank| rank < ranks).map(Rank) else {
            return invalid(format!("the rank, {rank}, is not one of the {ranks} ranks"));
        };
        if !(1..=ranks as usize).contains(&ids.len()) {
            return invalid(format!("{ranks} ranks cannot have {} ids", ids.len()));
        }
        let ids = ids.iter().map(read_id).collect::<Outcome<_>>()?;
        // SAFETY: the caller's promise.
        let comm = make(unsafe { Settings::new(Caller::note().gpu()?, config) }?);
        group::add(comm, Task::SetUp(SetUp::Join { ids, rank, ranks }));
        Ok(())
    })
}

/// # Safety
/// As for [`Comm::of`].
unsafe fn end(handle: Handle, task: SetUp) -> Outcome<Code> {
    group::member(|| {
        if !handle.is_null() {
            // SAFETY: the caller's promise.
            let comm = unsafe { Comm::take(handle) }?;
            // A forked child's destructors may get here. The communicator belongs to the parent, so
            // the child has nothing to shut down.
            if comm.is_inherited() {
                return Ok(());
            }
            if matches!(task, SetUp::Abort) || comm.place.get().is_none() {
                let _context = Caller::note();
                comm.abandon();
            }
            group::add(comm, Task::SetUp(task));
        }
        Ok(())
    })
}

export!(
    fn ncclGetUniqueId(out: Out<abi::UniqueId>) {
        make_id(out)
    }

    fn ncclCommInitRank(comm: Out<Handle>, ranks: c_int, id: abi::UniqueId, rank: c_int) {
        // SAFETY: the config may be null.
        unsafe { join(comm, ranks, &[id], rank, std::ptr::null()) }
    }

    fn ncclCommInitRankConfig(
        comm: Out<Handle>,
        ranks: c_int,
        id: abi::UniqueId,
        rank: c_int,
        config: *const Config,
    ) {
        // SAFETY: the caller's promise.
        unsafe { join(comm, ranks, &[id], rank, config) }
    }

    fn ncclCommInitRankScalable(
        comm: Out<Handle>,
        ranks: c_int,
        rank: c_int,
        count: c_int,
        ids: *const abi::UniqueId,
        config: *const Config,
    ) {
        // SAFETY: the caller's promise.
        unsafe { join(comm, ranks, abi::array(ids, count, "commIds")?, rank, config) }
    }

    fn ncclCommInitAll(comms: *mut MaybeUninit<Handle>, count: c_int, gpus: *const c_int) {
        let (ranks, has_gpus) = (count_ranks(count)?, Caller::note().gpu()?.is_some());
        if comms.is_null() {
            return invalid("comms is null");
        }
        // SAFETY: the caller's promise.
        making(unsafe { std::slice::from_raw_parts_mut(comms, ranks as usize) }, |make| {
            let gpu = |rank: u32| match gpus.is_null() {
                true => Ok(rank),
                // SAFETY: the caller's promise.
                false => u32::try_from(unsafe { *gpus.add(rank as usize) })
                    .or_else(|_| invalid("devlist has a negative device")),
            };
            // SAFETY: the config may be null.
            let settings = |rank| unsafe {
                Settings::new(Some(gpu(rank)?).filter(|_| has_gpus), std::ptr::null())
            };
            let all: Vec<Settings> = (0..ranks).map(settings).collect::<Outcome<_>>()?;
            let id = UniqueId::local().map_err(Error::from)?;
            for (settings, rank) in all.into_iter().zip((0..).map(Rank)) {
                let task = SetUp::Join { ids: vec![id], rank, ranks };
                group::add(make(settings), Task::SetUp(task));
            }
            Ok(())
        })
    }

    fn ncclCommSplit(
        comm: Handle,
        colour: c_int,
        key: c_int,
        child: Out<Handle>,
        config: *const Config,
    ) {
        making(std::slice::from_mut(place(child, "newcomm")?), |make| {
            // SAFETY: the caller's promise.
            let comm = unsafe { Comm::ready(comm) }?;
            // SAFETY: the caller's promise.
            let settings = unsafe { comm.settings.of_child(config) }?;
            let child = match u32::try_from(colour) {
                Ok(colour) => Some((colour, make(settings))),
                Err(_) if colour == abi::NO_COLOUR => None,
                Err(_) => return invalid(format!("a color cannot be {colour}")),
            };
            group::add(comm, Task::SetUp(SetUp::Split { child, key: key.into() }));
            Ok(())
        })
    }

    fn ncclCommShrink(
        comm: Handle,
        without: *const c_int,
        count: c_int,
        child: Out<Handle>,
        config: *const Config,
        flags: c_int,
    ) {
        making(std::slice::from_mut(place(child, "newcomm")?), |make| {
            // SAFETY: the caller's promise.
            let (comm, without) =
                unsafe { (Comm::of(comm)?, abi::array(without, count, "excludeRanksList")?) };
            let without: Vec<Rank> = without
                .iter()
                .map(|&rank| comm.rank(rank, "excluded rank"))
                .collect::<Outcome<_>>()?;
            if without.contains(&comm.place()?.rank) {
                return invalid("a rank that is excluded does not call this");
            }
            // SAFETY: the caller's promise.
            let child = make(unsafe { comm.settings.of_child(config) }?);
            if flags & abi::SHRINK_ABORT != 0 {
                let _context = Caller::note();
                comm.interrupt();
            }
            group::add(comm, Task::SetUp(SetUp::Shrink { child, without }));
            Ok(())
        })
    }

    fn ncclCommGetUniqueId(comm: Handle, out: Out<abi::UniqueId>) {
        // SAFETY: the caller's promise.
        unsafe { Comm::ready(comm) }.and_then(|_| make_id(out))
    }

    fn ncclCommGrow(
        comm: Handle,
        ranks: c_int,
        id: *const abi::UniqueId,
        rank: c_int,
        grown: Out<Handle>,
        config: *const Config,
    ) {
        // SAFETY: the caller's promise.
        let id = unsafe { id.as_ref() };
        if comm.is_null() {
            let Some(id) = id else { return invalid("a new rank needs the uniqueId") };
            // SAFETY: the caller's promise.
            return unsafe { join(grown, ranks, std::slice::from_ref(id), rank, config) };
        }
        making(std::slice::from_mut(place(grown, "newcomm")?), |make| {
            // SAFETY: the caller's promise.
            let (comm, ranks) = (unsafe { Comm::ready(comm) }?, count_ranks(ranks)?);
            let (id, before) = (id.map(read_id).transpose()?, comm.place()?.hardware.ranks);
            if rank != -1 {
                return invalid(format!("a rank that keeps its number gives -1, not {rank}"));
            }
            if ranks <= before {
                return invalid(format!("a communicator of {before} ranks cannot grow to {ranks}"));
            }
            // SAFETY: the caller's promise.
            let child = make(unsafe { comm.settings.of_child(config) }?);
            group::add(comm, Task::SetUp(SetUp::Grow { child, id, ranks }));
            Ok(())
        })
    }

    fn ncclCommRevoke(comm: Handle, flags: c_int) {
        group::member(|| {
            // SAFETY: the caller's promise.
            let comm = unsafe { Comm::of(comm) }?;
            if flags != 0 {
                return invalid(format!("revokeFlags must be 0, not {flags}"));
            }
            let _context = Caller::note();
            comm.revoke()?;
            group::add(comm, Task::SetUp(SetUp::Revoke));
            Ok(())
        })
    }

    fn ncclCommFinalize(comm: Handle) {
        group::member(|| {
            // SAFETY: the caller's promise.
            if !comm.is_null() && !unsafe { Comm::of(comm) }?.is_inherited() {
                // SAFETY: the caller's promise.
                group::add(unsafe { Comm::ready(comm) }?, Task::SetUp(SetUp::Finalize));
            }
            Ok(())
        })
    }

    fn ncclCommDestroy(comm: Handle) {
        // SAFETY: the caller's promise.
        unsafe { end(comm, SetUp::Destroy) }
    }

    fn ncclCommAbort(comm: Handle) {
        // SAFETY: the caller's promise.
        unsafe { end(comm, SetUp::Abort) }
    }
);
