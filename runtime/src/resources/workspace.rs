//! The workspace, which is the window that holds a rank's scratch memory, flags and counters.

use std::cell::RefCell;

use hocket_bootstrap::Group;
use hocket_plan::abi::{BlockState, Workspace};
use hocket_plan::{Partition, Rank};
use hocket_topology::Hardware;

use super::paths::{Fault, try_paths};
use super::survey::Survey;
use super::ways;
use crate::config::Config;
use crate::device::{Kernel, Memory, RankDevice, Sharing};
use crate::error::{Error, Result};
use crate::team::{Team, first_that_works, warn_once};

/// Flags hold the low 32 bits of a block's clock. The clock starts just below the point where those
/// bits wrap, so that every long run tests the code that handles the wrap.
const FIRST_CLOCK: u64 = (1 << 32) - 4096;

/// A workspace, with what follows from the way in which the ranks share it.
pub struct SharedWorkspace {
    pub team: Team,
    pub hardware: Hardware,
    pub sharing: Sharing,
    pub layout: Workspace,
    pub memory: Memory,
}

/// Makes the workspace in the fastest kind of shared memory that passes a test. All ranks call this
/// together. `probe` is the kernel for that test, which only GPUs have.
pub fn share_workspace(
    group: &Group,
    device: &RankDevice,
    survey: &Survey,
    config: &Config,
    probe: Option<&Kernel>,
) -> Result<SharedWorkspace> {
    let (forced, signals) = (config.transport, config.signals);
    let apart = RefCell::new(ways::distant_pairs(survey));
    let unreachable = ways::unreachable_pairs(survey);
    let attempt = |&(ref domains, sharing): &(Partition, Sharing)| {
        let is_denied =
            |&&(a, b): &&(Rank, Rank)| sharing != Sharing::Host && !domains.separates(a, b);
        if let Some((a, b)) = unreachable.iter().find(is_denied) {
            apart.borrow_mut().extend(&unreachable);
            return Err(Error::System(format!(
                "the GPUs of ranks {a} and {b} have no peer access"
            )));
        }
        let team = Team::new(group.clone(), domains);
        let mut hardware = survey.hardware(domains.clone(), sharing);
        let blocks =
            survey.reports.iter().map(|it| it.function_blocks).fold(hardware.blocks, u32::max);
        let layout = Workspace { signals, blocks, ..hardware.workspace() };
        let memory = device.window(&team, layout.bytes(), sharing)?;
        let faults = try_paths(&team, device, &memory, &layout, probe)?;
        apart.borrow_mut().extend(faults.iter().filter_map(Fault::broken_pair));
        if let Some(fault) = faults.iter().find(|fault| !fault.is_tolerable()) {
            return Err(Error::System(fault.to_string()));
        }
        if let Some(split) = faults.first().filter(|_| hardware.keeps_lines_whole) {
            hardware.keeps_lines_whole = false;
            if group.rank() == Rank(0) {
                warn_once("lines", &format!("the lines protocol is not used, as {split}"));
            }
        }
        Ok(SharedWorkspace { team, hardware, sharing, layout, memory })
    };
    // A forced transport may leave no way at all, which is the user's mistake.
    ways::list(survey, forced, &apart.borrow())?;
    // Each failure may name pairs to keep apart, so the ways are listed anew after each.
    let mut tried = Vec::new();
    let ways = std::iter::from_fn(|| {
        let ways = ways::list(survey, forced, &apart.borrow()).ok()?;
        ways.into_iter().find(|way| !tried.contains(way)).inspect(|way| tried.push(way.clone()))
    });
    let name = |(domains, sharing): &(Partition, Sharing)| ways::name(survey, domains, *sharing);
    let shared = first_that_works(group.rank(), ways, name, attempt)?;

    let state =
        BlockState { clock: FIRST_CLOCK, previous_clock: FIRST_CLOCK, ..BlockState::default() };
    let states = vec![state; shared.layout.blocks as usize];
    // SAFETY: the states are inside the new workspace, and only this rank's kernels use them.
    unsafe {
        device.write(shared.memory.address + Workspace::STATES, bytemuck::cast_slice(&states))
    }?;
    Ok(shared)
}
