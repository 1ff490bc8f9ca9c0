//! Names the library, and keeps it loaded.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg=-Wl,-soname,libhocket_wheel.so");
    // Its threads and its exit handler outlive any `dlclose`.
    println!("cargo::rustc-link-arg=-Wl,-z,nodelete");
}
