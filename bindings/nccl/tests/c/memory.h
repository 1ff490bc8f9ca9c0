/* Scenarios in which the library's own memory comes and goes. */

static size_t free_bytes(void) {
    size_t available, total;
    meet();
    CUDA(cuMemGetInfo_v2, &available, &total);
    meet();
    return available;
}

static uint64_t stat_of(ncclComm_t comm, ncclCommMemStat_t stat) {
    uint64_t value;
    OK(ncclCommMemStats(comm, stat, &value));
    return value;
}

static void suspension(void) {
    const int n = large;
    ncclComm_t comm = join();
    int *a = numbers(n, 1, 1), *b = numbers(n, 0, 0);
    void *graph, *executable;
    if (driver) CUDA(cuStreamBeginCapture_v2, stream, 0);
    OK(ncclAllReduce(a, a, n, ncclInt, ncclSum, comm, stream));
    OK(ncclGroupStart());
    OK(ncclSend(a, n, ncclInt, 1 - rank, comm, stream));
    OK(ncclRecv(b, n, ncclInt, 1 - rank, comm, stream));
    OK(ncclGroupEnd());
    if (driver) CUDA(cuStreamEndCapture, stream, &graph);
    if (driver) CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0ull);
    if (driver) CUDA(cuGraphLaunch, executable, stream);
    CHECK(holds(b, n, 2, 2));

    uint64_t bytes = stat_of(comm, ncclStatGpuMemSuspend);
    /* Without peer access, the workspace is in host memory. */
    CHECK(!has_peer_access || bytes > 100 * stat_of(comm, ncclStatGpuMemPersist));
    size_t before = driver ? free_bytes() : 0;
    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    CHECK(stat_of(comm, ncclStatGpuMemSuspended) == 1);
    if (driver) CHECK(free_bytes() >= before + (gpus > 1 ? 1 : ranks) * bytes);
    FAILS(ncclAllReduce(a, a, n, ncclInt, ncclSum, comm, stream), ncclInvalidUsage, "suspended");
    OK(ncclCommResume(comm));
    CHECK(stat_of(comm, ncclStatGpuMemSuspended) == 0);
    FAILS(ncclCommResume(comm), ncclInvalidUsage, "not suspended");

    OK(ncclAllReduce(a, a, n, ncclInt, ncclSum, comm, stream));
    CHECK(holds(a, n, 4, 4));
    if (driver) CUDA(cuGraphLaunch, executable, stream);
    if (driver) CHECK(holds(b, n, 8, 8));
    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    OK(ncclCommDestroy(comm));
}

static void windows_during_a_capture(void) {
    const int n = large / 4;
    ncclComm_t comm = join();
    ncclWindow_t window;
    int *data, *source = numbers(n, 1, 1);
    void *graph, *executable;
    /* This leaves a mapping to be released. */
    OK(ncclCommWindowRegister(comm, source, 4 * n, &window, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclMemAlloc((void **)&data, 4 * n));
    OK(ncclCommWindowRegister(comm, data, 4 * n, &window, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclCommWindowDeregister(comm, window));

    CUDA(cuStreamBeginCapture_v2, stream, 0);
    OK(ncclMemAlloc((void **)&data, 4 * n));
    OK(ncclCommWindowRegister(comm, data, 4 * n, &window, NCCL_WIN_COLL_SYMMETRIC));
    CUDA(cuMemcpyAsync, data, source, 4ull * n, stream);
    OK(ncclAllReduce(data, data, n, ncclInt, ncclSum, comm, stream));
    CUDA(cuStreamEndCapture, stream, &graph);
    CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0ull);
    CUDA(cuGraphLaunch, executable, stream);
    CHECK(holds(data, n, 2, 2));
    /* Only a real window takes a put. */
    meet();
    ncclResult_t put =
        ncclPutSignal(data + 4, 1, ncclInt, 1 - rank, window, 0, 0, 0, 0, comm, stream);
    if (!has_peer_access) return FAILS(put, ncclInvalidUsage, "a window that peers can address");
    OK(put);
    OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = 1 - rank}, comm, stream));
    CHECK(holds(data, 1, 10, 0));
    meet();
}

/* The second buffer may get the addresses of the first, whose pages a NIC must then not read. */
static void registered_sends(void) {
    ncclComm_t comm = join();
    int *received = allocate(4 * large);
    for (int round = 0; round < 2; round++) {
        int *data;
        void *handle;
        OK(ncclMemAlloc((void **)&data, 4 * large + 4));
        OK(ncclCommRegister(comm, data, 4 * large + 4, &handle));
        fill(data + round, large, rank + 10 * round, 1);
        OK(ncclGroupStart());
        OK(ncclSend(data + round, large, ncclInt, 1 - rank, comm, stream));
        OK(ncclRecv(received, large, ncclInt, 1 - rank, comm, stream));
        OK(ncclGroupEnd());
        CHECK(holds(received, large, 1 - rank + 10 * round, 1));
        OK(ncclCommDeregister(comm, handle));
        OK(ncclMemFree(data));
    }
    OK(ncclCommDestroy(comm));
}

/* A switch has room for only 128 windows. Each of these starts inside a page of its allocation. */
static void many_windows(void) {
    const int n = 1024, count = 130;
    ncclComm_t comm = join();
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.algSelection = "allreduce_nvls";
    for (int i = 0; i < count; i++) {
        int *data;
        ncclWindow_t window;
        OK(ncclMemAlloc((void **)&data, 8 * n));
        OK(ncclCommWindowRegister(comm, data += n, 4 * n, &window, NCCL_WIN_COLL_SYMMETRIC));
        if (i > 0 && i < count - 1) continue;
        OK(ncclAllReduceConfig(fill(data, n, rank, 1), data, n, ncclInt, ncclSum, comm, stream,
                               &config));
        CHECK(holds(data, n, SUM, ranks));
    }
}
