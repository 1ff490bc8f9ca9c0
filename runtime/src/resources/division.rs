//! Divides domains around the pairs of GPUs that cannot share memory.

use hocket_plan::{Partition, Rank};

/// Divides each domain into few parts, so that no part holds both ranks of a pair in `apart`. The
/// parts are made as equal as the pairs allow, because the smallest one sends most per rank.
pub fn divide(domains: &Partition, ranks: u32, apart: &[(Rank, Rank)]) -> Partition {
    let mut avoided = vec![Vec::new(); ranks as usize];
    for &(a, b) in apart.iter().filter(|&&(a, b)| !domains.separates(a, b)) {
        avoided[a.index()].push(b);
        avoided[b.index()].push(a);
    }
    // The ranks with the fewest choices go first. A rank opens a new part only if it fits in none.
    let mut order: Vec<Rank> = (0..ranks).map(Rank).collect();
    order.sort_by_key(|rank| std::cmp::Reverse(avoided[rank.index()].len()));
    let mut sizes = vec![Vec::<u32>::new(); domains.count() as usize];
    let mut parts = vec![None; ranks as usize];
    for rank in order {
        let sizes = &mut sizes[domains.set_of(rank) as usize];
        let fits =
            |&part: &usize| avoided[rank.index()].iter().all(|it| parts[it.index()] != Some(part));
        let part =
            (0..sizes.len()).filter(fits).min_by_key(|&part| sizes[part]).unwrap_or(sizes.len());
        sizes.resize(sizes.len().max(part + 1), 0);
        sizes[part] += 1;
        parts[rank.index()] = Some(part);
    }
    Partition::by((0..ranks).map(|rank| domains.set_of(Rank(rank))).zip(parts))
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn parts(domains: u32, is_apart: impl Fn(u32, u32) -> bool) -> String {
        let pairs = (0..8).tuple_combinations().filter(|&(a, b)| is_apart(a, b));
        let pairs = pairs.map(|(a, b)| (Rank(a), Rank(b))).collect_vec();
        let parts = divide(&Partition::even(8, domains).unwrap(), 8, &pairs);
        (0..8).map(|rank| parts.set_of(Rank(rank))).join("")
    }

    #[test]
    fn parts_are_few_and_equal() {
        assert_eq!(parts(1, |_, _| false), "00000000");
        assert_eq!(parts(1, |a, b| (a, b) == (1, 2)), "00110101");
        assert_eq!(parts(1, |a, b| a / 4 != b / 4), "00001111");
        assert_eq!(parts(1, |a, b| a / 2 != b / 2), "00112233");
        assert_eq!(parts(1, |_, b| b == 7), "00000001");
        assert_eq!(parts(2, |a, b| (a, b) == (0, 1) || (a, b) == (3, 4)), "01012222");
    }
}
