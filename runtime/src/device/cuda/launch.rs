//! Launching a kernel with its attributes.

use cudarc::driver::sys::{self, CUlaunchAttributeID::*};
use hocket_plan::abi::MAX_THREADS;

use super::driver::{cuda, output};
use super::modules::Entries;
use crate::device::launch::{Launch, LaunchAttributes};
use crate::error::Result;

#[derive(Clone, Copy, Default)]
pub struct StreamOrdering {
    /// Whether the kernel may start while the stream's previous kernel still runs. CUDA calls this
    /// programmatic dependent launch.
    pub overlaps: bool,
    /// Whether the GPU has memory synchronisation domains. With them, the fences of other kernels
    /// do not wait for this kernel's remote writes.
    pub has_domains: bool,
}

/// Calls `act` with the driver's description of a launch.
fn configure<T>(
    stream: sys::CUstream,
    [blocks, threads, cluster, shared_bytes]: [u32; 4],
    StreamOrdering { overlaps, has_domains }: StreamOrdering,
    act: impl FnOnce(&sys::CUlaunchConfig) -> Result<T>,
) -> Result<T> {
    // SAFETY: attributes are plain data, and the driver ignores an attribute whose id is zero.
    let mut attributes: [sys::CUlaunchAttribute; 3] = unsafe { std::mem::zeroed() };
    let mut count = 0;
    if overlaps {
        attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        attributes[count].value.programmaticStreamSerializationAllowed = 1;
        count += 1;
    }
    if has_domains {
        attributes[count].id = CU_LAUNCH_ATTRIBUTE_MEM_SYNC_DOMAIN;
        attributes[count].value.memSyncDomain =
            sys::CUlaunchMemSyncDomain::CU_LAUNCH_MEM_SYNC_DOMAIN_REMOTE;
        count += 1;
    }
    if cluster > 1 {
        attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        let value = &mut attributes[count].value;
        (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (cluster, 1, 1);
        count += 1;
    }
    act(&sys::CUlaunchConfig {
        gridDimX: blocks,
        gridDimY: 1,
        gridDimZ: 1,
        blockDimX: threads,
        blockDimY: 1,
        blockDimZ: 1,
        sharedMemBytes: shared_bytes,
        hStream: stream,
        attrs: attributes.as_mut_ptr(),
        numAttrs: count as u32,
    })
}

/// Queues a launch.
///
/// # Safety
/// As for [`crate::device::Device::launch`].
pub unsafe fn start(
    stream: sys::CUstream,
    kernel: Entries,
    mut launch: Launch,
    ordering: StreamOrdering,
) -> Result<()> {
    let blocks = launch.work().blocks;
    let Launch {
        parameters,
        attributes: LaunchAttributes { threads, cluster, is_aligned, .. },
        ..
    } = launch;
    let function = kernel.functions[usize::from(is_aligned)] as _;
    // The general kernel takes more parameters than the kernel in whose place it runs.
    let (words, mut padded) = (kernel.parameter_bytes as usize / 8, Vec::new());
    if parameters.len() < words {
        padded.extend(parameters.iter().copied().chain(std::iter::repeat(0)).take(words));
    }
    let parameters = if padded.is_empty() { parameters } else { &mut padded };
    let mut parameters = [parameters.as_mut_ptr().cast()];
    let shared_bytes = if is_aligned { kernel.shared_bytes } else { 0 };
    configure(stream, [blocks, threads, cluster, shared_bytes], ordering, |config| {
        // SAFETY: the caller's promise, and the driver copies the parameters.
        unsafe {
            cuda!(cuLaunchKernelEx(config, function, parameters.as_mut_ptr(), std::ptr::null_mut()))
        }
    })
}

/// The most blocks of the kernel that can be resident on the GPU at once, in clusters of `cluster`
/// blocks.
pub fn resident_blocks(stream: sys::CUstream, kernel: Entries, cluster: u32) -> Result<u32> {
    configure(
        stream,
        [cluster, MAX_THREADS, cluster, kernel.shared_bytes],
        StreamOrdering::default(),
        |config| {
            // SAFETY: the driver writes the count.
            let clusters = |&entry: &usize| unsafe {
                output(|count| cuda!(cuOccupancyMaxActiveClusters(count, entry as _, config)))
            };
            let fewest =
                clusters(&kernel.functions[0])?.min(clusters(&kernel.functions[1])?) as u32;
            Ok(fewest * cluster)
        },
    )
}
