//! Compiles the logger, which stable Rust cannot define because it is variadic.

fn main() {
    println!("cargo::rerun-if-changed=src/logger.c");
    cc::Build::new().file("src/logger.c").compile("hocket_plugin_logger");
}
