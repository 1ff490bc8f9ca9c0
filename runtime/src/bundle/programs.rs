//! Implements [`Programs`] for a bundle, and words the errors for calls that it does not cover.

use std::sync::Arc;

use hocket_plan::Capability;
use hocket_plan::abi::{self, HostCode, KernelSpec, RankProgram};
use hocket_plan::{Collective, Kind, Lengths, Rank, ReductionOrder, Shape};

use super::command::quote;
use super::index::{CaseKey, Needs, kernel_name};
use super::{Bundle, Command, Platform};
use crate::error::{Error, Result, usage};
use crate::programs::{Choice, Programs, Query, Recipe, StoredFile};
use hocket_topology::Hardware;

impl Bundle {
    /// Returns the object file of a kernel for the CPU that `cpu` describes. Linking the object
    /// file needs LLVM.
    pub fn host_object(&self, spec: &KernelSpec, cpu: &str) -> Result<Vec<u8>> {
        let platforms = &self.manifest.kernels.platforms;
        let position = platforms.iter().position(|(it, _)| *it == Platform::Host(cpu.into()));
        let lacking = || self.lacks("this CPU", |_| (), "its kernels are for another");
        self.kernel(spec, position.ok_or_else(lacking)?)
    }

    fn kernel(&self, spec: &KernelSpec, platform: usize) -> Result<Vec<u8>> {
        self.check_abi()?;
        let why = match spec.is_timed {
            true => "timelines need the compiler",
            false => "it was not made for such a call",
        };
        let span = self.kernels[platform].get(&self.file)?.get(&kernel_name(spec));
        let span = span.ok_or_else(|| self.lacks("this call's kernel", |_| (), why))?;
        self.file.decompress(*span, &"a kernel")
    }

    fn check_abi(&self) -> Result<()> {
        if self.has_current_abi() {
            return Ok(());
        }
        let (theirs, ours) = (&self.manifest.kernels.abi, abi::DIGEST);
        let path = quote(&self.name().to_string());
        Err(Error::Uncovered(format!(
            "the bundle {} has kernels for ABI {theirs}, and this Hocket has {ours}; \
             `hocket bundle --refresh {path} -o {path}` renews them and keeps the rest",
            self.name()
        )))
    }

    /// Makes the error which says that the bundle does not cover `what`.
    ///
    /// `add` extends the command that made the bundle so that it would cover `what`. If that
    /// changes the command, the message suggests the new command. Otherwise the message gives
    /// `why`.
    fn lacks(&self, what: &str, add: impl FnOnce(&mut Command), why: &str) -> Error {
        let mut command = self.manifest.command.clone();
        add(&mut command);
        let remedy = match command == self.manifest.command {
            true => format!(": {why}"),
            false => format!("; add it with `{}`", command.line(&self.file.path)),
        };
        Error::Uncovered(format!("the bundle {} does not cover {what}{remedy}", self.name()))
    }

    /// Like [`Bundle::lacks`], but for a missing call. If the bundle was made from a record, no
    /// flag can add a call, so the message tells the user to record the call instead.
    fn lacks_call(&self, what: &str, add: impl FnOnce(&mut Command), why: &str) -> Error {
        if !self.manifest.command.has("--calls") {
            return self.lacks(what, add, why);
        }
        let line = self.manifest.command.line(&self.file.path);
        self.lacks(what, |_| (), &format!("{why}; record it with HOCKET_RECORD, and run `{line}`"))
    }

    /// Returns the collective that `algorithm` computes, if any of the bundle's shapes covers calls
    /// that ask for this algorithm by name.
    pub fn named(&self, algorithm: &str) -> Option<&Collective> {
        let sections = self.shapes.iter().filter_map(|section| section.get(&self.file).ok());
        let mut stored = sections.flat_map(|section| &section.algorithms);
        stored.find(|(name, _)| name == algorithm).map(|(_, collective)| collective)
    }
}

impl Needs {
    /// If `hardware` does not meet these needs, returns a description of the hardware that the
    /// bundle was made for and of how `hardware` differs.
    fn unmet(&self, hardware: &Hardware) -> Option<String> {
        let has_network = !hardware.domains.is_whole();
        Some(match () {
            _ if self.has_gpus && hardware.gpus == 0 => "GPUs, and these ranks have none".into(),
            _ if !self.has_gpus && hardware.gpus > 0 => "the CPU, and these ranks use GPUs".into(),
            _ if self.has_tma && !hardware.has_tma => format!(
                "GPUs of compute capability 9 to 11, and these are {} (see --capability)",
                hardware.name
            ),
            _ if self.blocks > hardware.blocks => format!(
                "{} blocks a rank, and these ranks have {} (see --max-blocks)",
                self.blocks, hardware.blocks
            ),
            _ if has_network && self.nic_reach > hardware.nic_reach => {
                "a network that reaches more of a rank's memory than this (see --nic-reach)".into()
            }
            _ => return None,
        })
    }
}

impl Programs for Bundle {
    fn files(&self) -> Vec<StoredFile> {
        let (name, checksum) = (format!("the bundle {}", self.name()), self.file.manifest.checksum);
        vec![StoredFile { name, checksum }]
    }

    fn admit(&self, hardware: &Hardware) -> Result<()> {
        match self.manifest.needs.unmet(hardware) {
            Some(needed) => usage(format!("the bundle {} is for {needed}", self.name())),
            None => self.check_abi(),
        }
    }

    fn collective(&self, algorithm: &str, hardware: &Hardware, root: Rank) -> Result<Collective> {
        let shape = hardware.shape();
        let mut stored = self.section(&shape)?.into_iter().flat_map(|section| &section.algorithms);
        let Some((_, collective)) = stored.find(|(name, _)| name == algorithm) else {
            let add = |command: &mut Command| {
                command.include("--shapes", shape.node_sizes());
                command
                    .algorithms
                    .extend(self.named(algorithm).is_none().then(|| algorithm.into()));
            };
            let what = format!("the algorithm {algorithm} on {}", shape.node_sizes());
            return Err(self.lacks_call(&what, add, "it was not made for that number of ranks"));
        };
        let standard = |kind| Collective::standard(kind, hardware.ranks, root);
        Ok(collective.kind().map_or_else(|| collective.clone(), standard))
    }

    fn select(&self, query: &Query) -> Result<Choice> {
        let (shape, key) = (query.hardware.shape(), CaseKey::of(query));
        let section = self.section(&shape)?;
        section.map_or(Err("it has no such shape"), |it| it.choice(query)).map_err(|why| {
            let add = |command: &mut Command| {
                command.include("--shapes", shape.node_sizes());
                let is_barrier = query.kind == Some(Kind::Barrier);
                if let (Some(kind), None, false) = (query.kind, query.algorithm, is_barrier) {
                    command.include("--collective", kind);
                }
                if !key.only_copies() && !is_barrier {
                    command.include("--dtype", query.data_type);
                    command.include("--op", query.operator);
                }
                if key.invariant {
                    command.switch_on("--invariant");
                }
            };
            let subject = key.algorithm.clone().or(query.kind.map(|kind| kind.to_string()));
            let (subject, sizes) = (subject.unwrap_or_default(), shape.node_sizes());
            let what = match key.only_copies() {
                true => format!("{subject} on {sizes}"),
                false => format!("{subject} ({}, {}) on {sizes}", key.data_type, key.operator),
            } + if key.invariant { " in the invariant mode" } else { "" };
            self.lacks_call(&what, add, why)
        })
    }

    fn program(
        &self,
        recipe: &Recipe,
        rank: Rank,
        order: Option<&ReductionOrder>,
        lengths: Lengths,
    ) -> Result<RankProgram> {
        let target = &recipe.target;
        let (nodes, domains) = (target.nodes.clone(), target.domains.clone());
        let shape = Shape { ranks: target.ranks, nodes, domains };
        let lacking = || self.lacks(&recipe.algorithm, |_| (), "it has no such schedule");
        let (schedule, renumbering) = self.schedule(recipe, &shape, order)?.ok_or_else(lacking)?;
        let (preamble, part) = self.complete_part(schedule, renumbering.old_rank(rank), lengths)?;
        let renumbered = preamble.renumbered(part, &renumbering);
        let (preamble, part) = renumbered.ok_or_else(lacking)?;
        RankProgram::encode(&preamble, &part).map_err(|error| Error::Usage(error.to_string()))
    }

    fn gpu_kernel(&self, spec: &KernelSpec, capability: Capability) -> Result<Vec<u8>> {
        let platforms = self.manifest.kernels.platforms.iter().zip(0..);
        let usable = platforms.filter_map(|((platform, _), position)| match *platform {
            Platform::Gpu(least) if least <= capability => Some((least, position)),
            _ => None,
        });
        let add = |command: &mut Command| command.include("--capability", capability.number());
        let lacking = || self.lacks(&Platform::Gpu(capability).to_string(), add, "it is for CPUs");
        self.kernel(spec, usable.max().ok_or_else(lacking)?.1)
    }

    fn host_kernel(&self, _: &KernelSpec) -> Result<Arc<dyn HostCode>> {
        usage("kernels for the CPU are linked by LLVM, so a bundle alone runs only on GPUs")
    }
}
