//! The flags that say in which form an algorithm is compiled.

use std::sync::Arc;

use clap::Args;
use hocket::{
    Algorithm, DataType, Direction, Error, Operator, Protocol, Registered, Target, Tuning, Verified,
};
use hocket_runtime::Choice;

use super::flags::{Buffers, Instance, Subject, named};
use super::query::Arguments;
use super::simulated::{Simulated, hardware};

#[derive(Args, Clone)]
pub struct Form {
    #[command(flatten)]
    pub instance: Instance,
    /// Whether peers can address the caller's buffers
    #[arg(long, default_value = "plain", value_parser = named::<Buffers>())]
    pub buffers: Buffers,
    /// The protocol, which determines how a receiver learns that data has arrived
    #[arg(long, value_parser = named::<Protocol>())]
    pub protocol: Option<Protocol>,
    /// Whether the sender writes the data of a bulk transfer (push) or the receiver reads it (pull)
    #[arg(long, value_parser = named::<Direction>())]
    pub direction: Option<Direction>,
    /// Whether the algorithm's phases overlap, each in lanes of its own
    #[arg(long)]
    pub pipeline: Option<bool>,
    /// Whether only representative ranks are compiled [default: true for more than 16 ranks]
    #[arg(long)]
    pub symmetry: Option<bool>,
    /// Require that every element is reduced in the same order, whatever its position
    #[arg(long)]
    pub invariant: bool,
}

impl Form {
    /// The target for which the flags ask. `algorithm` is `None` for a collective.
    pub fn target(
        &self,
        algorithm: Option<&Algorithm>,
        ranks: Option<u32>,
    ) -> Result<Target, Error> {
        let mut target = self.instance.target(algorithm, ranks)?;
        target.check().map_err(Error::Usage)?;
        if let Some(algorithm) = algorithm {
            algorithm.check_choices(self.protocol, self.direction)?;
            if self.buffers == Buffers::Registered {
                target.registered = Registered::all_of(algorithm.kind());
            }
        }
        target.protocol = self.protocol.unwrap_or_default();
        (target.direction, target.is_pipelined) = (self.direction, self.pipeline == Some(true));
        target.uses_symmetry = self.symmetry.unwrap_or(target.uses_symmetry);
        Ok(target)
    }

    /// Returns the algorithm and the target to compile. For a collective, these are what a call of
    /// `bytes` would use.
    pub fn resolve(
        &self,
        subject: &Subject,
        ranks: Option<u32>,
        bytes: u64,
    ) -> Result<(Algorithm, Target), Error> {
        let target = self.target(subject.algorithm(), ranks)?;
        match *subject {
            Subject::Algorithm(ref algorithm) => Ok((algorithm.clone(), target)),
            Subject::Collective(_) => {
                let machine = Simulated::default().machine(&self.instance, &target)?;
                let (choice, algorithm) =
                    self.arguments(&target, bytes).choose(subject, &hardware(&machine))?;
                Ok((algorithm, self.target_of(choice)))
            }
        }
    }

    pub fn target_of(&self, choice: Choice) -> Target {
        let mut target = choice.recipe.target;
        target.uses_symmetry = self.symmetry.unwrap_or(target.uses_symmetry);
        target
    }

    /// Adds the choices that the flags force to `tuning`.
    pub fn tuning(&self, mut tuning: Tuning) -> Tuning {
        (tuning.protocol, tuning.direction) = (self.protocol, self.direction);
        tuning.pipeline = self.pipeline;
        tuning
    }

    /// The arguments of a call that sums floats and is not in place.
    pub fn arguments(&self, target: &Target, bytes: u64) -> Arguments {
        Arguments {
            bytes,
            data_type: DataType::F32,
            operator: Operator::Sum,
            root: target.root,
            buffers: self.buffers,
            in_place: false,
            invariant: self.invariant,
            tuning: self.tuning(Tuning::default()),
        }
    }

    pub fn compile(&self, algorithm: &Algorithm, target: &Target) -> Result<Arc<Verified>, Error> {
        let verified = algorithm.compile(target)?;
        match self.invariant.then(|| verified.reduction_order()) {
            Some(Err(why)) => {
                Err(Error::Algorithm(format!("{} is not invariant: {why}", algorithm.name())))
            }
            _ => Ok(verified),
        }
    }
}
