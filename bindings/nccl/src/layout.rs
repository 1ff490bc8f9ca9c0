//! The layouts and constants that this library assumes for NVIDIA's headers. The tests compare them
//! with the real headers.

use std::mem::offset_of;

use crate::abi::*;
use crate::device::abi::*;
use crate::failure::Code;

/// Returns C expressions, each with the value that this library assumes for it.
pub fn layout() -> Vec<(String, i64)> {
    let mut all = Vec::new();
    macro_rules! fields {
        ($theirs:ident = $ours:ident + $start:expr;
            $($their_field:ident = $our_field:ident),*
        ) => {$(
            let theirs = stringify!(offsetof($theirs, $their_field));
            all.push((theirs.into(), ($start + offset_of!($ours, $our_field)) as i64));
        )*};
    }
    fields!(ncclConfig_t = Config + 0;
        blocking = blocking, cgaClusterSize = cluster, minCTAs = min_blocks, maxCTAs = max_blocks,
        netName = network, trafficClass = traffic_class, commName = name, CTAPolicy = policy,
        graphUsageMode = graph_usage, numRmaCtx = signal_contexts, numRmaSig = signals,
        nvlsHostMode = nvls_mode);
    fields!(ncclCollConfig_t = CallConfig + 0;
        minCTAs = min_blocks, maxCTAs = max_blocks, cgaClusterSize = cluster,
        algSelection = algorithm, forceAlgSelection = forces_algorithm, CTAPolicy = policy,
        userProfilerTag = tag, launchCompletionEvent = launched);
    fields!(ncclCommProperties_t = Properties + size_of::<Header>();
        rank = rank, nRanks = ranks, cudaDev = gpu, nvmlDev = nvml_gpu, nLsaTeams = teams,
        hostRmaSupport = has_puts, commHash = id, deviceApiSupport = has_device_api,
        multimemSupport = has_multicast, ginType = gin_type, railedGinType = rail_gin_type,
        ginMinStride = least_stride, ginConnectionType = connection, ginSupport = gin_types,
        devCommRuntimeVersionSize = device_comm_bytes);
    fields!(ncclWindow_vidmem_t = Window + 0;
        lsaFlatBase = first, lsaRank = lsa_rank, worldRank = rank, stride4G = stride,
        mcOffset4K = multicast_offset, ginWinsDefaultBackend = numbers,
        numSegments = segment_count, lsaPeerDelta4G = distances);
    fields!(ncclDevComm_t = CommonFields + offset_of!(DevComm, common);
        rank = rank, nRanks = ranks, lsaRank = lsa_rank, lsaSize = lsa_ranks,
        windowTable = window_table, resourceWindow = resource_window);
    fields!(ncclDevComm_t = DevComm + 0;
        resourceWindow_inlined = first, hybridDenseGinBarrier = dense_barriers,
        lsaMultimem = multicast_base, lsaBarrier = lsa_barriers, railGinBarrier = rail_barriers,
        ginConnectionCount = connections, ginNetDeviceTypes = connection_types,
        ginHandles = contexts, ginSignalCount = signals, ginCounterCount = counters,
        ginSignalShadows = shadows, ginContextCount = context_count,
        ginConnectionStride = connection_stride, ginContextStride = context_stride,
        ginStrongLegacySignals = has_strong_signals, abortFlag = abort_flag,
        hybridLsaBarrier = hybrid_lsa_barriers, hybridRailGinBarrier = hybrid_rail_barriers,
        worldGinBarrier = world_barriers, cftSize = fabric_ranks,
        cftMultimemSize = fabric_multicast_ranks, ucLeId = fabric_endpoints);
    fields!(ncclGinProxyGpuCtx_t = ProxyContext + 0;
        queueSize = depth, queues = queues, pis = posted, cis = retired, counters = counters,
        signals = signals, signalOffsets = signal_offsets, lastIssuedGet = last_get,
        lastVisibleGet = last_visible_get, flushesAllPutsOnAnySignal = signals_flush_all_puts);
    fields!(ncclDevResourceRequirements_t = Resource + 0;
        bufferSize = bytes, bufferAlign = alignment, outBufferHandle = buffer,
        ginSignalCount = signals, ginCounterCount = counters, outGinSignalStart = first_signal,
        outGinCounterStart = first_counter);
    fields!(ncclTeamRequirements_t = TeamRequirement + 0;
        team = team, multimem = needs_multicast, outMultimemHandle = multicast_base);
    fields!(ncclDevCommRequirements_t = Requirements + size_of::<Header>();
        teamRequirementsList = teams, lsaMultimem = needs_multicast, barrierCount = barriers,
        lsaBarrierCount = lsa_barriers, railGinBarrierCount = rail_barriers,
        ginForceEnable = forces_gin, ginContextCount = contexts, ginSignalCount = signals,
        ginCounterCount = counters, ginConnectionType = connection,
        worldGinBarrierCount = world_barriers, ginCustomStride = stride, ginType = gin_type,
        useRuntimeVersion = takes_library_version, cftCaps = fabric_features,
        cftBarrierCount = fabric_barriers);
    fields!(ncclSimInfo_t = Simulation + 0; estimatedTime = microseconds);
    fields!(ncclTeam_t = Team + 0; nRanks = ranks, rank = rank, stride = stride);
    fields!(ncclWaitSignalDesc_t = SignalWait + 0;
        opCnt = count, peer = peer, sigIdx = index, ctx = context);

    let numbers = [
        ("sizeof(ncclConfig_t)", size_of::<Config>() as i64),
        ("sizeof(ncclCollConfig_t)", size_of::<CallConfig>() as i64),
        ("sizeof(ncclSimInfo_t)", size_of::<Simulation>() as i64),
        ("sizeof(ncclUniqueId)", size_of::<UniqueId>() as i64),
        ("sizeof(ncclWaitSignalDesc_t)", size_of::<SignalWait>() as i64),
        ("sizeof(ncclDevComm_t)", size_of::<DevComm>() as i64),
        ("sizeof(ncclWindow_vidmem_t)", size_of::<Window>() as i64),
        ("sizeof(ncclGinProxyGpuCtx_t)", size_of::<ProxyContext>() as i64),
        ("sizeof(ncclDevResourceRequirements_t)", size_of::<Resource>() as i64),
        ("NCCL_GIN_TYPE_PROXY", PROXY.into()),
        ("NCCL_GIN_CONNECTION_RAIL", RAIL_CONNECTION.into()),
        ("NCCL_GIN_CONNECTION_CUSTOM_ARRAY", LISTED_CONNECTION.into()),
        ("sizeof(ncclResult_t)", size_of::<Code>() as i64),
        ("ncclUnhandledCudaError", Code::CudaError as i64),
        ("ncclSystemError", Code::SystemError as i64),
        ("ncclInternalError", Code::InternalError as i64),
        ("ncclNumOps", OPERATORS.len() as i64),
        ("NCCL_VERSION_CODE", VERSION.into()),
        ("NCCL_API_MAGIC", MAGIC.into()),
        ("NCCL_SHRINK_ABORT", SHRINK_ABORT.into()),
        ("NCCL_WIN_COLL_SYMMETRIC", SYMMETRIC_WINDOW.into()),
        ("NCCL_CTA_POLICY_ZERO", ZERO_BLOCKS_POLICY.into()),
    ];
    all.extend(numbers.map(|(theirs, ours)| (theirs.into(), ours)));
    all
}
