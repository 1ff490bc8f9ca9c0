/* Scenarios for NCCL's device API. A virtual machine cannot run NCCL's device code, so in all but
 * the last the host reads the structures as that code would.
 */

static ncclCommProperties_t properties_of(ncclComm_t comm) {
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    OK(ncclCommQueryProperties(comm, &properties));
    return properties;
}

static ncclWindow_t new_window(ncclComm_t comm, int **data, int count) {
    ncclWindow_t window;
    OK(ncclMemAlloc((void **)data, 4 * count));
    OK(ncclCommWindowRegister(comm, *data, 4 * count, &window, NCCL_WIN_COLL_SYMMETRIC));
    return window;
}

static ncclWindow_vidmem_t described(ncclWindow_t window) {
    ncclWindow_vidmem_t own;
    copy(&own, window, sizeof own);
    return own;
}

static int *peer_pointer(ncclWindow_t window, int peer) {
    ncclWindow_vidmem_t own = described(window);
    int distance;
    copy(&distance, own.lsaPeerDelta4G + peer, 4);
    return distance == INT_MIN ? NULL : (int *)(own.lsaFlatBase + distance * (1ll << 32));
}

static ncclWindow_t found_window(const ncclDevComm_t *device, void *address) {
    struct {
        struct {
            uintptr_t base, size;
            ncclWindow_t window;
        } entries[32];
        void *next;
    } table;
    for (table.next = device->windowTable; table.next;) {
        copy(&table, table.next, sizeof table);
        for (int i = 0; i < 32; i++)
            if ((uintptr_t)address - table.entries[i].base < table.entries[i].size)
                return table.entries[i].window;
    }
    return NULL;
}

/* PyTorch 2.11 is built with NCCL 2.28, whose structures have no version. */
static void check_oldest_layout(ncclComm_t comm, ncclTeam_t lsa) {
    struct {
        void *lists[2];
        int multimem, barriers, lsa, rail, unused[2], gin[4];
    } needs = {0};
    struct {
        int rank, ranks, reciprocal, lsa_rank, lsa_ranks, lsa_reciprocal;
        void *table, *window, *inlined[9], *multimem;
        ncclLsaBarrierHandle_t barriers;
        char gin[72], beyond;
    } old = {.beyond = 7};
    needs.lsa = needs.rail = 32;
    OK(ncclDevCommCreate(comm, (void *)&needs, (void *)&old));
    CHECK(old.rank == rank && old.lsa_ranks == lsa.nRanks && old.barriers.nBarriers == 32);
    CHECK(old.inlined[1] == described(old.window).lsaFlatBase && old.beyond == 7);
    OK(ncclDevCommDestroy(comm, (void *)&old));
    needs.gin[2] = 1;
    FAILS(ncclDevCommCreate(comm, (void *)&needs, (void *)&old), ncclInvalidUsage, "2.31 or later");
}

static void device_windows(void) {
    ncclComm_t comm = join();
    ncclCommProperties_t properties = properties_of(comm);
    ncclTeam_t lsa = ncclTeamLsa(comm);
    ncclDevCommRequirements_t needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    ncclDevComm_t device;
    CHECK(properties.deviceApiSupport == has_peer_access && properties.nvmlDev >= 0);
    CHECK(properties.nLsaTeams * lsa.nRanks == ranks && lsa.rank == rank % lsa.nRanks);
    if (!has_peer_access)
        return FAILS(ncclDevCommCreate(comm, &needs, &device), ncclInvalidUsage, "peer access");

    ncclLsaBarrierHandle_t barriers;
    ncclDevResourceRequirements_t resource;
    OK(ncclLsaBarrierCreateRequirement(lsa, 100, &barriers, &resource));
    needs.resourceRequirementsList = &resource;
    needs.lsaBarrierCount = 3;
    needs.ginSignalCount = 1;
    FAILS(ncclDevCommCreate(comm, &needs, &device), ncclInvalidArgument, "ginConnectionType");
    needs.ginSignalCount = 0;
    needs.lsaMultimem = true;
    if (!properties.multimemSupport)
        FAILS(ncclDevCommCreate(comm, &needs, &device), ncclInvalidUsage, "no NVLS multicast");
    needs.lsaMultimem = properties.multimemSupport;
    needs.lsaBarrierCount = 1000 * rank;
    FAILS(ncclDevCommCreate(comm, &needs, &device), ncclInvalidUsage, "requirements");
    needs.lsaBarrierCount = 3;
    OK(ncclDevCommCreate(comm, &needs, &device));
    CHECK(device.lsaBarrier.bufHandle * 128 >= barriers.bufHandle * 128 + resource.bufferSize);
    CHECK(holds(peer_pointer(device.resourceWindow, rank), resource.bufferSize / 4, 0, 0));

    /* The table has 32 windows in each link, and a new window takes the handle of an old one. */
    int *data, *rest, *pointer;
    ncclWindow_t window = new_window(comm, &data, 64 * 1024), other;
    for (int i = 1; i < 35; i++) {
        OK(ncclCommWindowRegister(comm, rest = data + 1024 * i, 4096, &other, 0));
        if (i == 1) OK(ncclCommWindowDeregister(comm, window));
    }
    CHECK(found_window(&device, rest + 5) == other && found_window(&device, data) == NULL);

    fill(rest, 1024, rank, 1);
    meet();
    for (int peer = 0; peer < ranks; peer++) {
        OK(ncclGetPeerDevicePointer(other, 8, peer, (void **)&pointer));
        CHECK(pointer ? pointer == peer_pointer(other, peer) + 2 : !peer_pointer(other, peer));
        CHECK(pointer ? holds(pointer, 9, peer + 2, 1) : peer / lsa.nRanks != rank / lsa.nRanks);
    }
    ncclWindow_vidmem_t own = described(other);
    OK(ncclGetLsaDevicePointer(other, 0, lsa.nRanks - 1, (void **)&pointer));
    CHECK((char *)pointer == own.lsaFlatBase + (lsa.nRanks - 1) * (own.stride4G * (1ll << 32)));
    FAILS(ncclGetLsaDevicePointer(other, 4096, 0, (void **)&pointer), ncclInvalidArgument,
          "offset");
    OK(ncclGetLsaMultimemDevicePointer(other, 0, (void **)&pointer));
    CHECK((char *)pointer == (char *)device.lsaMultimem.mcBasePtr + own.mcOffset4K * 4096ll);
    CHECK((pointer != NULL) == properties.multimemSupport);

    check_oldest_layout(comm, lsa);
    OK(ncclDevCommDestroy(comm, &device));
    FAILS(ncclDevCommDestroy(comm, &device), ncclInvalidArgument, "not one of");
    OK(ncclCommDestroy(comm));
}

struct request {
    int peer, op, counter, signal;
    ncclWindow_t from, to;
    uint64_t from_offset, to_offset, bytes, value, addend;
};

static ncclGinProxyGpuCtx_t proxy;
static uint32_t posted[8];

#define AWAIT(condition) \
    while (!(condition)) usleep(50)
#define LOAD(word) __atomic_load_n(&(word), __ATOMIC_ACQUIRE)

static void post(struct request it) {
    ncclGinProxyQword_t words[8] = {0};
    words[0].header.size = it.bytes;
    words[1].srcOff.srcOff = it.from_offset;
    if (it.from)
        words[2].srcHandle.srcHandle = (uint64_t)described(it.from).ginWinsDefaultBackend[0];
    if (it.op & ncclGinProxyOpWithInline) {
        words[1].inlineLow.inlineValLow = it.value;
        words[1].inlineLow.inlineValLow2 = it.value >> 32;
        words[2].inlineHigh.inlineValHigh = it.value >> 48;
    }
    words[3].dstOff.dstOff = it.to_offset;
    if (it.to) words[4].dstHandle.dstHandle = (uint64_t)described(it.to).ginWinsDefaultBackend[0];
    words[5].completion.counterId = it.counter;
    words[5].completion.signalId = it.signal;
    words[5].completion.signalValLow = it.addend;
    words[6].signalVal.signalValLow2 = it.addend >> 16;
    words[6].signalVal.signalValHigh = it.addend >> 32;
    words[7].headerExt.op = it.op;
    AWAIT(posted[it.peer] - LOAD(proxy.cis[it.peer]) < proxy.queueSize);
    ncclGinProxyGfd_t *slot = &proxy.queues[it.peer * proxy.queueSize];
    slot += posted[it.peer]++ % proxy.queueSize;
    for (int i = 0; i < 8; i++)
        __atomic_store_n((uint64_t *)slot + i, words[i].raw | 1, __ATOMIC_RELEASE);
}

static void flush(void) {
    for (int peer = 0; peer < ranks; peer++) AWAIT(LOAD(proxy.cis[peer]) == posted[peer]);
}

static void device_proxy(void) {
    enum { PUT = ncclGinProxyOpPut, INC = ncclGinProxyOpWithSignalInc, n = 1000 };
    const uint64_t large_value = 0x8000000700000005;
    ncclComm_t comm = join();
    if (!has_peer_access) return CHECK(properties_of(comm).ginType == NCCL_GIN_TYPE_NONE);
    CHECK(properties_of(comm).ginType == NCCL_GIN_TYPE_PROXY);
    int *in, *out;
    ncclWindow_t source = new_window(comm, &in, n);
    ncclDevCommRequirements_t needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    needs.ginSignalCount = 3, needs.ginCounterCount = 2, needs.barrierCount = 2;
    ncclDevComm_t device;
    OK(ncclDevCommCreate(comm, &needs, &device));
    ncclWindow_t target = new_window(comm, &out, (ranks + 2) * n);
    copy(&proxy, (ncclGinProxyGpuCtx_t *)device.ginHandles[0] + 3, sizeof proxy);
    fill(in, n, 1000 * rank, 1), fill(out, (ranks + 2) * n, 0, 0);
    const int words = 4 * ranks * n, fetched = words + 4 * n, next = (rank + 1) % ranks;
    meet();

    post((struct request){next, ncclGinProxyOpGet, .from = source, .from_offset = 4, .to = target,
                          .to_offset = fetched, .bytes = 4 * (n - 1)});
    for (int peer = 0; peer < ranks; peer++) {
        post((struct request){peer, PUT | INC | ncclGinProxyOpWithCounter, .counter = 1,
                              .signal = 2, .from = source, .to = target, .to_offset = 4 * n * rank,
                              .bytes = 4 * n});
        post((struct request){peer, PUT | ncclGinProxyOpWithInline, .to = target, .bytes = 8,
                              .to_offset = words + 8 + 8 * rank, .value = large_value + rank});
        post((struct request){peer, ncclGinProxyOpVASignal | ncclGinProxyOpWithSignalAdd,
                              .from = target, .from_offset = words, .addend = 1 + rank});
        post((struct request){peer, PUT | ncclGinProxyOpWithSignalAdd, .signal = 1,
                              .addend = large_value});
    }
    post((struct request){rank, ncclGinProxyOpFlush});
    flush();
    CHECK(LOAD(proxy.counters[1]) == ranks);
    AWAIT(LOAD(proxy.signals[1]) == ranks * large_value);
    meet();
    CHECK(holds(out + fetched / 4, n - 1, 1000 * next + 1, 1));
    uint64_t values[1 + ranks];
    copy(values, out + words / 4, sizeof values);
    CHECK(LOAD(proxy.signals[2]) == ranks && holds(out, ranks * n, 0, 1) &&
          values[0] == SUM + ranks);
    for (int peer = 0; peer < ranks; peer++) CHECK(values[1 + peer] == large_value + peer);

    /* This laps the queue and the mailbox, and the last signals leave only as the sender ends. */
    for (int i = 0; i < 600; i++) post((struct request){next, PUT | INC});
    if (rank == 0)
        OK(ncclDevCommDestroy(comm, &device));
    else
        AWAIT(LOAD(proxy.signals[0]) == 600);
    meet();
    if (rank == 1) post((struct request){0, PUT, .from = source, .to = source, .bytes = 4 * n + 1});
    if (rank > 0) {
        CHECK(changed(comm, ncclSuccess) == ncclRemoteError);
        CHECK(strstr(ncclGetLastError(NULL), "on rank 1: 4001 bytes at 0 do not fit"));
        AWAIT(LOAD(*device.abortFlag));
    }
    meet();
    OK(ncclCommAbort(comm));
}

/* Runs the kernels of device.cu, whose module KERNELS names. */
static void device_kernels(void) {
    int n = 1 << 18, *in, *out, *wrong = numbers(1, 0, 0);
    ncclComm_t comm = join();
    ncclWindow_t source = new_window(comm, &in, ranks * n),
                 target = new_window(comm, &out, 2 * ranks * n);
    ncclDevCommRequirements_t needs = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    needs.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    needs.ginSignalCount = needs.ginCounterCount = 1;
    needs.barrierCount = needs.lsaBarrierCount = needs.worldGinBarrierCount = 4;
    ncclDevComm_t device;
    OK(ncclDevCommCreate(comm, &needs, &device));
    void *module, *kernel;
    CUDA(cuModuleLoad, &module, getenv("KERNELS"));
    const char *names[] = {"load_from_peers", "put_and_signal", "get_and_put_values"};
    for (int round = 0; round < 30; round++) {
        int first = 1000 * round;
        fill(out, 2 * ranks * n, 0, 0), fill(in, ranks * n, first + rank, ranks);
        void *arguments[] = {&device, &source, &target, &out, &n, &first, &wrong};
        CUDA(cuModuleGetFunction, &kernel, module, names[round % 3]);
        launch_kernel(kernel, 4, 256, arguments);
        CHECK(holds(wrong, 1, 0, 0));
    }
    OK(ncclDevCommDestroy(comm, &device));
    OK(ncclCommDestroy(comm));

    /* A kernel that is still running ends, whichever way its communicator does. */
    CUDA(cuModuleGetFunction, &kernel, module, "signal_late");
    for (int is_stuck = 0; is_stuck < 2; is_stuck++) {
        comm = join();
        OK(ncclDevCommCreate(comm, &needs, &device));
        void *arguments[] = {&device, &source, &target, &out, &n, &is_stuck, &wrong};
        launch_kernel(kernel, 1, 1, arguments);
        OK(is_stuck ? ncclCommAbort(comm) : ncclCommDestroy(comm));
        finish(stream);
    }
}

static void one_sided_calls_in_graphs(void) {
    const int n = large / 8, peer = 1 - rank;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.numRmaCtx = 2, config.numRmaSig = 3;
    ncclComm_t comm;
    share_ids(1);
    OK(ncclCommInitRankConfig(&comm, ranks, shared->ids[0], rank, &config));
    if (!properties_of(comm).hostRmaSupport) return CHECK(!has_peer_access);
    int *in, *out;
    new_window(comm, &in, n);
    ncclWindow_t target = new_window(comm, &out, n);
    FAILS(ncclSignal(peer, 3, 0, 0, comm, stream), ncclInvalidArgument, "numRmaSig is 3");
    FAILS(ncclSignal(peer, 0, 2, 0, comm, stream), ncclInvalidArgument, "numRmaCtx is 2");
    ncclWaitSignalDesc_t arrived = {.opCnt = 1, .peer = peer, .sigIdx = 2, .ctx = 1};
    ncclWaitSignalDesc_t ready = {.opCnt = 2, .peer = peer, .sigIdx = 1};

    /* Each rank has both eager and captured rounds, but not the same ones. */
    void *graph, *executable = NULL;
    for (int round = 0; round < 6; round++) {
        const bool is_captured = round == 1 + rank, is_replayed = is_captured || round == 4 - rank;
        fill(in, n, 10 * round + rank, 1);
        if (is_captured) CUDA(cuStreamBeginCapture_v2, stream, 0);
        if (is_captured || !is_replayed) {
            for (int i = 0; i < 2; i++) OK(ncclSignal(peer, 1, 0, 0, comm, stream));
            OK(ncclWaitSignal(1, &ready, comm, stream));
            if (rank == round % 2) delay(stream);
            OK(ncclPutSignal(in, n, ncclInt, peer, target, 0, 2, 1, 0, comm, stream));
            OK(ncclWaitSignal(1, &arrived, comm, stream));
        }
        if (is_captured) CUDA(cuStreamEndCapture, stream, &graph);
        if (is_captured) CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0ull);
        if (is_replayed) CUDA(cuGraphLaunch, executable, stream);
        CHECK(holds(out, n, 10 * round + peer, 1));
    }
    meet();
    if (rank == 0) return OK(ncclCommDestroy(comm));
    OK(ncclWaitSignal(1, &arrived, comm, stream));
    CHECK(changed(comm, ncclSuccess) == ncclRemoteError);
    CHECK(strstr(ncclGetLastError(NULL), "signal wait number 7, because rank 0 has left"));
}
