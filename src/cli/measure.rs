//! Times calls of Hocket or of NCCL. Both run on the same streams and are timed by the same method.
//!
//! A *replay* is 100 calls, or 10 calls for sizes above 1 MiB. On a GPU, these calls form one CUDA
//! graph. A replay's time is the shortest time that any rank measured, because the other ranks'
//! times include waiting for the last rank to be launched. The reported time is the median of 7
//! replays, which follow one replay to warm up.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hocket::{Call, Communicator, DataType, Engine, Error, Kind, Rank, Tuning};
use hocket_engine::trial::{Trial, TrialBuffers};
use hocket_peer::{Library, Nccl};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::flags::Buffers;

const REPLAYS: usize = 7;
const WARM_UP: Duration = Duration::from_millis(200);

/// One set of buffers and data, to be timed under each of the tunings.
pub struct Case {
    pub subject: String,
    pub is_algorithm: bool,
    pub buffers: Buffers,
    pub root: Rank,
    pub trial: Trial,
}

impl Case {
    /// The size of the larger of a rank's two buffers.
    pub fn bytes(&self) -> u64 {
        (self.trial.elements() * self.trial.data_type.bytes()) as u64
    }
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    /// The time of one call in each replay.
    times: Vec<Duration>,
    pub wrong: usize,
    pub choice: String,
}

pub struct Method<'a> {
    pub tunings: &'a [Tuning],
    pub uses_graph: bool,
    pub peer: Option<Arc<Library>>,
}

impl Method<'_> {
    /// Times every case with every tuning, and returns this rank's samples in that order.
    pub fn measure(
        &self,
        communicator: &mut Communicator,
        cases: &[Case],
    ) -> Result<Vec<Sample>, Error> {
        warm_up(communicator)?;
        let peer =
            self.peer.as_ref().map(|library| Nccl::join(library, communicator)).transpose()?;
        let mut samples = Vec::new();
        for alike in
            cases.chunk_by(|a, b| (a.buffers, a.trial.data_type) == (b.buffers, b.trial.data_type))
        {
            let (kind, data_type) = (alike[0].buffers, alike[0].trial.data_type);
            let len = alike.iter().map(|case| case.trial.capacity()).max().unwrap_or(0);
            let buffers = match &peer {
                Some(peer) => {
                    let one =
                        || peer.allocate(communicator, data_type, len, kind == Buffers::Registered);
                    [one()?, one()?]
                }
                None => hocket_engine::trial::buffers(
                    communicator,
                    kind == Buffers::Registered,
                    data_type,
                    len,
                )?,
            };
            for case in alike {
                let bench = case.trial.set_up(communicator.rank(), &buffers)?;
                for (index, &tuning) in self.tunings.iter().enumerate() {
                    if index > 0 {
                        bench.reset()?;
                    }
                    samples.push(self.sample(communicator, peer.as_ref(), case, &bench, tuning)?);
                }
            }
        }
        Ok(samples)
    }

    pub fn sample(
        &self,
        communicator: &mut Communicator,
        peer: Option<&Nccl>,
        case: &Case,
        bench: &TrialBuffers,
        tuning: Tuning,
    ) -> Result<Sample, Error> {
        let (trial, TrialBuffers { input, output, .. }) = (&case.trial, bench);
        let kind = trial.collective.kind();
        let call =
            kind.filter(|_| !case.is_algorithm).map_or(Call::algorithm(&case.subject), Call::new);
        let call = trial.configure(call.root(case.root).tuning(tuning), communicator.rank());
        let once = |communicator: &mut Communicator| match (peer, kind) {
            (Some(peer), Some(kind)) => {
                peer.run(kind, trial.operator, case.root, trial.collective.ranks, [*input, *output])
            }
            (Some(_), None) => Err(Error::Usage(format!("NCCL has no {}", case.subject))),
            (None, _) => bench.run(communicator, &call),
        };

        synchronize_ranks(communicator)?;
        once(communicator)?;
        // Repeating an in-place call changes its input, so only the first can be checked.
        let first_wrong = trial.in_place.then(|| bench.wrong()).transpose()?;
        synchronize_ranks(communicator)?;
        let calls = if trial.elements() * trial.data_type.bytes() <= 1 << 20 { 100 } else { 10 };
        let times = self
            .time(communicator, |communicator| (0..calls).try_for_each(|_| once(communicator)))?;
        let choice = match peer {
            Some(_) => String::new(),
            None => {
                let choice = bench.choice(communicator, &call)?;
                let (name, protocol) = (choice.recipe.algorithm, choice.recipe.target.protocol);
                let launch = format!("{}x{}", choice.blocks, choice.threads);
                match choice.engine {
                    Engine::Threads => format!("{name} {protocol} {launch}"),
                    Engine::Copy => format!("{name} copy"),
                    engine => format!("{name} {protocol} {launch} {engine}"),
                }
            }
        };
        let wrong = first_wrong.map_or_else(|| bench.wrong(), Ok)?;
        Ok(Sample { times: times.into_iter().map(|time| time / calls).collect(), wrong, choice })
    }

    fn time(
        &self,
        communicator: &mut Communicator,
        calls: impl Fn(&mut Communicator) -> Result<(), Error>,
    ) -> Result<Vec<Duration>, Error> {
        let stream = communicator.stream();
        let graph = stream
            .as_ref()
            .filter(|_| self.uses_graph)
            .map(|stream| stream.capture(|| calls(communicator)))
            .transpose()?;
        // Instantiating a graph can wait for the GPU to be idle. So no rank launches a kernel,
        // which would wait for its peers, until all ranks have their graphs.
        communicator.host_group().allgather("capture a graph", &())?;
        let mut replay = || {
            synchronize_ranks(communicator)?;
            match (&stream, &graph) {
                (Some(stream), Some(graph)) => stream.time(|| graph.replay()),
                (Some(stream), None) => stream.time(|| calls(communicator)),
                (None, _) => {
                    let start = Instant::now();
                    calls(communicator).map(|()| start.elapsed())
                }
            }
        };
        replay()?;
        let times = (0..REPLAYS).map(|_| replay()).collect();
        synchronize_ranks(communicator).and(times)
    }
}

pub fn warm_up(communicator: &mut Communicator) -> Result<(), Error> {
    synchronize_ranks(communicator)?;
    // A virtual machine's cores may share one physical core until they have been busy for a while.
    let start = Instant::now();
    while communicator.hardware().gpus == 0 && start.elapsed() < WARM_UP {
        std::hint::spin_loop();
    }
    Ok(())
}

/// Waits until every rank has finished all its calls.
fn synchronize_ranks(communicator: &mut Communicator) -> Result<(), Error> {
    communicator.synchronize()?;
    communicator.barrier()?;
    communicator.synchronize()
}

/// The time of one call in microseconds, from all ranks' samples of it.
pub fn microseconds(samples: &[&Sample]) -> f64 {
    let shortest = |replay: usize| samples.iter().map(|sample| sample.times[replay]).min();
    let median = (0..REPLAYS).filter_map(shortest).sorted().nth(REPLAYS / 2);
    median.unwrap_or_default().as_secs_f64() * 1e6
}

/// The GPU's rate for a large copy, counting bytes read and written, in GB/s.
pub fn copy_rate(communicator: &Communicator) -> Result<Option<f64>, Error> {
    const BYTES: usize = 1 << 30;
    let Some(stream) = communicator.stream() else { return Ok(None) };
    let [from, to] =
        [communicator.allocate(DataType::U8, BYTES)?, communicator.allocate(DataType::U8, BYTES)?];
    let trial = Trial::new(
        hocket_plan::Collective::standard(Kind::Broadcast, 1, Rank(0)),
        DataType::U8,
        BYTES as u64 - 64,
    );
    let buffers = [from, to];
    let bench = trial.set_up(Rank(0), &buffers)?;
    let copy = |_| stream.time(|| stream.copy(bench.input, bench.output));
    let times: Vec<Duration> = (0..=REPLAYS).map(copy).try_collect()?;
    Ok(times
        .into_iter()
        .sorted()
        .nth(REPLAYS / 2)
        .map(|time| 2.0 * trial.count as f64 / time.as_secs_f64() / 1e9))
}
