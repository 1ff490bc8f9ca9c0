//! The tasks that make and end communicators and windows.

use std::sync::{Arc, LazyLock};

use hocket_engine::{Communicator, Error, Library, Rank, UniqueId};
use hocket_runtime::Programs;
use hocket_runtime::interop::release_memory;
use itertools::Itertools;

use crate::comm::{Comm, Running};
use crate::device::DeviceComm;
use crate::failure::{Outcome, misuse};
use crate::task::SetUp;

pub static LIBRARY: LazyLock<Library> = LazyLock::new(Library::new);
/// All communicators share what has been compiled.
static PROGRAMS: LazyLock<Arc<dyn Programs>> = LazyLock::new(|| LIBRARY.programs());

impl SetUp {
    pub fn run(&self, comm: &Comm) -> Outcome {
        let outcome = self.attempt(comm);
        if let Err(failure) = &outcome {
            let made = if let Self::Join { .. } = self {
                Some(comm)
            } else {
                self.child().map(|it| &**it)
            };
            made.inspect(|made| made.note(failure));
            made.inspect(|made| made.stop());
        }
        outcome
    }

    fn attempt(&self, comm: &Comm) -> Outcome {
        match *self {
            Self::Join { ref ids, rank, ranks } => join(comm, ids, rank, ranks),
            Self::Split { ref child, key } => comm.with(|Running { communicator, .. }| {
                let (colour, own) = child.as_ref().map_or((None, comm), |it| (Some(it.0), &it.1));
                // Stopping the calls may have failed the host group, so it is first made anew.
                let group = communicator.host_group();
                let group = if comm.is_revoked() {
                    group.shrink(&[]).map_err(Error::from)?
                } else {
                    communicator.health().map(|()| group.clone())?
                };
                let made = communicator.split_apart(&group, colour, key, &own.settings.config)?;
                made.map_or(Ok(()), |made| start(own, made))
            }),
            Self::Shrink { ref child, ref without } => {
                comm.with(|Running { communicator, .. }| {
                    // Ignore errors here. The parent's calls may have failed, which is a common
                    // reason to shrink.
                    communicator.synchronize().ok();
                    start(child, communicator.shrink_apart(without, &child.settings.config)?)
                })
            }
            Self::Grow { ref child, id, ranks } => {
                let (given, rank) = (id.map(|id| id.to_bytes().to_vec()), comm.place()?.rank);
                let all = comm.with(|Running { communicator, .. }| {
                    let purpose = format!("grow to {ranks} ranks");
                    Ok(communicator
                        .host_group()
                        .allgather(&purpose, &given)
                        .map_err(Error::from)?)
                })?;
                let id = all.into_iter().flatten().all_equal_value().ok();
                match id.and_then(|id| UniqueId::from_bytes(&id.try_into().ok()?).ok()) {
                    Some(id) => join(child, &[id], rank, ranks),
                    None => misuse("the old ranks must give one uniqueId to ncclCommGrow"),
                }
            }
            // The calls that were stopped have failed, as they should.
            Self::Revoke => comm.with(|running| {
                running.stop_user_kernels();
                running.communicator.synchronize().ok();
                Ok(())
            }),
            Self::Register { window, bytes, is_symmetric } => comm.with(|running| {
                let Running { communicator, memory, .. } = running;
                // SAFETY: NCCL requires the program to keep the memory allocated until it is
                // deregistered.
                unsafe { memory.register(communicator, window, bytes, is_symmetric) }.map(drop)
            }),
            Self::DeviceComm { ref needs, address } => comm.with(|running| {
                let Running { communicator, memory, devices, .. } = running;
                communicator.health()?;
                let gpu = comm.settings.config.gpu;
                let (device, bytes) = DeviceComm::new((communicator, memory), gpu, needs)?;
                // SAFETY: NCCL requires the program to keep its structure until the group has
                // ended.
                unsafe { (address as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
                devices.push(device);
                Ok(())
            }),
            Self::Finalize => {
                comm.check_not_revoked()?;
                comm.with(|running| Ok(running.communicator.synchronize()?))
            }
            Self::Suspend => comm.with(|running| Ok(running.communicator.suspend()?)),
            Self::Resume => comm.with(|running| Ok(running.communicator.resume()?)),
            Self::Destroy => {
                let awaited = comm.await_user_kernels();
                comm.stop();
                awaited.and(release_memory().map_err(Into::into))
            }
            // Abort does not free the GPU memory. Freeing would wait for the calls of other
            // communicators, which may be stuck as well.
            Self::Abort => {
                comm.with(|running| {
                    running.stop_user_kernels();
                    Ok(())
                })
                .ok();
                comm.stop();
                Ok(())
            }
        }
    }
}

fn join(comm: &Comm, ids: &[UniqueId], rank: Rank, ranks: u32) -> Outcome {
    let (config, options) = (&comm.settings.config, comm.settings.config.options());
    let group = comm.attempt.join_by_many(ids, rank, ranks, &options).map_err(Error::from)?;
    comm.enter(&group);
    let programs = group.pausing_timeouts(|| PROGRAMS.clone());
    start(comm, Communicator::join(group, config, programs)?)
}

fn start(comm: &Comm, mut communicator: Communicator) -> Outcome {
    let hardware = communicator.hardware().clone();
    // Skip communicators of one rank. Frameworks create one for each kind of parallelism that they
    // do not use.
    for name in comm.settings.selected.iter().filter(|_| hardware.ranks > 1) {
        let Some(kind) = PROGRAMS.collective(name, &hardware, Rank(0))?.kind() else {
            return misuse(format!("HOCKET_SELECT names {name}, which is no standard collective"));
        };
        communicator.set_algorithm(kind, Some(name));
    }
    communicator.set_tag(&comm.settings.name);
    let (rank, transports) = (communicator.rank(), hardware.transports.join(" and "));
    tracing::info!("rank {rank} of {} is on {}, with {transports}", hardware.ranks, hardware.name);
    comm.start(communicator);
    Ok(())
}
