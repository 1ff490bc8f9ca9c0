//! Makes the loader take this library for NCCL.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // `rustc-cdylib-link-arg` would also apply to the libraries that depend on this crate.
    // Once it is preloaded, the name keeps a program's own copy of NCCL from being loaded.
    println!("cargo::rustc-link-arg=-Wl,-soname,libnccl.so.2");
    // Its threads and its exit handler outlive any `dlclose`.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
}
