//! Generates random valid programs. Each must compile, pass the verifier, and compute the same
//! values as a simple interpreter.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

use hocket_engine::trial::buffers;
use hocket_engine::{
    Algorithm, Backend, Call, Communicator, Config, DataType, Direction, Library, NicReach,
    Partition, Protocol, Registered, Target, Transport, Tuning, Verified,
};
use itertools::{Itertools, iproduct};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, IteratorRandom};
use rand::{Rng, RngExt, SeedableRng, TryRng};

const COUNT: usize = 301;

type Chunk = (&'static str, u32, usize);

/// A random program, with the values that interpreting it gives.
pub struct RandomProgram {
    /// The number of ranks that the program is written for.
    pub ranks: u32,
    parts: usize,
    /// The program's source text.
    pub text: String,
    values: HashMap<Chunk, Vec<i32>>,
}

impl RandomProgram {
    /// Generates the program for a seed.
    pub fn new(seed: u64, most_ranks: u32, most_steps: usize) -> Self {
        Self::chosen_by(&mut SmallRng::seed_from_u64(seed), most_ranks, most_steps)
    }

    fn chosen_by(random: &mut impl Rng, most_ranks: u32, most_steps: usize) -> Self {
        let mut numbers = SmallRng::seed_from_u64(0);
        let (ranks, parts) = (random.random_range(2..=most_ranks), random.random_range(1..=3));
        let chunks = |buffer| iproduct!([buffer], 0..ranks, 0..parts).collect_vec();
        let (mut readable, writable) =
            (chunks("input"), [chunks("output"), chunks("spare")].concat());
        let mut values: HashMap<Chunk, Vec<i32>> = readable
            .iter()
            .map(|&chunk| (chunk, (0..COUNT).map(|_| numbers.random()).collect()))
            .collect();
        let name = |(buffer, rank, part): &Chunk| format!("{buffer}[{rank}][{part}]");

        let mut text = format!(
            "collective random: input[{parts}] -> output[{parts}] {{\nscratch spare[{parts}]\n"
        );
        for _ in 0..random.random_range(1..=most_steps) {
            let mut written = Vec::new();
            text += "step {\n";
            let is_multicast = random.random_ratio(1, 8);
            if is_multicast {
                let column =
                    |(buffer, _, part): Chunk| (0..ranks).map(move |rank| (buffer, rank, part));
                let is_whole =
                    |&&chunk: &&Chunk| column(chunk).all(|own| values.contains_key(&own));
                let source = *readable.iter().filter(is_whole).choose(random).unwrap();
                let (target, on) =
                    (*writable.choose(random).unwrap(), random.random_range(0..ranks));
                let sum = |at: usize| {
                    column(source).fold(0_i32, |sum, own| sum.wrapping_add(values[&own][at]))
                };
                written.extend(column(target).map(|own| (own, (0..COUNT).map(sum).collect())));
                let all = |(buffer, _, part): Chunk| format!("{buffer}[all][{part}]");
                writeln!(text, "via nvls: on {on}: {} = reduce({})", all(target), all(source))
                    .unwrap();
            }
            let assignments = if is_multicast { 0 } else { random.random_range(1..=3) };
            for target in writable.sample(random, assignments).copied().collect_vec() {
                // Favouring recent values makes long chains of dependencies.
                let recent = &readable[readable.len().saturating_sub(random.random_range(2..20))..];
                let sources = (0..random.random_range(1..=3))
                    .map(|_| *recent.choose(random).unwrap())
                    .collect_vec();
                let sum = |index: usize| {
                    sources
                        .iter()
                        .fold(0_i32, |sum, source| sum.wrapping_add(values[source][index]))
                };
                written.push((target, (0..COUNT).map(sum).collect()));
                if random.random_ratio(1, 3) {
                    write!(text, "on {}: ", random.random_range(0..ranks)).unwrap();
                }
                if random.random_ratio(1, 4) {
                    write!(text, "lane {}: ", random.random_range(0..3)).unwrap();
                }
                writeln!(
                    text,
                    "{} = reduce({})",
                    name(&target),
                    sources.iter().map(name).join(", ")
                )
                .unwrap();
            }
            text += "}\n";
            readable.extend(written.iter().map(|(target, _)| *target));
            values.extend(written);
        }
        Self { ranks, parts, text: text + "}\n", values }
    }

    /// Parses the program.
    pub fn algorithm(&self) -> Algorithm {
        Algorithm::parse("random.coll", &self.text).unwrap()
    }

    /// Compiles and verifies the program, and panics if that fails.
    pub fn compile(&self, target: &Target) -> Arc<Verified> {
        let outcome = self.algorithm().compile(target);
        outcome.unwrap_or_else(|error| panic!("{target:?}:\n{}\n{error}", self.text))
    }

    /// Runs the program, and panics unless it computes the expected values. The call follows
    /// `choices` as closely as a call's settings allow.
    pub fn run(&self, backend: Backend, choices: &Target) {
        let mut tuning = Tuning::default();
        tuning.protocol = Some(choices.protocol);
        tuning.direction = choices.direction.filter(|_| choices.protocol == Protocol::Bulk);
        tuning.pipeline = Some(choices.is_pipelined);
        (tuning.blocks, tuning.slice_bytes) = (Some(choices.lanes), Some(128));
        let mut config = Config::default();
        (config.backend, config.timeout) = (backend, Some(Duration::from_secs(20)));
        config.nodes = Some(choices.domains.count());
        config.transport = (!choices.domains.is_whole()).then_some(Transport::Shuffled);
        config.network.contexts = Some(2);
        let ranks = Library::new().with(self.algorithm()).communicators(self.ranks, &config);
        let work = |communicator: &mut Communicator| {
            let (rank, len) = (communicator.rank().0, self.parts * COUNT);
            let [input, other] =
                buffers(communicator, choices.registered.input, DataType::I32, len)?;
            let output = if choices.in_place { &input } else { &other };
            for _ in 0..3 {
                output.view().write(&vec![-1_i32; len])?;
                input.view().write(&self.buffer("input", rank, &[]))?;
                let expected = self.buffer("output", rank, &output.view().read::<i32>()?);
                let call = Call::algorithm("random").tuning(tuning);
                communicator.run(&call, Some(input.view()), Some(output.view()))?;
                let is_right = output.view().read::<i32>()? == expected;
                assert!(is_right, "rank {rank} of {choices:?}:\n{}", self.text);
            }
            Ok(())
        };
        hocket_engine::on_each_rank(ranks.unwrap(), work).unwrap();
    }

    /// Returns the expected contents of a rank's buffer. Parts that the program does not write keep
    /// their values from `untouched`.
    fn buffer(&self, buffer: &'static str, rank: u32, untouched: &[i32]) -> Vec<i32> {
        let part = |part| {
            self.values
                .get(&(buffer, rank, part))
                .map(Vec::as_slice)
                .unwrap_or_else(|| &untouched[part * COUNT..][..COUNT])
        };
        (0..self.parts).flat_map(part).copied().collect()
    }
}

/// Chooses a random target with this number of ranks.
pub fn random_target(ranks: u32, random: &mut impl Rng) -> Target {
    let mut target = Target::new(ranks);
    target.registered = Registered { input: random.random(), output: random.random() };
    target.in_place = random.random();
    target.protocol = *[Protocol::Bulk, Protocol::Bulk, Protocol::Packets].choose(random).unwrap();
    target.direction =
        *[None, Some(Direction::Push), Some(Direction::Pull)].choose(random).unwrap();
    target.lanes = random.random_range(1..=3);
    if random.random() {
        target.domains = Partition::by((0..ranks).map(|_| random.random_range(0..3)));
        target.nic_reach =
            *[NicReach::Scratch, NicReach::Windows, NicReach::OwnBuffers].choose(random).unwrap();
    }
    if target.protocol == Protocol::Bulk && random.random() {
        (target.is_pipelined, target.lanes) = (true, random.random_range(1..=8));
    }
    target
}

/// A random number generator that takes the top byte of each number from the fuzzer's input, so
/// that a small change to the input makes a small change to the program.
struct InputDrivenRng<'a>(std::slice::Iter<'a, u8>, SmallRng);

impl TryRng for InputDrivenRng<'_> {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        self.try_next_u64().map(|word| (word >> 32) as u32)
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        let filler = self.1.next_u64();
        Ok(self.0.next().map_or(filler, |&byte| u64::from(byte) << 56 | filler >> 8))
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        self.1.try_fill_bytes(bytes)
    }
}

fn from_input(input: &[u8], most_ranks: u32, most_steps: usize) -> (RandomProgram, Target) {
    let random = &mut InputDrivenRng(input.iter(), SmallRng::seed_from_u64(0));
    let program = RandomProgram::chosen_by(random, most_ranks, most_steps);
    let target = random_target(program.ranks, random);
    (program, target)
}

pub fn compiler(input: &[u8]) -> Option<()> {
    let (program, target) = from_input(input, 6, 30);
    crate::files::use_schedule(&program.compile(&target));
    Some(())
}

pub fn cpu(input: &[u8]) -> Option<()> {
    let (program, target) = from_input(input, 4, 12);
    program.run(Backend::Cpu, &target);
    Some(())
}
