//! `hocket compile`.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use hocket::{DataType, Error, Operator, Rank, Verified};
use hocket_kernels::Processor;
use hocket_plan::Capability;
use hocket_plan::abi::{KernelSpec, RankProgram};

use super::check::{Named, show_prints, summarise};
use super::device::DeviceFunction;
use super::files::write_whole;
use super::flags::named;
use super::form::Form;
use super::msccl;
use super::output::Report;

#[derive(Clone, Copy, ValueEnum)]
enum Emit {
    /// The copies and reductions that the program expands to
    Trace,
    /// The dataflow graph, for Graphviz
    Graph,
    /// Each rank's tasks, with their places in memory
    Tasks,
    /// Each lane's steps, with their waits, moves and signals
    Steps,
    /// The verified schedule, as RON
    Schedule,
    /// The table that one rank's kernel reads
    Table,
    /// One rank's GPU kernel, as LLVM IR
    Llvm,
    /// One rank's GPU kernel, as PTX
    Ptx,
    /// A function that your own kernels can call, as PTX, with a C header beside it
    Device,
    /// XML for MSCCL or RCCL
    Msccl,
}

#[derive(Args)]
pub struct Compile {
    #[command(flatten)]
    named: Named,
    /// The number of ranks [default: 4]
    #[arg(long)]
    ranks: Option<u32>,
    #[command(flatten)]
    form: Form,
    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// What to write
    #[arg(long, value_enum, default_value = "schedule")]
    emit: Emit,
    /// The rank whose table or kernel is written
    #[arg(long, default_value_t = 0)]
    rank: u32,
    /// The kernel's type of elements
    #[arg(long = "dtype", default_value = "f32", value_parser = named::<DataType>())]
    data_type: DataType,
    /// How the kernel reduces them
    #[arg(long = "op", default_value = "sum", value_parser = named::<Operator>())]
    operator: Operator,
    /// The compute capability of the kernel's GPU
    #[arg(long, default_value = "90")]
    capability: Capability,
    /// Let the kernel copy by TMA
    #[arg(long)]
    tma: bool,
    /// Let the kernel use NVLS
    #[arg(long)]
    nvls: bool,
    #[command(flatten)]
    export: msccl::Export,
}

impl Compile {
    pub fn run(&self) -> Result<Report, Error> {
        let subject = self.form.instance.subject(&self.named.name)?;
        let (algorithm, target) = self.form.resolve(&subject, self.ranks, self.named.size)?;
        show_prints(&algorithm, &target);
        let target = match self.emit {
            Emit::Msccl => self.export.target(target),
            Emit::Device if self.tma => {
                return Err(Error::Usage("a device function cannot use TMA".into()));
            }
            Emit::Device => {
                let mut target = target;
                target.lanes = 1;
                target
            }
            _ => target,
        };
        // These stages are written before the program is verified, because an author needs them
        // most when the verifier rejects it.
        let unverified = match self.emit {
            Emit::Trace => Some(algorithm.print_trace(&target)?),
            Emit::Tasks => Some(algorithm.print_tasks(&target)?),
            Emit::Steps => Some(algorithm.print_steps(&target)?),
            _ => None,
        };
        if let Some(text) = unverified {
            write_whole(&self.output, text.as_bytes())?;
        }
        let verified = self.form.compile(&algorithm, &target)?;
        let mut report = summarise(&algorithm, &verified);
        let gpu = Processor::Gpu(self.capability);
        let refused = |error: hocket_kernels::Error| Error::Usage(error.to_string());
        let contents = match self.emit {
            Emit::Trace | Emit::Tasks | Emit::Steps => return Ok(report),
            Emit::Device => {
                let &Self { data_type, operator, capability, nvls: uses_multicast, .. } = self;
                let path = &self.output;
                let function =
                    DeviceFunction { path, data_type, operator, capability, uses_multicast };
                report.text += &format!("\nthe header is {}", function.write(&verified)?.display());
                return Ok(report);
            }
            Emit::Table => self.program(&verified)?.print_table().into_bytes(),
            Emit::Schedule => verified.schedule().to_ron().into_bytes(),
            Emit::Graph => algorithm.graphviz(&target)?.into_bytes(),
            Emit::Llvm => {
                hocket_kernels::llvm_ir(&self.spec(&verified)?, gpu).map_err(refused)?.into_bytes()
            }
            Emit::Ptx => hocket_kernels::code(&self.spec(&verified)?, gpu).map_err(refused)?,
            Emit::Msccl => self.export.write(&verified, self.form.protocol, &mut report)?,
        };
        write_whole(&self.output, &contents)?;
        Ok(report)
    }

    fn program(&self, verified: &Verified) -> Result<RankProgram, Error> {
        let ranks = verified.schedule().collective.ranks;
        if self.rank >= ranks {
            return Err(Error::Usage(format!(
                "rank {} is not one of the {ranks} ranks",
                self.rank
            )));
        }
        RankProgram::new(verified, Rank(self.rank)).map_err(|error| Error::Usage(error.to_string()))
    }

    fn spec(&self, verified: &Verified) -> Result<KernelSpec, Error> {
        let spec = KernelSpec::new(self.program(verified)?.shape, self.data_type, self.operator);
        Ok(KernelSpec { uses_tma: self.tma, uses_multicast: self.nvls, ..spec })
    }
}
