//! Checks what a program requires of a device communicator, and places its resources.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use bytemuck::Zeroable;

use super::abi::{self, RESOURCE_UNIT, Requirements, ResourceHandle};
use super::teams::Teams;
use crate::abi::{Header, MAGIC, Team, VERSION};
use crate::failure::{Outcome, invalid, misuse};

const MAX_CONTEXTS: u32 = 256;
/// A request has 24 bits for a signal, and 23 for a counter.
const MAX_SIGNALS: u64 = 1 << 24;
const MAX_COUNTERS: u64 = 1 << 23;
const MAX_BYTES: u64 = RESOURCE_UNIT << 32;

/// The layout of `ncclDevComm` that a program was compiled with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// That of NCCL 2.28.7 to 2.30, with its length and whether it starts with a version. Hocket
    /// fills only the fields for loads and stores.
    Old {
        bytes: usize,
        is_versioned: bool,
    },
    Current,
}

impl Layout {
    /// `version` is zero for NCCL 2.28, whose structures have none.
    pub fn of(version: u32) -> Outcome<Self> {
        Ok(match version {
            ..22905 => Self::Old { bytes: 200, is_versioned: false },
            22905..23000 => Self::Old { bytes: 224, is_versioned: false },
            23000..23100 => Self::Old { bytes: 240, is_versioned: true },
            _ if version <= VERSION as u32 => Self::Current,
            _ => {
                let [major, minor, patch] = [version / 10000, version / 100 % 100, version % 100];
                return misuse(format!(
                    "the program's device API is that of NCCL {major}.{minor}.{patch}, which is \
                     newer than Hocket's"
                ));
            }
        })
    }
}

/// What a device communicator is to have. All ranks must need the same.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub version: u32,
    pub layout: Layout,
    pub needs_multicast: bool,
    /// The number of the proxy's contexts, which is zero if the kernels use no proxy.
    pub contexts: u32,
    /// The distance between the ranks that a context joins.
    pub context_stride: c_int,
    pub totals: Totals,
    /// The fields of the same names in [`abi::DevComm`].
    pub lsa_barriers: ResourceHandle,
    pub hybrid_lsa_barriers: ResourceHandle,
    pub rail_barriers: ResourceHandle,
    pub hybrid_rail_barriers: ResourceHandle,
    pub dense_barriers: ResourceHandle,
    pub world_barriers: ResourceHandle,
}

/// The resources that have been placed so far.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub bytes: u64,
    pub signals: u64,
    pub counters: u64,
}

fn count(number: c_int, name: &str) -> Outcome<u64> {
    u64::try_from(number).or_else(|_| invalid(format!("{name} cannot be {number}")))
}

/// The memory of LSA barriers, each of which has three words and an inbox for each rank.
pub fn barrier_bytes(team: Team, barriers: c_int) -> Outcome<u64> {
    Ok(4 * count(barriers, "a number of barriers")? * (3 + count(team.ranks, "a team's size")?))
}

/// The signals of GIN barriers, each of which has one for each rank, and at least two.
pub fn barrier_signals(team: Team, barriers: c_int) -> Outcome<c_int> {
    match count(barriers, "a number of barriers")? * count(team.ranks, "a team's size")?.max(2) {
        signals @ ..=MAX_SIGNALS => Ok(signals as c_int),
        _ => invalid(format!("the barriers need more than {MAX_SIGNALS} signals")),
    }
}

impl Totals {
    /// Places a buffer, and returns its offset.
    pub fn buffer(&mut self, bytes: u64, alignment: u64) -> u64 {
        let start = self.bytes.checked_next_multiple_of(alignment.max(RESOURCE_UNIT));
        self.bytes = start.unwrap_or(u64::MAX).saturating_add(bytes);
        start.unwrap_or(0)
    }

    fn lsa_barriers(&mut self, team: Team, barriers: c_int) -> Outcome<ResourceHandle> {
        let start = self.buffer(barrier_bytes(team, barriers)?, 0) / RESOURCE_UNIT;
        Ok(ResourceHandle { start: start as u32, count: barriers as u32 })
    }

    fn gin_barriers(&mut self, team: Team, barriers: c_int) -> Outcome<ResourceHandle> {
        let start = self.signals as u32;
        self.signals += barrier_signals(team, barriers)? as u64;
        Ok(ResourceHandle { start, count: 0 })
    }

    /// Places the program's own resources, and tells it where they are.
    ///
    /// # Safety
    /// `next` is null or the start of a list of requirements.
    unsafe fn add_all(&mut self, mut next: *const abi::Resource) -> Outcome {
        // SAFETY: the caller's promise.
        while let Some(resource) = unsafe { next.as_ref() } {
            let buffer = self.buffer(resource.bytes, resource.alignment) / RESOURCE_UNIT;
            let places = [resource.buffer, resource.first_signal, resource.first_counter];
            for (place, value) in places.into_iter().zip([buffer, self.signals, self.counters]) {
                // SAFETY: as above.
                unsafe { place.as_mut() }.into_iter().for_each(|place| *place = value as u32);
            }
            self.signals += count(resource.signals, "ginSignalCount")?;
            self.counters += count(resource.counters, "ginCounterCount")?;
            next = resource.next;
        }
        Ok(())
    }
}

/// Returns the program's version of NCCL, and its requirements.
///
/// # Safety
/// `given` points to an `ncclDevCommRequirements_t` of any release.
unsafe fn read(given: *const c_void) -> (u32, Requirements) {
    let mut own = Requirements::zeroed();
    // SAFETY: the caller's promise. Where later releases have the magic number, which is odd, NCCL
    // 2.28 has an aligned pointer.
    unsafe {
        let (start, bytes, version) = match Header::size_at(given, MAGIC, "") {
            Ok(size) => {
                let header = given.cast::<Header>();
                (header.add(1).cast(), size - size_of::<Header>(), (*header).version)
            }
            Err(_) => (given.cast(), offset_of!(Requirements, connection), 0),
        };
        (&raw mut own).cast::<u8>().copy_from(start, bytes.min(size_of::<Requirements>()));
        (if own.takes_library_version != 0 { VERSION as u32 } else { version }, own)
    }
}

/// Gives a multicast address to each team that wants one. Returns whether any does.
///
/// # Safety
/// The list of teams is valid.
unsafe fn serve_teams(given: &Requirements, teams: &Teams) -> Outcome<bool> {
    // SAFETY: the caller's promise.
    let all =
        std::iter::successors(unsafe { given.teams.as_ref() }, |it| unsafe { it.next.as_ref() });
    let wanting: Vec<_> = all.filter(|it| it.needs_multicast != 0).collect();
    if wanting.is_empty() && given.needs_multicast == 0 {
        return Ok(false);
    }
    let Some(base) = teams.multicast_base() else {
        return misuse("the kernels need multimem, but this communicator has no NVLS multicast");
    };
    for wanted in wanting {
        if wanted.team != teams.lsa {
            return misuse("only the LSA team can have multimem");
        }
        // SAFETY: as above.
        unsafe { wanted.multicast_base.as_mut() }.into_iter().for_each(|place| *place = base);
    }
    Ok(true)
}

/// The distance between the ranks that the kernels' puts may join, or `None` if they make none.
fn context_stride(given: &Requirements, teams: &Teams) -> Outcome<Option<c_int>> {
    match if given.forces_gin != 0 { abi::FULL_CONNECTION } else { given.connection } {
        abi::NO_CONNECTION => Ok(None),
        abi::FULL_CONNECTION | abi::LISTED_CONNECTION => Ok(Some(1)),
        abi::RAIL_CONNECTION => Ok(Some(teams.lsa.ranks)),
        abi::STRIDED_CONNECTION if given.stride > 0 && teams.lsa.ranks % given.stride == 0 => {
            Ok(Some(given.stride))
        }
        abi::STRIDED_CONNECTION => invalid("ginCustomStride must divide the size of an LSA team"),
        other => invalid(format!("{other} is not an ncclGinConnectionType_t")),
    }
}

impl Needs {
    /// Reads the requirements, and writes the results that they ask for.
    ///
    /// # Safety
    /// `given` points to an `ncclDevCommRequirements_t` of any release.
    pub unsafe fn read(given: *const c_void, teams: &Teams) -> Outcome<Self> {
        if !teams.reach.has_windows {
            return misuse("the device API needs GPUs that have peer access");
        }
        // SAFETY: the caller's promise.
        let (version, mut given) = unsafe { read(given) };
        let layout = Layout::of(version)?;
        if let Layout::Old { is_versioned: false, .. } = layout {
            // In those releases, these counts do not ask for GIN.
            given.lsa_barriers = given.lsa_barriers.max(std::mem::take(&mut given.barriers));
            given.rail_barriers = 0;
        }
        let stride = context_stride(&given, teams)?;
        let dense = Team { ranks: teams.world.ranks / stride.unwrap_or(1), ..teams.world };
        let mut totals = Totals {
            bytes: 0,
            signals: count(given.signals, "ginSignalCount")?,
            counters: count(given.counters, "ginCounterCount")?,
        };
        // SAFETY: as above.
        let needs_multicast =
            unsafe { totals.add_all(given.resources).and(serve_teams(&given, teams)) }?;
        let needs = Self {
            version,
            layout,
            needs_multicast,
            contexts: stride.map_or(0, |_| given.contexts.max(1) as u32),
            context_stride: stride.unwrap_or(1),
            lsa_barriers: totals.lsa_barriers(teams.lsa, given.lsa_barriers)?,
            hybrid_lsa_barriers: totals.lsa_barriers(teams.lsa, given.barriers)?,
            rail_barriers: totals.gin_barriers(teams.rail(), given.rail_barriers)?,
            hybrid_rail_barriers: totals.gin_barriers(teams.rail(), given.barriers)?,
            dense_barriers: totals.gin_barriers(dense, given.barriers)?,
            world_barriers: totals.gin_barriers(teams.world, given.world_barriers)?,
            totals,
        };
        needs.check(&given, teams).map(|()| needs)
    }

    fn check(&self, given: &Requirements, teams: &Teams) -> Outcome {
        let Totals { bytes, signals, counters } = self.totals;
        let (uses_gin, has_gin_resources) = (self.contexts > 0, signals + counters > 0);
        let limits = [
            (bytes, MAX_BYTES, "bytes of buffers"),
            (signals, MAX_SIGNALS, "signals"),
            (counters, MAX_COUNTERS, "counters"),
            (self.contexts.into(), MAX_CONTEXTS.into(), "contexts"),
        ];
        if let Some((_, most, what)) = limits.iter().find(|(wanted, most, _)| wanted > most) {
            invalid(format!("a device communicator has at most {most} {what}"))
        } else if given.fabric_features != 0 || given.fabric_barriers != 0 {
            misuse("Hocket does not have NCCL's compute fabric transport (CFT)")
        } else if (uses_gin || has_gin_resources) && self.layout != Layout::Current {
            misuse("kernels that use GIN must be compiled with the headers of NCCL 2.31 or later")
        } else if has_gin_resources && !uses_gin {
            invalid("signals, counters and barriers over GIN need a ginConnectionType")
        } else if ![0, abi::PROXY.into()].contains(&given.gin_type) {
            misuse("the only ginType for a program's kernels is NCCL_GIN_TYPE_PROXY")
        } else if uses_gin && !teams.reach.has_proxy {
            misuse("GIN needs NICs that reach the GPUs' memory, and this network has none")
        } else {
            Ok(())
        }
    }
}
