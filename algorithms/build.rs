//! Rebuilds the crate when the library changes, which `include_dir!` cannot see by itself.

fn main() {
    println!("cargo::rerun-if-changed=library");
}
