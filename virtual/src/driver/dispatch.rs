//! The whole machine: it answers calls, and runs the GPUs and the NICs in rounds.

use std::collections::BTreeMap;
use std::rc::Rc;

use hocket_virtual_protocol::{
    Call, Code, Handle, NicRequest, ProcessId, Reply, Request, Statistics, Value,
};

use super::answer::{Answer, Result};
use super::modules::{Assembler, PtxFilter};
use super::process::Process;
use super::shared::{Finding, Shared};
use crate::hardware::Hardware;
use crate::model::SourceMap;
use crate::nic::Nics;
use crate::world::World;

/// How a machine runs programs.
pub struct Options {
    /// The GPUs.
    pub hardware: Hardware,
    /// Decides the scheduler's delays.
    pub seed: u64,
    /// Whether to report every pair of accesses that the ISA's axioms leave unordered, including
    /// those that GPUs are known to order.
    pub is_strict: bool,
    /// Rewrites all PTX before it is read.
    pub ptx_filter: Option<PtxFilter>,
}

/// A virtual machine that runs only while one of its methods does.
pub struct Driver {
    shared: Shared,
    assembler: Assembler,
    nics: Nics,
    processes: BTreeMap<ProcessId, Process>,
    taken_findings: usize,
}

/// A call that has not been answered yet.
pub struct Pending {
    call: Call,
    answer: Answer,
}

impl Pending {
    pub(crate) fn new(call: Call) -> Self {
        Self { call, answer: Answer::Later }
    }
}

impl Driver {
    /// A machine on which no process runs yet.
    pub fn new(Options { hardware, seed, is_strict, ptx_filter }: Options) -> Self {
        Self {
            shared: Shared::new(World::new(hardware, seed, is_strict)),
            assembler: Assembler::new(ptx_filter),
            nics: Nics::default(),
            processes: BTreeMap::new(),
            taken_findings: 0,
        }
    }

    /// Makes a call, and runs the machine until the call returns. Returns `None` if that takes more
    /// than `max_rounds` rounds.
    pub fn call(&mut self, call: Call, max_rounds: u64) -> Option<Reply> {
        let mut pending = Pending::new(call);
        for _ in 0..max_rounds {
            if let Some(reply) = self.poll(&mut pending) {
                return Some(reply);
            }
            self.run_round();
        }
        None
    }

    /// What has been found since this was last called.
    pub fn take_findings(&mut self) -> Vec<Finding> {
        let new = self.shared.findings[self.taken_findings..].to_vec();
        self.taken_findings = self.shared.findings.len();
        new
    }

    /// How much the machine has done so far.
    pub fn statistics(&self) -> Statistics {
        let Shared { world, findings, .. } = &self.shared;
        Statistics {
            instructions: world.instructions,
            comparisons: world.checker.comparisons(),
            findings: findings.len(),
        }
    }

    pub(crate) fn world(&mut self) -> &mut World {
        &mut self.shared.world
    }

    /// Runs one round, and returns whether anything is left to run.
    pub(crate) fn run_round(&mut self) -> bool {
        self.shared.world.start_round();
        let has_transfers = self.nics.advance(&mut self.shared.world);
        let processes = self.processes.values_mut();
        let has_work = processes.fold(has_transfers, |any, it| it.advance(&mut self.shared) | any);
        let races = self.shared.world.checker.take_races();
        self.shared.findings.extend(races.into_iter().map(Finding::Race));
        has_work
    }

    pub(crate) fn end_process(&mut self, process: ProcessId) {
        self.processes.remove(&process).into_iter().for_each(|it| it.end(&mut self.shared));
    }

    pub(crate) fn close_endpoint(&mut self, endpoint: Handle) {
        self.nics.close(endpoint);
    }

    /// Returns the reply to a call, if the call can return now.
    pub(crate) fn poll(&mut self, pending: &mut Pending) -> Option<Reply> {
        if matches!(pending.answer, Answer::Later) {
            match self.answer(&pending.call) {
                Ok(answer) => pending.answer = answer,
                Err(refusal) => return Some(Err(refusal)),
            }
        }
        match &mut pending.answer {
            Answer::Now(value) => Some(Ok(std::mem::replace(value, Value::NOTHING))),
            Answer::After(ends, download) => {
                let views = ends.iter().map(|end| end.view()).collect::<Option<Vec<_>>>()?;
                views.into_iter().for_each(|view| self.shared.world.host.synchronise(view));
                let caller = &pending.call.caller;
                let health = self
                    .processes
                    .get(&caller.process)
                    .map_or(Ok(()), |it| it.check_context(caller));
                Some(health.map(|()| Value::Bytes(download.take())))
            }
            Answer::Later => None,
        }
    }

    fn answer(&mut self, Call { caller, request }: &Call) -> Result {
        let Self { shared, assembler, nics, processes, .. } = self;
        let gpus = shared.world.hardware.description().gpus.len();
        let process = processes.get_mut(&caller.process);
        let process = process
            .ok_or_else(|| Code::NotInitialized.because("the process has not called cuInit"));
        let process = process.and_then(|process| process.check_context(caller).map(|()| process));
        match request {
            Request::Describe => {
                Ok(Answer::Now(Value::Description(shared.world.hardware.description().clone())))
            }
            Request::Statistics => Ok(Answer::Now(Value::Statistics(self.statistics()))),
            Request::Attach { visible } => {
                Code::InvalidDevice
                    .unless(visible.iter().all(|gpu| gpu.index() < gpus), "there is no such GPU")?;
                let new = Process::new(caller.process, visible)?;
                processes.insert(caller.process, new).into_iter().for_each(|old| old.end(shared));
                Answer::DONE
            }
            Request::SourceMap { table, rank, lines } => {
                shared.world.source_maps.insert(
                    table.clone(),
                    Rc::new(SourceMap { rank: *rank, lines: lines.clone() }),
                );
                Answer::DONE
            }
            Request::Memory(request) => process?.memory_call(shared, caller, request),
            Request::Module(request) => process?.module_call(shared, assembler, caller, request),
            Request::Stream(request) => process?.stream_call(shared, caller, request),
            Request::Nic(request) => match *request {
                NicRequest::Open { ref name } => {
                    let nic = shared.world.hardware.pcie().nic(name);
                    let nic =
                        nic.ok_or_else(|| Code::InvalidValue.because("there is no such NIC"))?;
                    Answer::word(nics.open(caller.process, nic))
                }
                NicRequest::Register { endpoint, address, bytes } => {
                    let place = process?.space().borrow().locate_for_copy(address, bytes);
                    let place = place.map_err(|why| Code::InvalidValue.because(why))?;
                    nics.register(endpoint, place, address, bytes).and_then(Answer::word)
                }
                NicRequest::AddQueue { endpoint, peer, fields, first } => {
                    let (layout, space) = (bytemuck::cast(fields), process?.space().clone());
                    Answer::word(nics.add_queue(
                        &mut shared.world,
                        [endpoint, peer],
                        (layout, first),
                        space,
                    ))
                }
                NicRequest::Deregister { key } => {
                    nics.deregister(key);
                    Answer::DONE
                }
                NicRequest::Progress { endpoint, ref posts } => {
                    nics.progress(&mut shared.world, endpoint, posts).and_then(Answer::words)
                }
            },
        }
    }
}
