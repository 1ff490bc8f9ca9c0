//! The algorithms that a program has handed over while it runs, as Python's are.
//!
//! Each has a *key*, which is its name and a checksum of its source. Every library and every
//! command accepts a key wherever it accepts a name. A key never changes its meaning, so whatever
//! has been cached under it stays right when the author edits the algorithm.

use std::collections::BTreeMap;
use std::sync::RwLock;

use crate::{Algorithm, Error};

static ALGORITHMS: RwLock<BTreeMap<String, Algorithm>> = RwLock::new(BTreeMap::new());

/// Keeps an algorithm for the rest of the process, and returns its key.
pub fn add(algorithm: Algorithm) -> String {
    let checksum = blake3::hash(algorithm.identity().as_bytes()).to_hex();
    let name = algorithm.name().replace(|it: char| !it.is_alphanumeric(), "_");
    let key = format!("{name}#{}", &checksum[..16]);
    ALGORITHMS.write().expect("nothing panics under it").entry(key.clone()).or_insert(algorithm);
    key
}

/// Returns the algorithm that has this key.
pub fn find(key: &str) -> Option<Algorithm> {
    ALGORITHMS.read().expect("nothing panics under it").get(key).cloned()
}

/// Returns the algorithm that has this key, or else loads one as [`Algorithm::load`] does.
pub fn load(name: &str) -> Result<Algorithm, Error> {
    find(name).map_or_else(|| Algorithm::load(name), Ok)
}
