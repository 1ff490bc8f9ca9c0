//! `hocket check` and `hocket compile`.

use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, ValueEnum};
use hocket::{
    Algorithm, DataType, Direction, Error, Operator, Protocol, Rank, ReductionOrder, Registered,
    Target, Verified,
};
use hocket_kernels::Processor;
use hocket_plan::Capability;
use hocket_plan::Costs;
use hocket_plan::abi::{KernelSpec, RankProgram};
use serde_json::json;

use super::files::write_whole;
use super::flags::{Buffers, Instance, named};
use super::msccl;
use super::output::Report;

#[derive(Args)]
pub struct Check {
    /// A built-in name, FILE.coll, FILE.coll:NAME, a compiled FILE.ron or an MSCCL FILE.xml
    #[arg(value_name = "ALGO")]
    pub algorithm: String,
    /// The number of ranks [default: 4]
    #[arg(long)]
    pub ranks: Option<u32>,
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

impl Check {
    pub fn load(&self, ranks: Option<u32>) -> Result<(Algorithm, Target), Error> {
        let algorithm = self.instance.load(&self.algorithm)?;
        algorithm.check_choices(self.protocol, self.direction)?;
        let mut target = self.instance.target(Some(&algorithm), ranks)?;
        if self.buffers == Buffers::Registered {
            target.registered = Registered::all_of(algorithm.kind());
        }
        target.protocol = self.protocol.unwrap_or_default();
        (target.direction, target.is_pipelined) = (self.direction, self.pipeline == Some(true));
        target.uses_symmetry = self.symmetry.unwrap_or(target.uses_symmetry);
        Ok((algorithm, target))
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

    pub fn run(&self) -> Result<Report, Error> {
        let (algorithm, target) = self.load(self.ranks)?;
        let verified = self.compile(&algorithm, &target)?;
        let mut report = summarise(&algorithm, &verified);
        if let Some(Ok(order)) = self.invariant.then(|| verified.reduction_order()) {
            let of_mode = ReductionOrder::by_nodes(target.ranks, &target.nodes);
            report.json["invariant"] = json!(true);
            report.text += &match order {
                _ if order.is_empty() => "\ninvariant: it reduces nothing".into(),
                _ if order == of_mode => format!("\ninvariant: it reduces as {order}"),
                _ => format!(
                    "\ninvariant: it reduces as {order}, but the invariant mode as {of_mode}"
                ),
            };
        }
        // The schedule is not freed. Freeing millions of steps takes seconds, and the process is
        // about to end.
        std::mem::forget(verified);
        Ok(msccl::with_import_warnings(report, &algorithm))
    }
}

pub fn summarise(algorithm: &Algorithm, verified: &Verified) -> Report {
    let schedule = verified.schedule();
    let costs @ Costs { steps, moves, waits, scratch_chunks, traffic, messages, .. } =
        verified.costs();
    let (name, collective, ranks) =
        (&schedule.name, schedule.collective.name(), schedule.collective.ranks);
    let is_judged = msccl::is_result_judged(algorithm);
    let verdict = match is_judged {
        true => format!("is a correct {collective} on {ranks} ranks: right result,"),
        false => {
            format!("names no standard collective, so its result is not judged. On {ranks} ranks:")
        }
    };
    let network = if schedule.domains.is_whole() {
        ""
    } else {
        &format!(", and posts {messages} network messages")
    };
    let mut text = format!(
        "{name} {verdict} no deadlock, no race, in bounds\n\
         steps: {steps}, moves: {moves}, waits: {waits}, scratch chunks a rank: {scratch_chunks}\n\
         a rank sends at most {traffic:.2} times the size{network}"
    );
    let representatives = schedule.ranks.len();
    if !schedule.symmetry.is_trivial() {
        let symmetry = &schedule.symmetry;
        text += &format!("\nsymmetry: {symmetry}; ranks compiled: {representatives}");
    }
    let mut json = json!(costs);
    json["symmetry"] = json!(schedule.symmetry);
    json["representatives"] = json!(representatives);
    json["algorithm"] = json!(name);
    json["collective"] = json!(collective);
    json["ranks"] = json!(ranks);
    json["result_judged"] = json!(is_judged);
    Report::new(text, json)
}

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
    /// XML for MSCCL or RCCL
    Msccl,
}

#[derive(Args)]
pub struct Compile {
    #[command(flatten)]
    check: Check,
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
        let (algorithm, target) = self.check.load(self.check.ranks)?;
        let target = match self.emit {
            Emit::Msccl => self.export.target(target),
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
        let verified = self.check.compile(&algorithm, &target)?;
        let mut report = summarise(&algorithm, &verified);
        let gpu = Processor::Gpu(self.capability);
        let refused = |error: hocket_kernels::Error| Error::Usage(error.to_string());
        let contents = match self.emit {
            Emit::Trace | Emit::Tasks | Emit::Steps => return Ok(report),
            Emit::Table => self.program(&verified)?.print_table().into_bytes(),
            Emit::Schedule => verified.schedule().to_ron().into_bytes(),
            Emit::Graph => algorithm.graphviz(&target)?.into_bytes(),
            Emit::Llvm => {
                hocket_kernels::llvm_ir(&self.spec(&verified)?, gpu).map_err(refused)?.into_bytes()
            }
            Emit::Ptx => hocket_kernels::code(&self.spec(&verified)?, gpu).map_err(refused)?,
            Emit::Msccl => self.export.write(&verified, self.check.protocol, &mut report)?,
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
