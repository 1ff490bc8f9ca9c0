//! Searches for the launch that runs a schedule fastest at a given size.
//!
//! The search starts from a guess. It moves away from the guess only for a gain that is larger than
//! the simulator's own error.

use std::iter::successors;

use hocket_plan::{Area, Kind};
use hocket_topology::NetworkKind;

use crate::{Error, Estimate, Launch, Limits, Model};

/// The guess gives each block at least this many bytes. With less, some of its threads are idle.
const BYTES_PER_BLOCK: u64 = 2 << 10;
/// Across a network, the guess has one block for each `BYTES_PER_NETWORK_BLOCK`, because each block
/// sends its own messages. Over TCP, more than `MAX_TCP_BLOCKS` only make more work for the
/// proxies.
const BYTES_PER_NETWORK_BLOCK: u64 = 128 << 10;
const MAX_TCP_BLOCKS: u64 = 16;
/// With a shorter slice, a tile's signals would take too much of its time.
const MIN_SLICE: u64 = 4 << 10;
/// The slice on the CPU, which is long enough to keep a socket busy. A shorter slice would also
/// leave staged data in the writing core's private cache. Another core reads from there up to three
/// times as slowly as from the shared cache.
const CPU_SLICE: u64 = 512 << 10;
/// The slice on an ideal machine, where signals cost nothing.
const IDEAL_SLICE: u64 = 16;
/// The fraction of a call's time that another launch must save.
const GAIN: f64 = 0.002;
/// These replace [`GAIN`] for another number of blocks and for another slice if ranks share a GPU.
/// The time then depends on the cache, which is modelled roughly.
const SHARED_GAIN: f64 = 0.01;
const SHARED_SLICE_GAIN: f64 = 0.15;

/// A schedule with more steps takes milliseconds to simulate, so the search then ends at the first
/// value that is slower.
const MANY_STEPS: usize = 1 << 12;

/// Searches for a better value of one launch parameter, between `least` and `most`.
///
/// The value is repeatedly halved from `start`, and if that does not save the fraction `gain`, it
/// is repeatedly doubled. Rounding makes the times uneven, so the search continues past
/// `max_misses` values that are slower.
fn search(
    guess: Estimate,
    [least, start, most]: [u64; 3],
    (gain, max_misses): (f64, u32),
    attempt: impl Fn(u64) -> Result<Estimate, Error>,
) -> Estimate {
    // If a link is already busy nearly all the time, no launch can help.
    if guess.busiest_link.is_some_and(|link| link.busy_us >= guess.time_us * (1.0 - gain)) {
        return guess;
    }
    let follow = |next: fn(&u64) -> Option<u64>| {
        let (mut best, mut misses) = (guess, 0);
        for value in successors(next(&start), next).take_while(|it| (least..=most).contains(it)) {
            match attempt(value) {
                Ok(next) if next.time_us < best.time_us * (1.0 - gain.min(SHARED_GAIN)) => {
                    (best, misses) = (next, 0);
                }
                Ok(next) if next.time_us <= best.time_us => {}
                _ if misses == max_misses => break,
                _ => misses += 1,
            }
        }
        Some(best).filter(|best| best.time_us < guess.time_us * (1.0 - gain))
    };
    follow(|value| Some(value / 2))
        .or_else(|| follow(|value| value.checked_mul(2)))
        .unwrap_or(guess)
}

impl Model {
    /// Finds the best launch for a call within `limits`, and returns its estimate.
    pub fn best_launch(&self, bytes: u64, limits: Limits) -> Result<Estimate, Error> {
        let machine = &self.machine;
        let with = |blocks: u32| Launch {
            blocks,
            slice_bytes: limits.slice_bytes.unwrap_or_else(|| self.usual_slice(blocks)),
        };
        let useful = (bytes / BYTES_PER_BLOCK).min(limits.max_blocks.into());
        let usual = match () {
            // A rank on the CPU has one thread, however many blocks it is given.
            _ if machine.is_cpu() => 1,
            _ if machine.is_ideal || !machine.has_network() => useful,
            _ if machine.hardware.network == NetworkKind::Tcp => {
                (bytes / BYTES_PER_NETWORK_BLOCK).min(MAX_TCP_BLOCKS).min(useful)
            }
            _ => (bytes / BYTES_PER_NETWORK_BLOCK).min(useful),
        };
        let least = u64::from(limits.min_blocks.max(self.program.widest).max(1));
        let blocks = limits.blocks.unwrap_or(usual.max(least) as u32);
        let mut best = self.simulate(bytes, with(blocks))?;
        if !self.searches_launches() {
            return Ok(best);
        }
        let max_misses = u32::from(self.steps.len() <= MANY_STEPS);
        if limits.blocks.is_none() {
            let attempt = |blocks| self.simulate(bytes, with(blocks as u32));
            let gain = if machine.ranks_per_processor() > 1 { SHARED_GAIN } else { GAIN };
            best = search(best, [least, blocks.into(), useful], (gain, max_misses), attempt);
        }
        Ok(self.with_best_slice((bytes, limits), best))
    }

    /// Halves the blocks of `fastest` for as long as the call takes at most `most_us`.
    ///
    /// Ranks that share a GPU keep their blocks. Their calls are limited by that GPU's memory,
    /// whose speed is known only for an H100. On an H200, half the blocks take a quarter longer.
    pub fn with_fewest_blocks(
        &self,
        (bytes, limits): (u64, Limits),
        fastest: Estimate,
        most_us: f64,
    ) -> Estimate {
        let shares_gpu = self.machine.ranks_per_processor() > 1;
        if limits.blocks.is_some() || !self.searches_launches() || shares_gpu {
            return fastest;
        }
        let least = limits.min_blocks.max(self.program.widest);
        let halve = |more: &Estimate| {
            let slices =
                Some(more.slicing.slices.div_ceil(2)).filter(|&it| it < more.slicing.slices)?;
            let blocks = Some(slices * self.program.widest).filter(|&blocks| blocks >= least)?;
            let same_tile = more.launch.slice_bytes.saturating_mul(2);
            let launch = Launch { blocks, slice_bytes: limits.slice_bytes.unwrap_or(same_tile) };
            let fewer = self.with_best_slice((bytes, limits), self.simulate(bytes, launch).ok()?);
            (fewer.time_us <= most_us).then_some(fewer)
        };
        successors(Some(fastest), halve).last().expect("there is a first")
    }

    /// Whether simulated times are good enough to tell launches apart. Over TCP, times vary by a
    /// quarter from run to run. On the CPU, the model does not describe how cores pass data to each
    /// other.
    fn searches_launches(&self) -> bool {
        let machine = &self.machine;
        !machine.is_ideal && machine.hardware.network != NetworkKind::Tcp && !machine.is_cpu()
    }

    fn with_best_slice(&self, (bytes, limits): (u64, Limits), guess: Estimate) -> Estimate {
        if limits.slice_bytes.is_some() {
            return guess;
        }
        let Estimate { launch, slicing, .. } = guess;
        let start = u64::from(slicing.slice_bytes).next_power_of_two();
        let most =
            if launch.slice_bytes > start { start } else { start * u64::from(slicing.tiles) };
        let gain = if self.machine.ranks_per_processor() > 1 { SHARED_SLICE_GAIN } else { GAIN };
        let attempt = |slice_bytes| self.simulate(bytes, Launch { slice_bytes, ..launch });
        let max_misses = u32::from(self.steps.len() <= MANY_STEPS);
        search(guess, [MIN_SLICE, start, most], (gain, max_misses), attempt)
    }

    /// The first guess for the slice. It keeps a tile small enough for staged data to be still in
    /// the cache when it is read again.
    fn usual_slice(&self, blocks: u32) -> u64 {
        let (machine, program) = (&self.machine, &self.program);
        let (collective, slots) = (&program.collective, program.scratch.slots_of(Area::Scratch));
        let megabytes = match () {
            _ if machine.is_ideal => return IDEAL_SLICE,
            _ if machine.is_cpu() => return CPU_SLICE,
            _ if machine.has_network() || slots == 0 => return u64::MAX,
            // The more bytes a tile writes for each byte of input, the less input fits in the
            // cache.
            _ if collective.kind().is_some_and(Kind::reduces) => 16,
            _ if collective.output_parts() > collective.input_parts() => 6,
            _ => 8,
        };
        let inputs = u64::from(collective.input_parts()) * u64::from(program.pieces);
        let at_once =
            inputs.min(slots.next_multiple_of(2).into()) * u64::from(machine.ranks_per_processor());
        let slices = (blocks / program.widest.max(1)).max(1);
        ((megabytes << 20) / (at_once * u64::from(slices))).max(MIN_SLICE)
    }
}
