//! The routing of a trial, which is made on the host.

use hocket_plan::abi::{CHOICE_GROUP, RoutingLayout, TOKENS_IN_WORD};
use hocket_plan::{Experts, Rank, RowFor};

use super::numbers::hash;

/// The number of a rank's tokens after which their choices and weights repeat.
pub const PERIOD: usize = 91;

/// How the tokens of a trial choose their experts.
#[derive(Clone, Copy, Debug)]
pub struct RandomRouting {
    /// The number of experts on all ranks together.
    pub experts: u32,
    /// The number of experts that a token chooses.
    pub choices: u32,
    /// What a rank that gets a token has a row for.
    pub row_for: RowFor,
    /// The share of the tokens whose first choice is expert 0. All other choices are random.
    pub skew: f64,
    /// Whether later ranks have fewer tokens, down to none, and some choices name no expert.
    pub has_gaps: bool,
}

/// The choices of all tokens in a trial.
pub struct Choices {
    random: RandomRouting,
    /// The layout of the routing's tables.
    pub layout: RoutingLayout,
    /// For each rank and each token of a period, its experts.
    periods: Vec<Vec<Vec<Option<u32>>>>,
}

/// A row in which a rank keeps a token.
#[derive(Clone, Copy)]
pub struct Row {
    /// The row's position in its operand.
    pub row: usize,
    /// The rank whose token it is.
    pub home: Rank,
    /// The token's position among those of its home.
    pub token: usize,
    /// The position of the choice that the row is for, or zero if it is for the whole rank.
    pub choice: usize,
}

impl RandomRouting {
    /// Fails if the routing is impossible on so many ranks with this capacity.
    pub fn layout(&self, ranks: u32, capacity: usize) -> Result<RoutingLayout, String> {
        let Self { experts: count, choices, row_for, .. } = *self;
        if choices > count {
            return Err(format!("a token cannot choose {choices} of {count} experts"));
        }
        let capacity = capacity.try_into().unwrap_or(u32::MAX);
        RoutingLayout::new(Experts { count, choices, capacity, row_for }, ranks)
    }

    /// Makes the choices for a [layout](Self::layout).
    pub fn choose(self, layout: RoutingLayout, seed: u64) -> Choices {
        let of_token = |home: u32, token: u64| {
            let mut state = hash(hash(!seed ^ u64::from(home)) ^ token);
            let mut next = || {
                state = hash(state);
                state
            };
            let is_hot = (next() as f64) < self.skew * u64::MAX as f64;
            let mut chosen = Vec::from_iter(is_hot.then_some(0));
            while chosen.len() < self.choices as usize {
                let expert = (next() % u64::from(self.experts)) as u32;
                chosen.extend(Some(expert).filter(|it| !chosen.contains(it)));
            }
            chosen.into_iter().map(|it| (!self.has_gaps || next() % 3 > 0).then_some(it)).collect()
        };
        let of_rank = |home| (0..PERIOD as u64).map(|token| of_token(home, token)).collect();
        Choices { random: self, periods: (0..layout.ranks).map(of_rank).collect(), layout }
    }
}

impl Choices {
    /// The number of a rank's tokens.
    pub fn tokens(&self, rank: Rank) -> usize {
        let (capacity, last) = (self.layout.experts.capacity as usize, self.layout.ranks - 1);
        match self.random.has_gaps && last > 0 {
            true => capacity * (last - rank.0) as usize / last as usize,
            false => capacity,
        }
    }

    /// The experts that a token has chosen.
    pub fn of(&self, home: Rank, token: usize) -> &[Option<u32>] {
        &self.periods[home.index()][token % PERIOD]
    }

    /// A choice's weight, which is positive so that a weighted sum cancels nothing.
    pub fn weight(home: Rank, token: usize, choice: usize) -> f32 {
        let seed = u64::from(home.0) << 32 | ((token % PERIOD) << 8 | choice) as u64;
        (1 + hash(seed) % 64) as f32 / 64.0
    }

    /// Returns each of a token's choices that gets a row on `rank`, with its bin.
    pub fn on_rank(&self, rank: Rank, home: Rank, token: usize) -> Vec<(usize, usize)> {
        let own = self.random.experts / self.layout.ranks;
        let chosen = self.of(home, token).iter().enumerate();
        let mut here = chosen.filter_map(|(choice, expert)| {
            expert.filter(|it| it / own == rank.0).map(|it| (choice, (it % own) as usize))
        });
        match self.random.row_for {
            RowFor::Rank => Vec::from_iter(here.next().map(|_| (0, 0))),
            RowFor::Expert => here.collect(),
        }
    }

    fn all_tokens(&self) -> impl Iterator<Item = (Rank, usize)> {
        let homes = (0..self.layout.ranks).map(Rank);
        homes.flat_map(|home| (0..self.tokens(home)).map(move |token| (home, token)))
    }

    /// Returns the rows of a rank's routed operands that hold tokens.
    pub fn rows(&self, rank: Rank) -> Vec<Row> {
        let (mut counts, mut rows) = (vec![0; self.layout.counts.len()], Vec::new());
        for (home, token) in self.all_tokens() {
            for (choice, bin) in self.on_rank(rank, home, token) {
                let row = bin * self.layout.bin_rows() as usize + counts[bin];
                counts[bin] += 1;
                rows.push(Row { row, home, token, choice });
            }
        }
        rows
    }

    /// Returns the words of a rank's routing, with its weights.
    pub fn tables(&self, rank: Rank) -> Vec<u32> {
        let (layout, choices) = (&self.layout, self.random.choices as usize);
        let number = |home: Rank, token| home.index() * layout.experts.capacity as usize + token;
        let (mut words, padded) =
            (vec![0; layout.words()], choices.next_multiple_of(CHOICE_GROUP as usize));
        for (home, token) in self.all_tokens() {
            for (choice, expert) in self.of(home, token).iter().enumerate() {
                let half = number(home, token) * padded + choice;
                words[layout.choices.start + half / 2] |=
                    expert.map_or(0, |it| it + 1) << (half % 2 * 16);
                let weight =
                    words[layout.weights.clone()].get_mut(number(home, token) * choices + choice);
                weight.into_iter().for_each(|it| *it = Self::weight(home, token, choice).to_bits());
            }
        }
        let (room, width) = (layout.bin_rows() as usize, layout.work(0, 0, 0).row_width as usize);
        for Row { row, home, token, choice } in self.rows(rank) {
            words[layout.rows.start + number(home, token) * width + choice] = row as u32 + 1;
            words[layout.counts.start + row / room] += 1;
        }
        let in_word = TOKENS_IN_WORD as usize;
        let of_peers = words[layout.peer_rows.clone()].chunks_mut(room.div_ceil(in_word).max(1));
        for (own, peer) in of_peers.zip((0..).map(Rank)) {
            for Row { home, token, .. } in self.rows(peer) {
                own[number(home, token) / in_word] |= 1 << (number(home, token) % in_word);
            }
            own.iter_mut().fold(0, |earlier, word| {
                let rows = word.count_ones();
                *word |= earlier << in_word;
                earlier + rows
            });
        }
        words
    }
}
