//! Simulates calls of one algorithm or collective. `hocket sim` and `hocket report` both get their
//! times from here.

use std::rc::Rc;
use std::sync::Arc;

use clap::Args;
use hocket::{
    Algorithm, DataType, Direction, Error, Operator, Protocol, Registered, Target, Verified,
};
use hocket_engine::selection::{as_selected, may_pipeline, refused, switching};
use hocket_tuner::{Estimate, Launch, Limits, Model, SimulatedMachine};

use crate::cli::flags::{Buffers, Skew, Subject, named, size};
use crate::cli::form::Form;
use crate::cli::query::Arguments;
use crate::cli::simulated::{Simulated, hardware};

#[derive(Args, Clone)]
pub struct Simulation {
    #[command(flatten)]
    pub simulated: Simulated,
    #[command(flatten)]
    pub form: Form,
    /// Simulate an ideal machine: links run at their nominal rates, and latencies and thread blocks
    /// take no time
    #[arg(long)]
    ideal: bool,
    /// Run in place, so that the output buffer overlaps the input buffer
    #[arg(long)]
    in_place: bool,
    /// The type of elements
    #[arg(long = "dtype", default_value = "f32", value_parser = named::<DataType>())]
    data_type: DataType,
    /// How elements are reduced
    #[arg(long = "op", default_value = "sum", value_parser = named::<Operator>())]
    operator: Operator,
    /// The number of thread blocks for each rank [default: as selected]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=256))]
    blocks: Option<u32>,
    /// The size of the part of a chunk that one block handles in one tile [default: as selected]
    #[arg(long, value_parser = size)]
    slice: Option<u64>,
    #[command(flatten)]
    skew: Skew,
}

/// A schedule with its model.
pub struct Modelled {
    pub algorithm: Algorithm,
    pub verified: Arc<Verified>,
    pub model: Model,
    /// The least microseconds that any schedule could take for a size.
    pub bound: Option<Box<dyn Fn(u64) -> f64>>,
    pub is_pipelined: bool,
    /// The machine, in words.
    pub machine: String,
}

/// One simulated call.
pub struct Outcome {
    pub schedule: Rc<Modelled>,
    pub bytes: u64,
    pub estimate: Estimate,
}

/// Compiles and verifies an algorithm.
pub type Compile<'a> = &'a dyn Fn(&Algorithm, &Target) -> Result<Arc<Verified>, Error>;

impl Simulation {
    /// Simulates a call of each size, and passes each outcome to `keep`.
    pub fn run<T>(
        &self,
        subject: &Subject,
        sizes: &[u64],
        compile: Compile,
        keep: impl Fn(Outcome) -> T,
    ) -> Result<Vec<T>, Error> {
        if sizes.contains(&0) {
            return Err(Error::Usage("a size is at least one byte".into()));
        }
        let mut target = self.form.target(subject.algorithm(), self.simulated.ranks)?;
        // A compiled schedule has its own memory domains, which may differ from the flags.
        if let Some(compiled) = subject.algorithm().and_then(Algorithm::compiled) {
            target.domains = compiled.schedule().domains.clone();
        }
        let machine = self.simulated.machine(&self.form.instance, &target)?;
        let calls = Calls { flags: self, machine, compile };
        match subject {
            Subject::Algorithm(algorithm) if !algorithm.stands_for_collective(&target) => {
                Ok(calls.of_algorithm(algorithm, target, sizes)?.into_iter().map(keep).collect())
            }
            _ => {
                let call = |&bytes| calls.of_collective(subject, &target, bytes).map(&keep);
                sizes.iter().map(call).collect()
            }
        }
    }
}

struct Calls<'a> {
    flags: &'a Simulation,
    machine: SimulatedMachine,
    compile: Compile<'a>,
}

impl Calls<'_> {
    fn model(&self, algorithm: &Algorithm, target: &Target) -> Result<Rc<Modelled>, Error> {
        let Simulation { simulated, form, ideal, data_type, operator, .. } = self.flags;
        let machine = self.machine.clone().with_skew(self.flags.skew.skew);
        let machine = &if *ideal { machine.ideal() } else { machine };
        let verified = (self.compile)(algorithm, target)?;
        let model = Model::new(&verified, machine, switching(*data_type, *operator));
        let model = model.map_err(refused)?;
        Ok(Rc::new(Modelled {
            algorithm: algorithm.clone(),
            bound: model.bound().map(|bound| Box::new(bound) as _),
            model,
            verified,
            is_pipelined: target.is_pipelined,
            machine: simulated.describe(&form.instance, target),
        }))
    }

    /// Simulates a call as the selection would run it.
    fn of_collective(
        &self,
        subject: &Subject,
        target: &Target,
        bytes: u64,
    ) -> Result<Outcome, Error> {
        let Simulation { ref form, data_type, operator, in_place, blocks, slice, .. } = *self.flags;
        let mut call = Arguments { data_type, operator, in_place, ..form.arguments(target, bytes) };
        (call.tuning.blocks, call.tuning.slice_bytes) = (blocks, slice);
        let (choice, algorithm) = call.choose(subject, &hardware(&self.machine))?;
        let launch = Launch { blocks: choice.blocks, slice_bytes: choice.slice_bytes };
        let schedule = self.model(&algorithm, &form.target_of(choice))?;
        let estimate = schedule.model.simulate(bytes, launch).map_err(refused)?;
        Ok(Outcome { schedule, bytes, estimate })
    }

    fn of_algorithm(
        &self,
        algorithm: &Algorithm,
        mut target: Target,
        sizes: &[u64],
    ) -> Result<Vec<Outcome>, Error> {
        let Simulation { ref form, ideal, in_place, blocks, slice, .. } = *self.flags;
        let hardware = self.machine.hardware();
        let limits = Limits { blocks, slice_bytes: slice, ..Limits::up_to(hardware.blocks) };
        target.in_place = in_place || target.registered != Registered::BOTH;
        target.nic_reach = hardware.nic_reach;
        target.direction = target.direction.or(hardware.target().direction);
        target.lanes = blocks.unwrap_or(limits.max_blocks);

        // `send_receive` is simulated as a point-to-point transfer, which pushes its data through a
        // channel. If the flags ask for something that transfers cannot do, it is simulated as a
        // collective.
        let is_transfer = algorithm.name() == "send_receive"
            && form.buffers == Buffers::Plain
            && form.direction != Some(Direction::Pull)
            && form.protocol != Some(Protocol::Lines);
        if is_transfer {
            target.direction = Some(Direction::Push);
        }

        let has_choice = form.pipeline.is_none() && !is_transfer && !ideal;
        let may_pipeline = |bytes: u64| has_choice && may_pipeline(hardware, bytes);
        let first = self.model(algorithm, &target)?;
        target.is_pipelined = true;
        let is_wanted = sizes.iter().any(|&bytes| may_pipeline(bytes));
        let pipelined = is_wanted.then(|| self.model(algorithm, &target)).transpose()?;
        let simulate = |bytes: u64| {
            let second = pipelined.as_ref().filter(|_| may_pipeline(bytes));
            let (model, estimate) = match is_transfer {
                true => (&first.model, first.model.transfer(bytes, limits)),
                false => as_selected(&first.model, second.map(|it| &it.model), bytes, limits)?,
            };
            let schedule = second.filter(|it| std::ptr::eq(&it.model, model)).unwrap_or(&first);
            Ok(Outcome { schedule: schedule.clone(), bytes, estimate })
        };
        sizes.iter().copied().map(simulate).collect()
    }
}
