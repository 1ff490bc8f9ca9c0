//! A plan, and the kernel parameters that it gives for each call.

use std::sync::Arc;

use hocket_plan::abi::{
    BoundCall, CollectiveLaunch, Granule, Segment, Slicing, Staging, VECTOR_BYTES, Work, Workspace,
};
use hocket_plan::{Area, Engine};

use super::key::CallKey;
use super::loader::Loaded;
use super::operands::Operands;
use super::typed;
use crate::calls::Call;
use crate::digest::digest;
use crate::error::{Result, usage};
use crate::programs::Choice;
use crate::resources::Resources;

/// How the calls with one key are run.
pub struct Plan {
    key: CallKey,
    loaded: Arc<Loaded>,
    choice: Choice,
    /// The parameters for the size of the latest call, without its buffers. Most calls repeat a
    /// size, and so only have to copy these.
    latest: Work,
    /// The slicing and the granule of the latest call, if the program is typed.
    typed: Option<(Slicing, Granule)>,
}

impl Plan {
    pub(super) fn new(key: CallKey, loaded: Arc<Loaded>, choice: Choice) -> Self {
        Self { key, loaded, choice, latest: Work::default(), typed: None }
    }

    pub(super) fn key(&self) -> &CallKey {
        &self.key
    }

    pub fn loaded(&self) -> &Loaded {
        &self.loaded
    }

    pub fn choice(&self) -> &Choice {
        &self.choice
    }

    /// The number of blocks in a cluster.
    pub fn cluster(&self) -> u32 {
        self.key.tuning.cluster.unwrap_or(1)
    }

    /// Whether the scratch is too small for a tile with just one of the call's rows.
    pub(super) fn lacks_room_for_row(&self, resources: &Resources, operands: &Operands) -> bool {
        let (program, layout) = (&self.loaded.program, resources.layout());
        let granule = program.demands.and_then(|it| typed::granule(it, operands, false).ok());
        granule.is_some() && Slicing::new(program, layout, 0, (1, 1), 0, granule).is_none()
    }

    /// Writes the kernel parameters for one call to `work`. A call with no elements runs like any
    /// other, so that it is noticed if a peer's call does have elements.
    #[inline]
    pub(super) fn fill(
        &mut self,
        resources: &Resources,
        call: &Call,
        operands: &Operands,
        launch: &mut CollectiveLaunch,
    ) -> Result<()> {
        let (program, work) = (&self.loaded.program, &mut launch.work);
        let granule = |demands| typed::granule(demands, operands, resources.hardware().gpus > 0);
        let granule = program.demands.map(granule).transpose()?;
        if (self.latest.part_bytes, self.typed.map(|it| it.1)) != (operands.part_bytes, granule)
            || self.latest.tiles == 0
        {
            let slicing =
                self.slice(self.choice.blocks, operands.part_bytes, granule, resources.layout())?;
            self.latest = self.work_for(resources, &slicing);
            self.typed = granule.map(|granule| (slicing, granule));
        }
        *work = self.latest;
        if let Some(factor) = call.factor {
            (work.factor, work.is_factor_address) = (factor.word, factor.is_address.into());
        }
        let registered = self.loaded.program.registered;
        let sides = [
            (operands.input, registered.input, &mut work.input, &mut work.input_stride),
            (operands.output, registered.output, &mut work.output, &mut work.output_stride),
        ];
        for (side, (view, is_shared, address, stride)) in sides.into_iter().enumerate() {
            let Some(view) = view else { continue };
            let memory = view.memory();
            (*address, *stride) = (view.address(), memory.stride);
            if is_shared && let Some(window) = view.window_in(resources.team()) {
                let offset = view.address() - memory.address;
                (work.regions[side], work.window_offsets[side]) = (window.number, offset);
                work.multicast[side] = memory.multicast + offset;
            }
        }
        if !(work.input | work.output).is_multiple_of(VECTOR_BYTES) {
            work.uses_multicast = 0;
        }
        if self.key.tuning.engine == Some(Engine::Tma)
            && work.part_bytes > 0
            && !(work.input | work.output | work.part_bytes).is_multiple_of(VECTOR_BYTES)
        {
            return usage("the tma engine needs buffers and parts that are multiples of 16 bytes");
        }
        work.fingerprint =
            (digest((work.fingerprint, work.regions, work.window_offsets)) >> 32) as u32;
        if let Some((slicing, granule)) = &self.typed {
            typed::complete(launch, program, operands, (slicing, *granule), resources.layout());
        }
        Ok(())
    }

    /// Returns the kernel parameters that all segments of a fused call share, unless the segments
    /// do not fit. The call takes further blocks, up to `most_blocks`, to give each segment one.
    pub(super) fn fuse(
        &self,
        resources: &Resources,
        segments: &[Segment],
        most_blocks: u32,
    ) -> Option<Work> {
        let program = &self.loaded.program;
        let blocks =
            (segments.len() as u32 * program.widest).min(most_blocks).max(self.choice.blocks);
        let chunks: u64 = segments.iter().map(|segment| u64::from(segment.chunk_bytes)).sum();
        let whole =
            self.slice(blocks, chunks * u64::from(program.pieces), None, resources.layout());
        let work = self.work_for(resources, &whole.ok()?.of_segments(program, segments)?);
        let lengths = segments.iter().fold(0, |hash, segment| digest((hash, segment.part_bytes)));
        Some(Work {
            segments: segments.len() as u32,
            fingerprint: (digest((work.fingerprint, lengths)) >> 32) as u32,
            uses_multicast: work.uses_multicast
                & u32::from(segments.iter().all(Segment::is_aligned)),
            ..work
        })
    }

    /// Returns the call that [`Self::fill`] has written to `work`, as a device function takes it.
    /// `slice` is the number of elements in a slice.
    pub fn bind(
        &self,
        resources: &Resources,
        work: &Work,
        (blocks, slice): (u32, u64),
    ) -> Result<BoundCall> {
        let (Loaded { program, code, .. }, layout) = (&*self.loaded, resources.layout());
        program.check_callable().or_else(|why| usage(why.to_string()))?;
        let size = self.key.data_type.bytes() as u64;
        let slice_bytes = slice.saturating_mul(size);
        if !(1..=layout.blocks).contains(&blocks) {
            let most = layout.blocks;
            return usage(format!("this communicator allows 1 to {most} blocks, not {blocks}"));
        }
        let all_bits = work.input | work.output | work.part_bytes | slice_bytes;
        if slice == 0 || !all_bits.is_multiple_of(VECTOR_BYTES) {
            return usage("the buffers, the count and the slice must be multiples of 16 bytes");
        }
        let slicing = match Slicing::exact(program, layout, work.part_bytes, (blocks, slice_bytes))
        {
            Ok(slicing) => slicing,
            Err(None) => return usage("the call has too many tiles, and needs longer slices"),
            Err(Some(room)) => {
                let most = room / size;
                return usage(format!("with {blocks} blocks, a slice has at most {most} elements"));
            }
        };
        let code = code.as_ref().expect("a bound call is not for the copy engines");
        let table = code.table_address(resources.device(), program)?;
        let (input, output) = (work.input, work.output);
        Ok(BoundCall {
            work: Work { table, input, output, ..self.work_for(resources, &slicing) },
            first_receiving: program.first_receiving.into(),
            count: work.part_bytes / size,
            chunk: slicing.chunk_bytes / size,
            slice: slice as u32,
            pieces: program.pieces,
            blocks: slicing.slices,
            tiles: slicing.tiles,
        })
    }

    /// Divides a part of this size among blocks and tiles, so that it fits in the scratch memory.
    fn slice(
        &self,
        blocks: u32,
        part_bytes: u64,
        granule: Option<Granule>,
        layout: &Workspace,
    ) -> Result<Slicing> {
        let (program, choice, cluster) = (&self.loaded.program, &self.choice, self.cluster());
        let unit = program.widest * cluster;
        let least = match choice.engine {
            Engine::Copy => 1,
            _ => self.key.tuning.least_blocks().div_ceil(unit),
        };
        // A slicing may use fewer blocks in order to fit, but not fewer than the call forces,
        // unless there are too few elements to give each block some.
        let keeps_forced_blocks = |slicing: &Slicing| {
            slicing.slices >= least * cluster
                || u64::from(slicing.slices) * granule.map_or(VECTOR_BYTES, Granule::bytes)
                    >= slicing.chunk_bytes
        };
        // Only the receiving of the last tile can be put off, so a split call takes few tiles.
        let slice_bytes = match self.key.is_split {
            true => self.key.tuning.slice_bytes.unwrap_or(u64::MAX),
            false => choice.slice_bytes,
        };
        let slice = |clusters| {
            Slicing::new(program, layout, part_bytes, (clusters, cluster), slice_bytes, granule)
                .filter(keeps_forced_blocks)
        };
        let Some(slicing) = slice(blocks / unit).or_else(|| slice(least)) else {
            let (name, protocol) = (&program.name, choice.recipe.target.protocol);
            let blocks = if least > 1 { &format!(" and {} blocks", least * unit) } else { "" };
            return usage(format!(
                "{name} does not fit in the scratch with the {protocol} protocol{blocks}"
            ));
        };
        Ok(slicing)
    }

    /// The kernel parameters that depend on a call's size, but not on its buffers.
    fn work_for(&self, resources: &Resources, slicing: &Slicing) -> Work {
        let (Loaded { program, code, identity }, layout) = (&*self.loaded, resources.layout());
        let staging = |area: Area| {
            let slots = program.scratch.slots_of(area);
            let slot_bytes = if slots == 0 { 0 } else { slicing.slot_bytes(program, area) as u32 };
            Staging {
                offset: layout.area_offset(area) as u32,
                slot_bytes,
                tile_bytes: slots * slot_bytes,
            }
        };
        // An odd length misaligns every part after the first.
        let has_aligned_parts = slicing.odd_slice().is_none() || program.collective.parts() == 1;
        let uses_multicast = has_aligned_parts && code.as_ref().is_some_and(|it| it.uses_multicast);
        let work = Work {
            odd_slice: slicing.odd_slice().unwrap_or(u32::MAX),
            fingerprint: (digest((identity, slicing)) >> 32) as u32,
            reduction: code.as_ref().map_or(0, |code| code.reduction),
            uses_multicast: uses_multicast.into(),
            part_bytes: slicing.part_bytes,
            chunk_bytes: slicing.chunk_bytes,
            slice_bytes: slicing.slice_bytes,
            slices: slicing.slices,
            tiles: slicing.tiles,
            pieces: program.pieces,
            steps: program.steps,
            depth: program.scratch.depth,
            blocks: program.lanes * slicing.slices,
            states: layout.blocks,
            ranks: layout.ranks,
            row_bytes: layout.row_bytes() as u32,
            network_half_bytes: layout.area_bytes(Area::Network) as u32,
            multicast: [0, 0, resources.workspace().multicast],
            half_bytes: layout.half_bytes() as u32,
            flagged_bytes: layout.flagged_bytes() as u32,
            staging: Area::STAGING.map(staging),
            ..resources.common_work()
        };
        resources.gin().map_or(work, |gin| gin.add_to(work, 0))
    }
}
