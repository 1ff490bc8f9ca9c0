//! The digest of the kernel ABI changes whenever any source file of this crate does.

use std::fs;
use std::path::{Path, PathBuf};

use hocket_plan::abi::DIGEST;

#[path = "../build.rs"]
#[allow(dead_code, reason = "only Cargo calls the build script's `main`")]
mod build;

/// Copies a folder with everything below it, and returns the paths of the new files.
fn copy_folder(from: &Path, to: &Path) -> Vec<PathBuf> {
    fs::create_dir_all(to).unwrap();
    let mut files = Vec::new();
    for name in from.read_dir().unwrap().map(|entry| entry.unwrap().file_name()) {
        let (from, to) = (from.join(&name), to.join(&name));
        if from.is_dir() {
            files.extend(copy_folder(&from, &to));
        } else if !name.as_encoded_bytes().starts_with(b".") {
            fs::copy(from, &to).unwrap();
            files.push(to);
        }
    }
    files
}

#[test]
fn every_source_file_affects_the_digest() {
    let copy = tempfile::tempdir().unwrap();
    let files = copy_folder(Path::new("src"), copy.path());
    for outside_abi in ["limits.rs", "memory.rs", "verify/reductions.rs"] {
        assert!(files.contains(&copy.path().join(outside_abi)));
    }
    let digest = || build::digest(copy.path()).unwrap();
    assert_eq!(digest(), DIGEST, "the build hashed something other than the whole of src");

    for file in files {
        let text = fs::read_to_string(&file).unwrap();
        fs::write(&file, format!("{text}\n")).unwrap();
        assert_ne!(digest(), DIGEST, "the digest misses {}", file.display());
        fs::write(&file, text).unwrap();
    }
}
