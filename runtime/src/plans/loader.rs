//! The programs that a rank has loaded, with their kernels. Plans for many sizes can share one.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use hocket_plan::abi::{KernelSpec, RankProgram, Slicing, reduction_code};
use hocket_plan::{DataType, Engine, Lengths, Operator, Rank};
use rustc_hash::FxHashMap;

use super::key::CallKey;
use super::source_map::send_source_map;
use crate::device::{Kernel, Memory, RankDevice};
use crate::digest::digest;
use crate::error::{Error, Result};
use crate::programs::{Choice, Kernels, Recipe, has_long_kernel, kernel_spec};
use crate::resources::Resources;

/// Everything that a [`Loaded`] depends on.
#[derive(Clone, PartialEq, Eq, Hash)]
struct LoadedKey {
    recipe: Recipe,
    engine: Engine,
    data_type: DataType,
    operator: Operator,
    is_multicast: bool,
    is_long: bool,
    is_timed: bool,
    is_fused: bool,
    is_bound: bool,
    lengths: Lengths,
}

/// A program that is ready to run.
pub struct Loaded {
    pub program: RankProgram,
    /// The kernel. A program that runs on the copy engines has none.
    pub code: Option<Code>,
    /// A hash of the schedule, the engine, the type and the operator, for a call's fingerprint.
    pub identity: u64,
}

impl Loaded {
    /// The program's table, if that has been uploaded.
    fn table(&self) -> Option<&Memory> {
        self.code.as_ref()?.table.get()
    }
}

/// The kernel that runs a program, and the program's table in device memory.
pub struct Code {
    pub kernel: Kernel,
    table: OnceLock<Memory>,
    /// The type and the operator, which the general kernel reads from its parameters.
    pub reduction: u32,
    pub uses_multicast: bool,
    pub is_timed: bool,
}

impl Code {
    /// The address of the table. The first launch uploads the table, on the launch's own stream.
    #[inline]
    pub fn table_address(&self, device: &RankDevice, program: &RankProgram) -> Result<u64> {
        if let Some(table) = self.table.get() {
            return Ok(table.address);
        }
        let table = device.upload(bytemuck::cast_slice(&program.table))?;
        Ok(self.table.get_or_init(|| table).address)
    }
}

/// All programs that a rank has loaded. Any thread can look them up.
#[derive(Clone, Default)]
pub struct LoadedPrograms(Arc<Mutex<Vec<Arc<Loaded>>>>);

impl LoadedPrograms {
    fn all(&self) -> MutexGuard<'_, Vec<Arc<Loaded>>> {
        self.0.lock().expect("nothing panics under it")
    }

    /// The program whose table is at this address in device memory.
    pub fn with_table(&self, address: u64) -> Option<Arc<Loaded>> {
        self.all().iter().find(|it| it.table().is_some_and(|it| it.address == address)).cloned()
    }

    /// The device memory that the programs' tables take.
    pub fn table_bytes(&self) -> u64 {
        self.all().iter().filter_map(|it| it.table()).map(|table| table.bytes).sum()
    }
}

#[derive(Default)]
pub struct Loader {
    by_key: FxHashMap<LoadedKey, Arc<Loaded>>,
    pub programs: LoadedPrograms,
    /// Whether all kernels are to be able to record a timeline, as a profiler needs.
    pub times_all: bool,
}

impl Loader {
    /// This rank's program for a recipe, if the program has been loaded for any type or engine.
    pub fn program(&self, recipe: &Recipe, lengths: Lengths) -> Option<&RankProgram> {
        let found =
            self.by_key.iter().find(|(key, _)| key.recipe == *recipe && key.lengths == lengths);
        found.map(|(_, loaded)| &loaded.program)
    }

    /// Gets the kernel for a program, and starts connecting to the program's peers.
    pub fn load(
        &mut self,
        resources: &Resources,
        call: &CallKey,
        choice: &Choice,
        program: RankProgram,
    ) -> Result<Arc<Loaded>> {
        let CallKey { data_type, operator, is_multicast, is_fused, is_bound, lengths, .. } = *call;
        let (recipe, engine, is_timed) =
            (choice.recipe.clone(), choice.engine, call.tuning.is_timed || self.times_all);
        let is_long = is_long(resources, call, choice, &program);
        let key = LoadedKey {
            recipe,
            engine,
            data_type,
            operator,
            is_multicast,
            is_long,
            is_timed,
            is_fused,
            is_bound,
            lengths,
        };
        if let Some(loaded) = self.by_key.get(&key) {
            return Ok(loaded.clone());
        }
        let is_uneven = lengths == Lengths::Uneven;
        let spec_of = |program: &RankProgram| {
            let spec = kernel_spec(&program.shape, data_type, operator, engine, is_multicast);
            KernelSpec { is_long, is_timed, has_segments: is_fused, is_uneven, ..spec }
        };
        // A typed program cannot run on the general kernel, and a kernel cannot be loaded while
        // another rank of this process waits for it on the same GPU. So the first of those ranks
        // prepares the kernels of all.
        if program.demands.is_some() && resources.device().has_other_ranks() {
            // Each starts with its own, so that they compile in parallel.
            let (own, ranks) = (resources.rank().0, program.collective.ranks);
            for rank in (own..ranks).chain(0..own).map(Rank) {
                let fetch =
                    || resources.inputs().programs.program(&choice.recipe, rank, None, lengths);
                resources.load_kernel(&spec_of(&resources.group().pausing_timeouts(fetch)?))?;
            }
        }
        let load_code = || {
            let (spec, general) = (spec_of(&program), KernelSpec::general());
            // A bound call launches nothing, and the general kernel is always loaded.
            let is_general = is_bound
                || resources.inputs().config.kernels == Kernels::General
                    && program.demands.is_none();
            let kernel = match resources.load_kernel(if is_general { &general } else { &spec }) {
                // A bundle has no kernels for fused or uneven calls.
                Err(Error::Uncovered(_)) if is_fused || is_uneven => {
                    resources.load_kernel(&general)
                }
                outcome => outcome,
            };
            kernel.map(|kernel| Code {
                kernel,
                table: OnceLock::new(),
                reduction: reduction_code(spec.data_type, spec.operator),
                uses_multicast: spec.uses_multicast,
                is_timed,
            })
        };
        let code = (engine != Engine::Copy).then(load_code).transpose()?;
        resources.connect(program.peers.iter().copied());
        send_source_map(resources.rank(), &program);
        let identity = digest((program.digest, engine, data_type, operator));
        let loaded = Arc::new(Loaded { program, code, identity });
        self.by_key.insert(key, loaded.clone());
        self.programs.all().push(loaded.clone());
        Ok(loaded)
    }
}

/// Whether the calls with a key get the kernel for [long calls](KernelSpec::is_long).
fn is_long(resources: &Resources, call: &CallKey, choice: &Choice, program: &RankProgram) -> bool {
    let part_bytes = call.bytes / u64::from(program.collective.parts());
    let blocks = ((choice.blocks / program.widest.max(1)).max(1), 1);
    let slicing =
        || Slicing::new(program, resources.layout(), part_bytes, blocks, choice.slice_bytes, None);
    resources.hardware().gpus > 0
        && has_long_kernel(program)
        && slicing().is_some_and(|it| it.tiles > 1)
}
