//! What each rank sends and connects to while very many ranks set up and run one small allreduce.
//!
//! The ranks are threads on the CPU, which meet over TCP as if they were on nodes of 8. They are
//! divided among a few processes, because one process may not open enough files for them all.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use hocket::{Backend, Communicator, Config, DataType, Error, Library, Operator, Rank};
use hocket_bootstrap::{Attempt, UniqueId};
use itertools::Itertools;
use tracing::field::{Field, Visit};
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

const RANKS_ON_NODE: u32 = 8;
const RANKS_FOR_EACH_ID: u32 = 64;
const ELEMENTS: usize = 1024;
const PROCESSES: u32 = 8;
/// The variable that tells a child process its share, the number of ranks and the ids.
const SHARE: &str = "SHARE_OF_RANKS";

/// How often each rank has logged each message.
#[derive(Clone, Default)]
struct Counts(Arc<Mutex<BTreeMap<(String, u64), u32>>>);

#[derive(Default)]
struct Logged {
    message: String,
    rank: Option<u64>,
}

impl Visit for Logged {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.rank = self.rank.or((field.name() == "rank").then_some(value));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn std::fmt::Debug) {
        if field.name() == "message" {
            self.message = format!("{value:?}");
        }
    }
}

impl<S: tracing::Subscriber> tracing_subscriber::Layer<S> for Counts {
    fn on_event(&self, event: &tracing::Event, _: Context<S>) {
        let mut logged = Logged::default();
        event.record(&mut logged);
        if let Some(rank) = logged.rank {
            *self.0.lock().expect("no panic").entry((logged.message, rank)).or_default() += 1;
        }
    }
}

impl Counts {
    /// The messages and the notices that a rank has sent, the links that it has dialled for them,
    /// and the peers that it has connected to for data. Notices are sent at a steady rate while any
    /// rank is compiling.
    fn of(&self, rank: u32) -> [u32; 4] {
        let counts = self.0.lock().expect("no panic");
        let count = |message: &str| counts.get(&(message.into(), rank.into())).copied();
        let logged = ["sending a message", "sending a notice", "dialling", "connected"];
        logged.map(|it| count(it).unwrap_or(0))
    }
}

/// Runs one process's share of the ranks, and prints each rank's counts as a line of JSON.
fn run_share(share: u32, ranks: u32, ids: &[UniqueId]) {
    let (counts, programs) = (Counts::default(), Library::new().programs());
    tracing_subscriber::registry().with(counts.clone()).init();
    let mut config = Config::default();
    (config.backend, config.nodes) = (Backend::Cpu, Some(ranks / RANKS_ON_NODE));
    let run = |rank: u32| {
        let group = Attempt::default().join_by_many(ids, Rank(rank), ranks, &config.options())?;
        let mut communicator = Communicator::join(group, &config, programs.clone())?;
        let after_set_up = counts.of(rank);
        let buffer = communicator.allocate(DataType::F32, ELEMENTS)?;
        buffer.view().write(&[rank as f32; ELEMENTS])?;
        communicator.allreduce(buffer.view(), buffer.view(), Operator::Sum)?;
        assert_eq!(buffer.view().read::<f32>()?, [(ranks * (ranks - 1) / 2) as f32; ELEMENTS]);
        println!("{:?}", [after_set_up, counts.of(rank)]);
        // No rank leaves until all have been counted.
        communicator.host_group().allgather("finish", &())?;
        Ok::<_, Error>(())
    };
    std::thread::scope(|scope| {
        for rank in share * ranks / PROCESSES..(share + 1) * ranks / PROCESSES {
            scope.spawn(move || run(rank).expect("the rank runs"));
        }
    });
}

fn measure(ranks: u32) -> Result<(), Box<dyn std::error::Error>> {
    let ids: Vec<_> = (0..ranks / RANKS_FOR_EACH_ID).map(|_| UniqueId::local()).try_collect()?;
    let (program, start) = (std::env::current_exe()?, Instant::now());
    let spawn = |share: u32| {
        let setting = format!("{share} {ranks} {}", ids.iter().join(" "));
        Command::new(&program).env(SHARE, setting).stdout(Stdio::piped()).spawn()
    };
    let mut all: Vec<[[u32; 4]; 2]> = Vec::new();
    for child in (0..PROCESSES).map(spawn).collect_vec() {
        let output = child?.wait_with_output()?;
        for line in String::from_utf8(output.stdout)?.lines() {
            all.push(serde_json::from_str(line)?);
        }
    }
    assert_eq!(all.len(), ranks as usize, "not every rank has the right sum");
    println!("{ranks} ranks take {:.1} s. The busiest rank has", start.elapsed().as_secs_f64());
    for (stage, name) in ["set-up", "the allreduce"].into_iter().enumerate() {
        let most = |kind: usize| all.iter().map(|it| it[stage][kind]).fold(0, u32::max);
        let [messages, notices, links, peers] = [0, 1, 2, 3].map(most);
        println!(
            "  after {name}: {messages} messages, {notices} notices, {links} links, {peers} peers"
        );
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Ok(setting) = std::env::var(SHARE) else {
        return [64, 256, 1024].into_iter().try_for_each(measure);
    };
    let words = setting.split(' ').collect_vec();
    let ids: Vec<_> = words[2..].iter().map(|id| id.parse()).try_collect()?;
    run_share(words[0].parse()?, words[1].parse()?, &ids);
    Ok(())
}
