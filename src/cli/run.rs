//! `hocket run`.

use clap::Args;
use hocket::trial::Trial;
use hocket::{Buffer, Call, Communicator, DataType, Error, Hardware, Library};
use serde_json::json;

use super::Report;
use super::compile::{Check, summarise};
use super::flags::{Buffers, Execution, named, size};

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    check: Check,
    #[command(flatten)]
    execution: Execution,
    /// The larger of a rank's two buffers
    #[arg(long, default_value = "1MiB", value_parser = size)]
    size: u64,
    /// The type of the elements
    #[arg(long = "dtype", default_value = "f32", value_parser = named::<DataType>())]
    data_type: DataType,
    /// Decides the random data
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

pub fn allocate(
    communicator: &mut Communicator,
    buffers: Buffers,
    data_type: DataType,
    len: usize,
) -> Result<[Buffer; 2], Error> {
    let mut one = || match buffers {
        Buffers::Plain => communicator.allocate(data_type, len),
        Buffers::Registered => communicator.window(data_type, len),
    };
    Ok([one()?, one()?])
}

pub fn describe(hardware: &Hardware) -> String {
    let Hardware { ranks, gpus, name, .. } = hardware;
    match *gpus {
        0 => format!("{ranks} ranks on {name}"),
        gpus if gpus < *ranks => format!("{ranks} ranks sharing {gpus} x {name}"),
        gpus => format!("{ranks} ranks on {gpus} x {name}"),
    }
}

impl Run {
    pub fn run(&self) -> Result<Report, Error> {
        let (algorithm, target) = self.check.load()?;
        // What is past a limit is refused before any time goes into compiling it.
        let communicators = Library::new()
            .with(algorithm.clone())
            .communicators(target.ranks, &self.execution.config(&target))?;
        let trial = Trial::new(algorithm.collective(&target)?, self.data_type, self.size);
        let trial = Trial { seed: self.seed, ..self.execution.trial(trial) };
        self.execution.check_memory(&trial)?;
        let verified = algorithm.compile(&target)?;
        let mut tuning = self.execution.tuning();
        (tuning.protocol, tuning.direction) = (self.check.protocol, self.check.direction);
        let call = Call::algorithm(algorithm.name()).root(target.root).tuning(tuning);

        let hardware = describe(communicators[0].hardware());
        let wrong = hocket::on_each_rank(communicators, |communicator| {
            let buffers =
                allocate(communicator, self.check.buffers, trial.data_type, trial.capacity())?;
            let bench = trial.set_up(communicator.rank(), &buffers)?;
            communicator.run(
                &trial.configure(call, communicator.rank()),
                Some(bench.input),
                Some(bench.output),
            )?;
            bench.wrong()
        })?;

        let (wrong, elements, data_type) =
            (wrong.into_iter().sum(), trial.elements(), trial.data_type);
        let verdict = if wrong == 0 {
            "every element is right".into()
        } else {
            format!("{wrong} elements are wrong")
        };
        let text = format!(
            "{}\nran on {elements} {data_type} elements, with {hardware}: {verdict}",
            summarise(&verified).text
        );
        let json = json!({
            "algorithm": algorithm.name(), "hardware": hardware,
            "elements": elements, "wrong": wrong,
        });
        Ok(Report { text, json, wrong })
    }
}
