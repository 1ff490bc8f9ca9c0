//! The host's part of NCCL's device API.

use std::ffi::{c_int, c_void};

use hocket_engine::Rank;
use hocket_runtime::interop::{Caller, Mapping};

use crate::abi::{MAGIC, Out, Team, place};
use crate::comm::{Comm, Handle};
use crate::device::abi::{CommonFields, Resource, ResourceHandle};
use crate::device::{Needs, Teams, barrier_bytes, barrier_signals};
use crate::failure::{Outcome, invalid, misuse};
use crate::group;
use crate::task::{SetUp, Task};
use crate::windows::{self, WindowId};

/// # Safety
/// As for [`Comm::of`].
unsafe fn with_teams<T>(comm: Handle, read: impl FnOnce(&Teams) -> T) -> Outcome<T> {
    // SAFETY: the caller's promise.
    Ok(read(&unsafe { Comm::of(comm) }?.place()?.teams))
}

/// Stores the address of the byte at `offset` in one copy of a window, which `find` chooses.
fn pointer(
    (window, offset): (WindowId, u64),
    pointer: Out<u64>,
    find: impl FnOnce(&Teams, &Mapping) -> Outcome<Option<u64>>,
) -> Outcome {
    let pointer = place(pointer, "outPtr")?.write(0);
    let owner = Comm::all().into_iter().find(|comm| comm.windows.start_of(window).is_ok());
    let comm = owner.map_or_else(windows::unknown, Ok)?;
    let Some(mapping) = comm.windows.mapping(window) else {
        return misuse("peers cannot reach this window, whose memory is used as a plain buffer");
    };
    if offset >= mapping.bytes {
        return invalid(format!("the offset {offset} is not in a window of {}", mapping.bytes));
    }
    *pointer = find(&comm.place()?.teams, &mapping)?.map_or(0, |start| start + offset);
    Ok(())
}

fn multicast(teams: &Teams, mapping: &Mapping) -> Outcome<Option<u64>> {
    Ok(teams.multicast_offset(mapping).map(|_| mapping.multicast))
}

/// The team of the compute fabric transport, which Hocket lacks.
const ALONE: Team = Team { ranks: 1, rank: 0, stride: 1 };

export!(
    fn ncclDevCommCreate(comm: Handle, requirements: *const c_void, made: *mut c_void) {
        group::member(|| {
            // SAFETY: the caller's promise.
            let comm = unsafe { Comm::ready(comm) }?;
            if requirements.is_null() || made.is_null() {
                return invalid("reqs or outDevComm is null");
            }
            // SAFETY: as above.
            let needs = Box::new(unsafe { Needs::read(requirements, &comm.place()?.teams) }?);
            group::add(comm, Task::SetUp(SetUp::DeviceComm { needs, address: made as usize }));
            Ok(())
        })
    }

    fn ncclDevCommDestroy(comm: Handle, made: *const u32) {
        // SAFETY: the caller's promise. The structure starts either with the magic number and the
        // version, or with the rank.
        let (comm, window) = unsafe {
            let Some(&first) = made.as_ref() else { return invalid("devComm is null") };
            let common = made.add(if first == MAGIC { 2 } else { 0 }).cast::<CommonFields>();
            (Comm::of(comm)?, WindowId((*common).resource_window as usize))
        };
        if comm.is_inherited() {
            return Ok(());
        }
        let _context = Caller::note();
        comm.with(|running| match running.devices.iter().position(|it| it.window == window) {
            Some(index) => Ok(_ = running.devices.remove(index)),
            None => invalid("the device communicator is not one of this communicator's"),
        })?;
        comm.windows.remove(window).map(|()| comm.drop_windows())
    }

    fn ncclGetLsaDevicePointer(window: WindowId, offset: u64, rank: c_int, out: Out<u64>) {
        pointer((window, offset), out, |teams, mapping| match teams.lsa.ranks {
            ranks if (0..ranks).contains(&rank) => Ok(Some(teams.copy_at(mapping, rank.into()))),
            ranks => invalid(format!("{rank} is not one of the LSA team's {ranks} ranks")),
        })
    }

    fn ncclGetPeerDevicePointer(window: WindowId, offset: u64, peer: c_int, out: Out<u64>) {
        pointer((window, offset), out, |teams, mapping| match teams.world.ranks {
            ranks if (0..ranks).contains(&peer) => {
                Ok(teams.position(Rank(peer as u32)).map(|it| teams.copy_at(mapping, it)))
            }
            ranks => invalid(format!("the peer, {peer}, is not one of the {ranks} ranks")),
        })
    }

    fn ncclGetLsaMultimemDevicePointer(window: WindowId, offset: u64, out: Out<u64>) {
        pointer((window, offset), out, multicast)
    }

    fn ncclGetMultimemDevicePointer(window: WindowId, offset: u64, base: u64, out: Out<u64>) {
        pointer((window, offset), out, |teams, mapping| match teams.multicast_base() {
            Some(own) if own == base => multicast(teams, mapping),
            _ => invalid("the multimem handle is not one of this window's communicator"),
        })
    }

    fn ncclLsaBarrierCreateRequirement(
        team: Team,
        barriers: c_int,
        handle: Out<ResourceHandle>,
        resource: Out<Resource>,
    ) {
        let (bytes, count) = (barrier_bytes(team, barriers)?, barriers as u32);
        require_buffer(handle, resource, count, bytes, 4)
    }

    fn ncclGinBarrierCreateRequirement(
        _comm: Handle,
        team: Team,
        barriers: c_int,
        handle: Out<ResourceHandle>,
        resource: Out<Resource>,
    ) {
        let signals = barrier_signals(team, barriers)?;
        let first_signal = &raw mut place(handle, "outHandle")?.write(Default::default()).start;
        place(resource, "outReq")?.write(Resource { signals, first_signal, ..Resource::NONE });
        Ok(())
    }

    // A slot has 16 bytes, half of which are flags. Each block has one slot for its epoch, and two
    // sets of slots that it uses in turn.
    fn ncclLLA2ACreateRequirement(
        blocks: c_int,
        slots: c_int,
        handle: Out<ResourceHandle>,
        resource: Out<Resource>,
    ) {
        let (Ok(blocks), Ok(count)) = (u64::try_from(blocks), u32::try_from(slots)) else {
            return invalid("nBlocks and nSlots cannot be negative");
        };
        let bytes = (blocks * (1 + 2 * u64::from(count))).saturating_mul(16);
        require_buffer(handle, resource, count, bytes, 16)
    }
);

export!(
    #[on_failure(0)]
    fn ncclLLA2ACalcSlots(elements: c_int, element_bytes: c_int) -> c_int {
        Ok(elements.saturating_mul(element_bytes.saturating_add(7) / 8))
    }

    #[on_failure(Team::default())]
    fn ncclTeamWorld(comm: Handle) -> Team {
        // SAFETY: the caller's promise.
        unsafe { with_teams(comm, |teams| teams.world) }
    }

    #[on_failure(Team::default())]
    fn ncclTeamRail(comm: Handle) -> Team {
        // SAFETY: the caller's promise.
        unsafe { with_teams(comm, Teams::rail) }
    }

    #[on_failure(Team::default())]
    fn ncclTeamLsa(comm: Handle) -> Team {
        // SAFETY: the caller's promise.
        unsafe { with_teams(comm, |teams| teams.lsa) }
    }

    #[on_failure(Team::default())]
    fn ncclTeamCft(comm: Handle, _mode: c_int) -> Team {
        // SAFETY: the caller's promise.
        unsafe { with_teams(comm, |_| ALONE) }
    }

    #[on_failure(Team::default())]
    fn ncclTeamCftMultimem(comm: Handle) -> Team {
        // SAFETY: the caller's promise.
        unsafe { with_teams(comm, |_| ALONE) }
    }

    #[on_failure(-1)]
    fn ncclTeamRankToWorld(comm: Handle, team: Team, rank: c_int) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { with_teams(comm, |teams| teams.world.rank + (rank - team.rank) * team.stride) }
    }

    #[on_failure(-1)]
    fn ncclTeamRankToLsa(comm: Handle, team: Team, rank: c_int) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { with_teams(comm, |teams| teams.lsa.rank + (rank - team.rank) * team.stride) }
    }
);

/// Fills a requirement for a buffer, and the handle to which the buffer's place will be written.
fn require_buffer(
    handle: Out<ResourceHandle>,
    resource: Out<Resource>,
    count: u32,
    bytes: u64,
    alignment: u64,
) -> Outcome {
    let buffer =
        &raw mut place(handle, "outHandle")?.write(ResourceHandle { start: 0, count }).start;
    place(resource, "outReq")?.write(Resource { bytes, alignment, buffer, ..Resource::NONE });
    Ok(())
}
