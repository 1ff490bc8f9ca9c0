//! A rank's teams, and where kernels find a window's copies.

use std::ffi::c_int;

use hocket_engine::{Hardware, Rank};
use hocket_plan::abi::LocalRanks;
use hocket_runtime::interop::{Mapping, Reach};

use crate::abi::Team;

/// The unit of a window's multicast offset.
const PAGE_BYTES: u64 = 4096;

pub struct Teams {
    pub world: Team,
    pub lsa: Team,
    pub reach: Reach,
    local_ranks: LocalRanks,
    /// Whether every LSA team is a whole domain, as a multicast address reaches the whole domain.
    are_domains: bool,
}

impl Teams {
    pub fn new(rank: Rank, hardware: &Hardware, reach: Reach) -> Self {
        let (ranks, domains) = (hardware.ranks, &hardware.domains);
        // All LSA teams have the same size and consecutive ranks, which domains need not have.
        let starts = (1..ranks).filter(|&it| domains.separates(Rank(it - 1), Rank(it)));
        let size = if reach.has_windows { starts.fold(ranks, num_integer::gcd) } else { 1 };
        let team =
            |ranks: u32| Team { ranks: ranks as c_int, rank: (rank.0 % ranks) as c_int, stride: 1 };
        Self {
            world: team(ranks),
            lsa: team(size),
            reach,
            local_ranks: LocalRanks::new(rank, ranks, domains),
            are_domains: domains.largest(ranks) == size,
        }
    }

    /// The ranks that have the same position in their LSA teams.
    pub fn rail(&self) -> Team {
        let (world, stride) = (self.world, self.lsa.ranks);
        Team { ranks: world.ranks / stride, rank: world.rank / stride, stride }
    }

    /// The position of a rank's copy of a window, counted from the copy of the LSA team's first
    /// rank. A rank in another domain has none.
    pub fn position(&self, rank: Rank) -> Option<i64> {
        Some(self.local_ranks.distance(rank)? + i64::from(self.lsa.rank))
    }

    /// The address of the copy at a [position](Self::position).
    pub fn copy_at(&self, window: &Mapping, position: i64) -> u64 {
        let distance = position - i64::from(self.lsa.rank);
        window.address.wrapping_add_signed(distance * window.stride as i64)
    }

    /// The address from which kernels count all multicast addresses, if the teams have a switch.
    /// Each window has a multicast range of its own, and an offset reaches 8 TiB to either side of
    /// the communicator's first range.
    pub fn multicast_base(&self) -> Option<u64> {
        let first = Some(self.reach.multicast).filter(|&it| it != 0 && self.are_domains)?;
        Some(first.saturating_sub(PAGE_BYTES << 31).max(PAGE_BYTES))
    }

    /// The distance of a window's multicast address from the base, in pages.
    pub fn multicast_offset(&self, window: &Mapping) -> Option<u32> {
        let bytes = window.multicast.checked_sub(self.multicast_base()?)?;
        bytes.is_multiple_of(PAGE_BYTES).then(|| (bytes / PAGE_BYTES).try_into().ok())?
    }
}

#[cfg(test)]
mod tests {
    use hocket_engine::{Backend, Config, Library};
    use hocket_plan::Partition;

    use super::*;

    #[test]
    fn an_lsa_team_is_the_longest_run_of_ranks_that_never_leaves_a_domain() {
        let mut config = Config::default();
        config.backend = Backend::Cpu;
        let mut hardware = Library::new().communicators(1, &config).unwrap()[0].hardware().clone();
        let reach = Reach { has_windows: true, has_proxy: true, multicast: 1 << 46, abort_word: 0 };
        let cases = [
            ("aaaaaaaa", 8, true),
            ("aaaabbbb", 4, true),
            ("aabbaabb", 2, false),
            ("aaaaaabb", 2, false),
            ("abababab", 1, false),
        ];
        for (domains, size, has_multicast) in cases {
            (hardware.ranks, hardware.domains) = (8, Partition::by(domains.chars()));
            let teams = Teams::new(Rank(5), &hardware, reach);
            assert_eq!((teams.lsa.ranks, teams.lsa.rank), (size, 5 % size), "{domains}");
            assert_eq!((teams.rail().ranks, teams.rail().rank), (8 / size, 5 / size));
            assert_eq!(teams.position(Rank(5)), Some((5 % size).into()));
            assert_eq!(teams.multicast_base().is_some(), has_multicast);
        }
    }
}
