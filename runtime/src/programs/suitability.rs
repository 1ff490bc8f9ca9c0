//! Whether a schedule can run a call.
//!
//! The runtime and the selection share this check, so the selection never picks a schedule that
//! the runtime would refuse.

use hocket_plan::abi::RankProgram;
use hocket_plan::{
    Area, DataType, Engine, Kind, MAX_AVERAGED_TERMS, NicReach, NotInvariant, Operator,
    ReductionOrder,
};
use thiserror::Error;

use super::query::{Choice, Query};
use crate::error::Error;

/// Why a valid call cannot be run in the way that was asked for. Another algorithm or another
/// engine may still be able to run it.
#[derive(Clone, Debug, Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what it and its fields mean")]
pub enum Unsuitable {
    #[error("{name} computes {computed}, not {wanted}")]
    OtherCollective { name: String, computed: String, wanted: Kind },
    #[error("no schedule has the {choice} that this call forces")]
    Forced { choice: &'static str },
    #[error("this schedule of {name} {objection}")]
    Schedule { name: String, objection: Objection },
    #[error("clusters of {cluster} need {least} blocks, and this call can use {most}")]
    Clusters { cluster: u32, least: u32, most: u32 },
    #[error("{name} reduces as {own}, but this invariant communicator as {required}")]
    OtherOrder { name: String, own: Box<ReductionOrder>, required: Box<ReductionOrder> },
    #[error("{name} is not invariant: {why}")]
    NoFixedOrder { name: String, why: NotInvariant },
    #[error(
        "a pre-multiplied sum of {0} is not invariant, as a product is rounded only if it is sent \
         to another rank"
    )]
    RoundedProduct(DataType),
    /// The source of programs has no schedule or no kernel for the request.
    #[error(transparent)]
    NoProgram(Error),
}

/// What keeps a schedule from running a call.
#[derive(Clone, Copy, Debug, Error)]
pub enum Objection {
    #[error("needs registered buffers")]
    NeedsWindows,
    #[error("is for ranks that are divided among nodes in another way")]
    OtherDomains,
    #[error("needs a network that reaches the caller's buffers")]
    NeedsNicReach,
    #[error("sends its input as it is, so it cannot apply a factor")]
    CannotApplyFactor,
    #[error("needs two registered buffers that do not overlap")]
    NotInPlace,
    #[error("has lanes that the call's blocks cannot be divided among")]
    TooManyLanes,
    #[error("uses the lines protocol, but 128-byte stores may be split here")]
    LinesMaySplit,
    #[error("crosses a network, which the copy engines cannot")]
    CopiesOverNetwork,
    #[error("computes or uses flags, which the copy engines cannot")]
    NeedsKernel,
    #[error("has types or formulas, which need bf16, f16 or f32")]
    NeedsPlainFloats,
    #[error("has a reduction of over {MAX_AVERAGED_TERMS} terms, which cannot be averaged")]
    TooManyTerms,
    #[error("is typed or runs on the copy engines, so it takes one call at a time")]
    CannotBeFused,
}

impl From<Unsuitable> for Error {
    fn from(why: Unsuitable) -> Self {
        match why {
            Unsuitable::NoProgram(error) => error,
            why => Self::Usage(why.to_string()),
        }
    }
}

impl Query<'_> {
    /// Checks that `program`, which is the program of `choice`, can run this call.
    pub fn check(&self, program: &RankProgram, choice: &Choice) -> Result<(), Unsuitable> {
        match self.objection(program, choice) {
            Some(objection) => Err(Unsuitable::Schedule { name: program.name.clone(), objection }),
            None => self.check_order(program),
        }
    }

    /// A schedule that was loaded from a file ignores its recipe's target. So it has to be checked
    /// against each kind of call, even if it suited an earlier one.
    fn objection(&self, program: &RankProgram, choice: &Choice) -> Option<Objection> {
        let hardware = self.hardware;
        let lacks_window = (program.registered.input && !self.registered.input)
            || (program.registered.output && !self.registered.output);
        let has_factor = self.operator == Operator::PreMulSum;
        let sends_own_buffers = program.nic_reach == NicReach::OwnBuffers;
        let uses_lines = program.scratch.slots_of(Area::Lines) > 0;
        let is_copied = choice.engine == Engine::Copy;
        let objections = [
            (lacks_window, Objection::NeedsWindows),
            (!program.shape.takes(self.data_type), Objection::NeedsPlainFloats),
            (program.domains != hardware.domains, Objection::OtherDomains),
            (program.nic_reach > hardware.nic_reach, Objection::NeedsNicReach),
            (sends_own_buffers && has_factor, Objection::CannotApplyFactor),
            (self.in_place && !program.in_place, Objection::NotInPlace),
            (program.widest > choice.recipe.target.lanes, Objection::TooManyLanes),
            (uses_lines && !hardware.keeps_lines_whole, Objection::LinesMaySplit),
            (is_copied && !program.domains.is_whole(), Objection::CopiesOverNetwork),
            (is_copied && (program.copies.is_none() || has_factor), Objection::NeedsKernel),
        ];
        objections.into_iter().find_map(|(applies, objection)| applies.then_some(objection))
    }

    fn check_order(&self, program: &RankProgram) -> Result<(), Unsuitable> {
        let Some(required) = self.reduction_order else { return Ok(()) };
        let name = || program.name.clone();
        match &program.reduction_order {
            Ok(own) if own.is_empty() || own == required => Ok(()),
            Ok(own) => Err(Unsuitable::OtherOrder {
                name: name(),
                own: own.clone().into(),
                required: required.clone().into(),
            }),
            Err(why) => Err(Unsuitable::NoFixedOrder { name: name(), why: why.clone() }),
        }
    }
}
