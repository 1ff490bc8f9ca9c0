//! Compiles a bundle's schedules and kernels in parallel, and writes them in a fixed order, so that
//! the file does not depend on the number of threads.

use std::collections::{BTreeMap, HashSet};
use std::num::NonZero;
use std::sync::Arc;

use hocket_plan::abi::{self, KernelKind, KernelShape, KernelSpec, RankProgram};
use hocket_plan::effort::{in_parallel, pass};
use hocket_plan::table::Table;
use hocket_plan::{
    DataType, Definition, Engine, Part, Preamble, Rank, ReductionOrder, Shape, Verified,
};
use itertools::{Itertools, chain, iproduct};

use super::container::{Span, Writer, compress, pack};
use super::index::{
    KernelIndex, Kernels, Manifest, Needs, ScheduleId, Section, StoredSchedule, Variant,
    kernel_name,
};
use super::{Command, Compiler, Platform};
use crate::error::{Error, Result};
use crate::programs::{has_long_kernel, kernel_spec};

/// With more ranks than this, at most two schedules are compiled at a time. Such a schedule needs
/// gigabytes of memory to compile, and the compiler's passes already use all cores.
const MOST_RANKS_FOR_ALL_THREADS: u32 = 256;

/// A schedule that has not been compiled or loaded yet. Calling `make` produces it.
pub struct Pending<'c> {
    pub variant: Variant,
    pub lanes: u32,
    pub make: Box<dyn Fn() -> Result<Arc<Verified>> + Sync + 'c>,
}

/// A schedule in its compressed form, with the facts that are needed to index it and to generate
/// its kernels.
struct Packed {
    root: Option<Rank>,
    widest: u32,
    is_tied: bool,
    is_invariant: bool,
    preamble: Vec<u8>,
    parts: Vec<Vec<u8>>,
    shapes: HashSet<(KernelShape, bool)>,
}

pub struct Assembly<'c> {
    pub command: Command,
    pub needs: Needs,
    pub table: Option<Table>,
    pub shapes: Vec<Section<Pending<'c>>>,
    pub platforms: Vec<Platform>,
}

impl Assembly<'_> {
    pub fn write(self, compiler: &dyn Compiler, threads: NonZero<usize>) -> Result<Vec<u8>> {
        let (mut writer, mut specs) = (
            Writer::new(),
            HashSet::from([
                KernelSpec::transfers(),
                KernelSpec::general(),
                KernelSpec::probe(),
                KernelSpec::counts(),
                KernelSpec::signals(),
            ]),
        );
        let store = |section| store(section, &mut writer, &mut specs, threads);
        let shapes = self.shapes.iter().map(store).try_collect()?;
        if specs.iter().any(|spec| spec.shape.is_routed()) {
            specs.insert(KernelSpec::routing());
        }
        let specs: BTreeMap<_, _> = specs.into_iter().map(|it| (kernel_name(&it), it)).collect();

        let mut platforms = Vec::new();
        for platform in self.platforms {
            let has_switch = matches!(platform, Platform::Gpu(own) if own.has_multimem());
            let is_gpu = matches!(platform, Platform::Gpu(_));
            let is_needed = |spec: &KernelSpec| match spec.kind {
                KernelKind::General | KernelKind::Probe | KernelKind::Signals => is_gpu,
                _ if spec.is_long && !is_gpu => false,
                _ => has_switch || !spec.uses_multicast,
            };
            let specs = specs.iter().filter(|(_, spec)| is_needed(spec)).collect_vec();
            let generate =
                |&(_, spec): &(_, &KernelSpec)| Ok(compress(&compiler.kernel(spec, &platform)?));
            let doing = format!("generating {} kernels for {platform}", specs.len());
            let code = pass(&doing, || in_parallel::<_, _, Error>(&specs, threads, generate))?;
            let names = specs.into_iter().map(|(name, _)| name.clone());
            let index: KernelIndex = names.zip(code.iter().map(|it| writer.add(it))).collect();
            platforms.push((platform, writer.add(&pack(&index))));
        }
        let table = self.table.map(|table| writer.add(&pack(&table.to_ron())));
        let (command, needs) = (self.command, self.needs);
        let kernels = Kernels { abi: abi::DIGEST.into(), platforms };
        Ok(writer.finish(&Manifest { command, needs, table, shapes, kernels }))
    }
}

/// Compiles and writes a section's schedules, and then writes the section itself. Adds the kernels
/// that the section's calls need to `specs`.
fn store(
    section: &Section<Pending>,
    writer: &mut Writer,
    specs: &mut HashSet<KernelSpec>,
    threads: NonZero<usize>,
) -> Result<(String, Span)> {
    let (sizes, count) = (section.shape.node_sizes(), section.schedules.len());
    let threads = match section.shape.ranks {
        ..=MOST_RANKS_FOR_ALL_THREADS => threads,
        _ => threads.min(NonZero::<usize>::MIN.saturating_add(1)),
    };
    let make = |(pending, number): &(&Pending, usize)| {
        let name = &pending.variant.algorithm;
        let doing = format!("compiling {name} for {sizes}, schedule {number} of {count}");
        let packed = pass(&doing, || split(&*(pending.make)()?, &section.shape));
        packed.map_err(|error| error.reworded(|text| format!("{name} on {sizes}: {text}")))
    };
    let packed = in_parallel(&section.schedules.iter().zip(1..).collect_vec(), threads, make)?;

    let mut schedules = Vec::new();
    for (position, (pending, packed)) in section.schedules.iter().zip(packed).enumerate() {
        let Packed { root, widest, is_tied, is_invariant, preamble, parts, shapes } = packed;
        specs.extend(kernels(section, ScheduleId(position), &shapes));
        let spans = parts.iter().flat_map(|part| writer.add(part).to_bytes()).collect_vec();
        let (variant, lanes) = (pending.variant.clone(), pending.lanes);
        let (preamble, directory) = (writer.add(&preamble), writer.add(&spans));
        schedules.push(StoredSchedule {
            variant,
            root,
            lanes,
            widest,
            is_tied,
            is_invariant,
            preamble,
            directory,
        });
    }
    Ok((sizes.to_string(), writer.add(&pack(&section.with_schedules(schedules)))))
}

fn split(verified: &Verified, shape: &Shape) -> Result<Packed> {
    let (schedule, preamble) = (verified.schedule(), Preamble::new(verified));
    let root = match schedule.collective.definition {
        Definition::Standard { kind, root } if kind.has_root() => Some(root),
        _ => None,
    };
    let (mut parts, mut shapes, mut widest) = (Vec::new(), HashSet::new(), 0);
    // A shift changes the ranks and the chunks in a part, but not the shape of its kernel.
    for rank in schedule.symmetry.representatives(schedule.collective.ranks) {
        let part = Part::of_representative(verified, rank);
        let program =
            RankProgram::encode(&preamble, &part).map_err(|it| Error::Usage(it.to_string()))?;
        parts.push(pack(&part));
        widest = program.widest;
        shapes.insert((program.shape.clone(), has_long_kernel(&program)));
        shapes.insert((program.shape, false));
    }
    let is_invariant = verified.reduction_order().is_ok_and(|order| {
        order.is_empty() || order == ReductionOrder::by_nodes(shape.ranks, &shape.nodes)
    });
    let (is_tied, preamble) = (schedule.is_tied_to_ranks(), pack(&preamble));
    Ok(Packed { root, widest, is_tied, is_invariant, preamble, parts, shapes })
}

/// Lists the kernels for all calls that use `schedule`. `shapes` holds the kernel shapes of the
/// schedule's parts, each with [`KernelSpec::is_long`]. Renumbering the ranks does not change the
/// kernel shape of any part, so these kernels also serve the renumbered schedules.
fn kernels(
    section: &Section<Pending>,
    schedule: ScheduleId,
    shapes: &HashSet<(KernelShape, bool)>,
) -> Vec<KernelSpec> {
    let calls = section.cases.iter().flat_map(|case| {
        let key = &case.key;
        let widths = [DataType::U8, DataType::Bf16, DataType::F32];
        let types = chain([key.data_type], widths.into_iter().filter(|_| key.only_copies()));
        let launches = case.launches.iter().filter(|(_, launch)| launch.schedule == schedule);
        let engines = launches.map(|(_, launch)| launch.engine).filter(|&it| it != Engine::Copy);
        iproduct!(engines, types, [key.operator])
    });
    let spec = |((engine, data_type, operator), &(ref shape, is_long), is_multicast)| KernelSpec {
        is_long,
        ..kernel_spec(shape, data_type, operator, engine, is_multicast)
    };
    let all = iproduct!(calls.unique(), shapes, [false, true]).map(spec);
    all.filter(|spec| spec.shape.takes(spec.data_type)).collect()
}
