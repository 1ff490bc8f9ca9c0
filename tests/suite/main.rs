//! The tests of the whole, in one program so that LLVM is linked once.

mod collectives;
mod faults;
mod numerics;
mod support;
