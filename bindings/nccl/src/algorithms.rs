//! Restricts the choice of algorithm according to `NCCL_ALGO` and to a call's `algSelection`. The
//! two settings have different syntaxes.

use hocket_engine::Kind;
use hocket_runtime::{Family, Filter};
use itertools::Itertools;
use strum::VariantArray;

use crate::failure::{Outcome, misuse};

/// The collectives to which `NCCL_ALGO` applies.
const FUNCTIONS: [Kind; 5] =
    [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter, Kind::Broadcast, Kind::Reduce];

/// The algorithm names in `NCCL_ALGO`, each with the families of Hocket's algorithms that it
/// covers. A user who excludes `NVLS` wants no use of the NVLink switch, so that name covers both
/// NVLS families.
const WORDS: [(&str, &[Family]); 7] = [
    ("Ring", &[Family::Ring]),
    ("Tree", &[Family::Tree]),
    ("NVLS", &[Family::Nvls, Family::NvlsTree]),
    ("NVLSTree", &[Family::NvlsTree]),
    ("PAT", &[Family::Pat]),
    ("CollNetDirect", &[]),
    ("CollNetChain", &[]),
];

/// The name prefix of NCCL's kernels that assume a call's buffers to be at equal offsets in
/// symmetric windows.
const SYMMETRIC: &str = "symk_";

/// The names of NCCL's kernels, each with the corresponding family of Hocket's algorithms. A tag in
/// `algSelection` selects the kernels whose names start with the tag. An entry that ends in `_`
/// stands for all kernels with that prefix. The last entry has no name, so it is selected only by
/// an exclusion of other kernels.
const KERNELS: [(&str, Option<Family>); 14] = [
    ("ring_ll", Some(Family::Ring)),
    ("ring_ll128", Some(Family::Ring)),
    ("ring_simple", Some(Family::Ring)),
    ("tree_ll", Some(Family::Tree)),
    ("tree_ll128", Some(Family::Tree)),
    ("tree_simple", Some(Family::Tree)),
    ("nvls_simple", Some(Family::Nvls)),
    ("nvlstree_simple", Some(Family::NvlsTree)),
    ("pat_simple", Some(Family::Pat)),
    ("collnet_direct_simple", None),
    ("collnet_chain_simple", None),
    (SYMMETRIC, Some(Family::Other)),
    ("genk_", Some(Family::Other)),
    ("", Some(Family::Other)),
];

/// The parsed value of `NCCL_ALGO`. It has a filter for each of the `FUNCTIONS` for which the
/// variable gives a list.
#[derive(Clone, Copy, Default)]
pub struct Algorithms([Option<Filter>; FUNCTIONS.len()]);

/// The algorithms that one call may use.
#[derive(Default)]
pub struct Selection {
    /// The name of one of Hocket's algorithms, if the call asks for one.
    pub name: Option<String>,
    pub filter: Option<Filter>,
    /// Whether the buffers are treated as plain even if they lie in windows.
    pub ignores_windows: bool,
}

impl Algorithms {
    /// Parses lists of the form `[FUNCTION:][^]WORD,...`, separated by `;`. A later list for a
    /// collective replaces an earlier list.
    pub fn parse(text: &str) -> Outcome<Self> {
        let mut all = Self::default();
        for (position, entry) in text.split(';').filter(|it| !it.trim().is_empty()).enumerate() {
            match entry.split_once(':') {
                Some((function, list)) => {
                    all.0[find(&FUNCTIONS.map(|kind| (kind.name_in_nccl(), kind)), function)?] =
                        Some(parse_list(list)?);
                }
                None if position == 0 => all.0.fill(Some(parse_list(entry)?)),
                None => {
                    return misuse(format!(
                        "in NCCL_ALGO, `{entry}` needs a prefix such as `allreduce:`, as it is not \
                         the first list"
                    ));
                }
            }
        }
        Ok(all)
    }

    pub fn allows_switch(&self) -> bool {
        self.0.iter().any(|list| list.is_none_or(Filter::allows_switch))
    }

    /// Whether the variable asks for invariant mode. NCCL's tree reduces every element in the same
    /// order. So programs restrict allreduce to the tree when they need results whose bits do not
    /// depend on the size of the call.
    pub fn wants_invariance(&self) -> bool {
        self.list(Kind::AllReduce).is_some_and(|list| {
            list.has(Family::Tree) && !list.has(Family::Ring) && !list.allows_switch()
        })
    }

    fn list(&self, kind: Kind) -> Option<Filter> {
        self.0[FUNCTIONS.iter().position(|&function| function == kind)?]
    }

    /// Combines `NCCL_ALGO` with a call's `algSelection`, which is `given`. If no algorithm
    /// satisfies both, `NCCL_ALGO` wins.
    pub fn select(&self, kind: Kind, given: Option<String>, is_forced: bool) -> Selection {
        let mut own = given.map(|text| Selection::parse(&text, is_forced)).unwrap_or_default();
        own.filter = match (self.list(kind), own.filter) {
            // Invariant mode chooses the algorithm. A filter must not force Hocket's tree, which
            // reduces in a different order.
            _ if kind == Kind::AllReduce && self.wants_invariance() => None,
            (Some(list), Some(filter)) => {
                let mut common = Filter::new(filter.families().filter(|&it| list.has(it)));
                common.is_forced = filter.is_forced;
                Some(if common.families().next().is_some() { common } else { list })
            }
            (list, filter) => list.or(filter),
        };
        own
    }
}

fn parse_list(list: &str) -> Outcome<Filter> {
    let (is_exclusion, words) = without_caret(list.trim());
    let words = words.split(',').filter(|word| !word.trim().is_empty());
    let named: Vec<usize> = words.map(|word| find(&WORDS, word)).try_collect()?;
    let is_named = |family: &Family| named.iter().any(|&word| WORDS[word].1.contains(family));
    Ok(Filter::new(Family::VARIANTS.iter().copied().filter(|it| is_named(it) != is_exclusion)))
}

fn find<T>(table: &[(&str, T)], word: &str) -> Outcome<usize> {
    let found = table.iter().position(|(name, _)| name.eq_ignore_ascii_case(word.trim()));
    let names = || table.iter().map(|(name, _)| name).join(", ");
    found.map_or_else(|| misuse(format!("in NCCL_ALGO, `{word}` is none of {}", names())), Ok)
}

fn without_caret(text: &str) -> (bool, &str) {
    text.strip_prefix('^').map_or((false, text), |rest| (true, rest))
}

impl Selection {
    /// Parses an `algSelection`. Any text that is not in NCCL's syntax is taken as the name of one
    /// of Hocket's algorithms.
    fn parse(text: &str, is_forced: bool) -> Self {
        let tags = text.split_whitespace().collect::<String>().to_lowercase();
        let terms = tags.split(',').filter(|term| !term.is_empty());
        match terms.map(kernels_of_term).fold_options(0, |left, term| left | term) {
            None => Self { name: Some(text.trim().into()), ..Self::default() },
            Some(0) => Self::default(),
            Some(bits) => {
                let left = || (0..KERNELS.len()).filter(|at| bits >> at & 1 != 0);
                let mut filter = Filter::new(left().filter_map(|at| KERNELS[at].1));
                filter.is_forced = is_forced;
                Self {
                    name: None,
                    filter: (filter.families().count() < Family::VARIANTS.len()).then_some(filter),
                    ignores_windows: left().all(|at| KERNELS[at].0 != SYMMETRIC),
                }
            }
        }
    }
}

/// Evaluates a term of the form `[^]TAG+...`. The result has a bit for each of the `KERNELS` that
/// satisfies every part of the term. It is `None` if a tag is unknown or no kernel qualifies.
fn kernels_of_term(term: &str) -> Option<u16> {
    let all = (1 << KERNELS.len()) - 1;
    let of_factor = |factor| {
        let (is_exclusion, tag) = without_caret(factor);
        let matches = |(name, _): &(&str, _)| {
            name.starts_with(tag) || name.ends_with('_') && tag.starts_with(name)
        };
        let bits = KERNELS.iter().positions(matches).fold(0, |bits, at| bits | 1 << at);
        (bits != 0 && !tag.is_empty()).then_some(if is_exclusion { all ^ bits } else { bits })
    };
    term.split('+').map(of_factor).fold_options(all, |left, own| left & own).filter(|&it| it != 0)
}
