//! The tests that exercise several crates together. They are one program, so that LLVM is linked
//! only once.

#[macro_use]
extern crate hocket_testing;

mod averages;
mod browser;
mod bundle_faults;
mod bundles;
mod collectives;
mod command_line;
mod damaged_files;
mod departures;
mod editor;
mod engines;
mod exec;
mod experts;
mod explorer;
mod fault_runs;
mod faults;
mod flags;
mod forks;
mod formatting;
mod formula_proofs;
mod formulas;
mod functions;
mod fused_groups;
mod fuzzed;
mod general_kernel;
mod groups;
mod interruptions;
mod invariance;
mod jobs;
mod kernels;
mod language;
mod leaks;
mod library;
mod limits;
mod manual;
mod mistakes;
mod msccl;
mod mutations;
mod nccl_plugin;
mod networks;
mod numerics;
mod random_formulas;
mod random_programs;
mod records;
mod report;
mod selection;
mod simulation;
mod sites;
mod status;
mod support;
mod suspension;
mod symmetry;
mod synthesis;
mod tables;
mod topologies;
mod transfers;
mod transposition;
mod tuning;
mod uneven;
mod virtual_machine;
mod wiring;

use hocket_testing::main;
