/* Programs that are written for NCCL. The argument names one. */
#include <pthread.h>
#include <stdint.h>

#include "harness.h"

#include "device_api.h"

/* 0 + 1 + ... over the ranks. */
#define SUM (ranks * (ranks - 1) / 2)

static void bad_arguments(void) {
    ncclComm_t comm = join(), other = comm;
    ncclUniqueId id = {{0}};
    int *data = numbers(8, 0, 1), count;
    long not_a_handle[8] = {0};

    FAILS(ncclGetVersion(NULL), ncclInvalidArgument, "version is null");
    FAILS(ncclGetUniqueId(NULL), ncclInvalidArgument, "uniqueId is null");
    FAILS(ncclCommInitRank(NULL, 1, id, 0), ncclInvalidArgument, "comm is null");
    FAILS(ncclCommInitRank(&other, 0, id, 0), ncclInvalidArgument, "ranks, not 0");
    FAILS(ncclCommInitRank(&other, 2, id, 2), ncclInvalidArgument, "the rank, 2, is not one");
    FAILS(ncclCommInitRank(&other, 2, id, 0), ncclInvalidArgument, "the id is not one of Hocket's");
    CHECK(other == NULL);
    ncclConfig_t unset = {0}, config = NCCL_CONFIG_INITIALIZER;
    FAILS(ncclCommSplit(comm, 0, 0, &other, &unset), ncclInvalidArgument,
          "NCCL_CONFIG_INITIALIZER");
    config.minCTAs = 8, config.maxCTAs = 4;
    FAILS(ncclCommSplit(comm, 0, 0, &other, &config), ncclInvalidArgument, "minCTAs is above");
    FAILS(ncclCommCount(NULL, &count), ncclInvalidArgument, "the communicator is null");
    FAILS(ncclCommCount((ncclComm_t)not_a_handle, &count), ncclInvalidArgument, "not Hocket's");
    FAILS(ncclCommCount(comm, NULL), ncclInvalidArgument, "count is null");

#define REFUSED(from, to, count, type, op, words) \
    FAILS(ncclAllReduce(from, to, count, type, op, comm, stream), ncclInvalidArgument, words)
    REFUSED(NULL, data, 1, ncclInt, ncclSum, "sendbuff is null");
    REFUSED(data, NULL, 1, ncclInt, ncclSum, "recvbuff is null");
    REFUSED((char *)data + 1, data, 1, ncclInt, ncclSum, "not aligned for i32");
    REFUSED(data, data, SIZE_MAX, ncclInt, ncclSum, "cannot have");
    REFUSED(data, data, 1, ncclNumTypes, ncclSum, "no data type 12");
    REFUSED(data, data, 1, -1, ncclSum, "no data type -1");
    REFUSED(data, data, 1, ncclInt, ncclNumOps, "no operator 5");
    REFUSED(data, data, 1, ncclInt, -1, "no operator -1");
    FAILS(ncclAllReduce(data, data + 1, 4, ncclInt, ncclSum, comm, stream), ncclInvalidUsage,
          "overlap");
    FAILS(ncclBcast(data, 1, ncclInt, ranks, comm, stream), ncclInvalidArgument, "the root, 2,");
    FAILS(ncclSend(data, 1, ncclInt, -1, comm, stream), ncclInvalidArgument, "the peer, -1,");
    FAILS(ncclRedOpDestroy(ncclSum, comm), ncclInvalidArgument, "was not made");
    FAILS(ncclMemFree(data), ncclInvalidArgument, "not from ncclMemAlloc");
    FAILS(ncclSignal(0, 1, 0, 0, comm, stream), ncclInvalidArgument, "sigIdx");
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
    FAILS(ncclDevCommCreate(comm, NULL, NULL), ncclInvalidArgument, "reqs or outDevComm is null");

    OK(ncclGroupStart());
    OK(ncclAllReduce(data, data, 8, ncclInt, ncclSum, comm, stream));
    CHECK(ncclRecv(NULL, 1, ncclInt, 0, comm, stream) == ncclInvalidArgument);
    FAILS(ncclGroupEnd(), ncclInvalidArgument, "recvbuff is null");
    CHECK(holds(data, 8, 0, 1));

    OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, stream));
    OK(pncclAllReduce(data, data, 8, ncclInt, ncclSum, comm, stream));
    CHECK(holds(data, 8, 0, 2) && changed(comm, ncclInProgress) == ncclSuccess);
    OK(ncclCommDestroy(NULL));
    OK(ncclCommDestroy(comm));
}

static void check_collectives(ncclComm_t comm, int *in, int *out, int n) {
    const int all = n * ranks, root = ranks - 1, own = n * rank;
    for (int in_place = 0; in_place < 2; in_place++) {
        int *whole = in_place ? in : out, *part = in_place ? in + own : out;
        OK(ncclAllReduce(fill(in, all, rank, 1), whole, all, ncclInt, ncclSum, comm, stream));
        CHECK(holds(whole, all, SUM, ranks));
        OK(ncclReduceScatter(fill(in, all, rank, 1), part, n, ncclInt, ncclMax, comm, stream));
        CHECK(holds(part, n, ranks - 1 + own, 1));
        OK(ncclAllGather(fill(part, n, own, 1), in, n, ncclInt, comm, stream));
        CHECK(holds(in, all, 0, 1));
        fill(in, all, rank + 5, 1);
        OK(ncclBroadcast(rank == root ? in : NULL, whole, all, ncclInt, root, comm, stream));
        CHECK(holds(whole, all, root + 5, 1));
        fill(in, all, rank + 7, 1);
        OK(ncclReduce(in, rank == root ? whole : NULL, all, ncclInt, ncclMin, root, comm, stream));
        CHECK(rank != root || holds(whole, all, 7, 1));
        OK(ncclGather(fill(part, n, own, 1), rank == root ? in : NULL, n, ncclInt, root, comm,
                      stream));
        CHECK(rank != root || holds(in, all, 0, 1));
        OK(ncclScatter(rank == root ? fill(in, all, 3, 1) : NULL, part, n, ncclInt, root, comm,
                       stream));
        CHECK(holds(part, n, own + 3, 1));
        OK(ncclAlltoAll(fill(in, all, 1000 * rank, 1), whole, n, ncclInt, comm, stream));
        for (int peer = 0; peer < ranks; peer++)
            CHECK(holds(whole + n * peer, n, 1000 * peer + own, 1));
    }
    OK(ncclBcast(fill(in, n, rank, 2), n, ncclInt, 1, comm, stream));
    CHECK(holds(in, n, 1, 2));
}

static void collectives(void) {
    ncclComm_t comm = join();
    int count, own;
    OK(ncclCommCount(comm, &count));
    OK(ncclCommUserRank(comm, &own));
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    properties.cftCountedSupport = true;
    OK(ncclCommQueryProperties(comm, &properties));
    CHECK(count == ranks && own == rank && properties.rank == rank && properties.nRanks == ranks);
    CHECK(properties.deviceApiSupport == (driver && has_peer_access) && !properties.cftCountedSupport);
    check_collectives(comm, numbers(3333, 0, 0), numbers(3333, 0, 0), 1111);
    OK(ncclCommFinalize(comm));
    OK(ncclCommDestroy(comm));
}

static void types_and_operators(void) {
    /* In each type, the bits of -1 or of the largest number, of 2, and of the larger of those. */
    const uint64_t cases[ncclNumTypes][4] = {
        [ncclInt8] = {1, 0xff, 2, 2},
        [ncclUint8] = {1, 0xff, 2, 0xff},
        [ncclInt32] = {4, 0xffffffff, 2, 2},
        [ncclUint32] = {4, 0xffffffff, 2, 0xffffffff},
        [ncclInt64] = {8, UINT64_MAX, 2, 2},
        [ncclUint64] = {8, UINT64_MAX, 2, UINT64_MAX},
        /* Of 1, of 2, and of their sum. */
        [ncclFloat16] = {2, 0x3c00, 0x4000, 0x4200},
        [ncclFloat32] = {4, 0x3f800000, 0x40000000, 0x40400000},
        [ncclFloat64] = {8, 0x3ff0000000000000, 0x4000000000000000, 0x4008000000000000},
        [ncclBfloat16] = {2, 0x3f80, 0x4000, 0x4040},
        [ncclFloat8e4m3] = {1, 0x38, 0x40, 0x44},
        [ncclFloat8e5m2] = {1, 0x3c, 0x40, 0x42},
    };
    ncclComm_t comm = join();
    int *data = numbers(2, 0, 0);
    for (int type = 0; type < ncclNumTypes; type++) {
        uint64_t found = 0;
        copy(data, &cases[type][1 + rank], 8);
        OK(ncclAllReduce(data, data, 1, type, type < ncclFloat16 ? ncclMax : ncclSum, comm,
                         stream));
        copy(&found, data, cases[type][0]);
        CHECK(found == cases[type][3]);
    }
    const int results[] = {
        [ncclSum] = 8, [ncclProd] = 15, [ncclMax] = 5, [ncclMin] = 3, [ncclAvg] = 4};
    for (int op = 0; op < ncclNumOps; op++) {
        OK(ncclAllReduce(fill(data, 1, 3 + 2 * rank, 0), data, 1, ncclInt, op, comm, stream));
        CHECK(holds(data, 1, results[op], 0));
    }

    ncclRedOp_t on_host, on_device;
    int factor = 10 + rank, *resident = numbers(2, 0, 0) + 1;
    OK(ncclRedOpCreatePreMulSum(&on_host, &factor, ncclInt, ncclScalarHostImmediate, comm));
    OK(ncclRedOpCreatePreMulSum(&on_device, resident, ncclInt, ncclScalarDevice, comm));
    factor = 0;
    fill(resident, 1, 100 + rank, 0);
    FAILS(ncclAllReduce(data, data, 1, ncclFloat, on_host, comm, stream), ncclInvalidUsage,
          "made for i32");
    OK(ncclGroupStart());
    OK(ncclAllReduce(fill(data, 2, 1, 1), data, 1, ncclInt, on_host, comm, stream));
    OK(ncclAllReduce(data + 1, data + 1, 1, ncclInt, on_device, comm, stream));
    OK(ncclRedOpDestroy(on_host, comm));
    OK(ncclGroupEnd());
    CHECK(holds(data, 2, 21, 402 - 21));
    FAILS(ncclAllReduce(data, data, 1, ncclInt, on_host, comm, stream), ncclInvalidArgument,
          "no operator");
}

static void call_configs(void) {
    ncclComm_t comm = join();
    int *data = numbers(1 << 16, 1, 0);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.algSelection = "RING", config.maxCTAs = 2, config.minCTAs = 2;
    OK(ncclAllReduceConfig(data, data, 1 << 16, ncclInt, ncclSum, comm, stream, &config));
    config.algSelection = "allreduce_swing", config.userProfilerTag = 7;
    OK(ncclAllReduceConfig(data, data, 1 << 16, ncclInt, ncclSum, comm, stream, &config));
    config.algSelection = "none_such";
    FAILS(ncclAllReduceConfig(data, data, 1, ncclInt, ncclSum, comm, stream, &config),
          ncclInvalidUsage, "no algorithm named `none_such`");
    config.forceAlgSelection = 0;
    OK(ncclAllReduceConfig(data, data, 1 << 16, ncclInt, ncclSum, comm, stream, &config));
    CHECK(holds(data, 1 << 16, 8, 0));

    ncclCollConfig_t no_kernel = NCCL_COLLCONFIG_INITIALIZER;
    no_kernel.CTAPolicy = NCCL_CTA_POLICY_ZERO;
    OK(ncclAllGatherConfig(fill(data + 9 * rank, 9, 9 * rank, 1), data, 9, ncclInt, comm, stream,
                           &no_kernel));
    CHECK(holds(data, 18, 0, 1));

    ncclSimInfo_t times[2] = {NCCL_SIM_INFO_INITIALIZER, NCCL_SIM_INFO_INITIALIZER};
    for (int i = 0; i < 2; i++) {
        OK(ncclGroupStart());
        OK(ncclAllReduce(data, data, i ? 60000 : 18, ncclInt, ncclSum, comm, stream));
        OK(ncclGroupSimulateEnd(&times[i]));
    }
    CHECK(0 < times[0].estimatedTime && times[0].estimatedTime < times[1].estimatedTime);
    CHECK(holds(data, 18, 0, 1));
}

static void one_allreduce(void) {
    ncclComm_t comm = join();
    int *data = numbers(large / 4, rank, 1);
    OK(ncclAllReduce(data, data, large / 4, ncclInt, ncclSum, comm, stream));
    CHECK(holds(data, large / 4, SUM, ranks));
    OK(ncclCommDestroy(comm));
}

static void transfers(void) {
    ncclComm_t comm = join();
    const int most = large / 20 * 2;
    int *in = numbers(most, rank, 1), *out = numbers(most * ranks, -1, 0),
        *sum = numbers(5, rank, 0);
    OK(ncclGroupStart());
    for (int peer = 0; peer < ranks; peer++) {
        OK(ncclGroupStart());
        OK(ncclSend(in, most / 2 * peer, ncclInt, peer, comm, stream));
        OK(ncclRecv(out + most * peer, most / 2 * rank, ncclInt, peer, comm, stream));
        OK(ncclGroupEnd());
    }
    OK(ncclAllReduce(sum, sum, 5, ncclInt, ncclSum, comm, stream));
    OK(ncclGroupEnd());
    for (int peer = 0; peer < ranks; peer++)
        CHECK(holds(out + most * peer, most / 2 * rank, peer, 1));
    CHECK(holds(sum, 5, SUM, 0));
    if (rank == 0) OK(ncclSend(in, 3, ncclInt, 2, comm, stream));
    if (rank == 2) OK(ncclRecv(sum, 3, ncclInt, 0, comm, stream));
    CHECK(rank != 2 || holds(sum, 3, 0, 1));
    OK(ncclCommDestroy(comm));
}

static void one_thread_for_all_ranks(void) {
    ncclComm_t comms[2][3];
    cudaStream_t streams[3];
    int *data[3];
    for (int i = 0; i < 3; i++) use_gpu(i), streams[i] = new_stream(), data[i] = numbers(99, 0, 0);
    ncclUniqueId id;
    OK(ncclCommInitAll(comms[0], 3, (int[]){0, 1 % gpus, 2 % gpus}));
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    for (int i = 0; i < 3; i++) use_gpu(i), OK(ncclCommInitRank(&comms[1][i], 3, id, i));
    OK(ncclGroupEnd());
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < 3; i++) fill(data[i], 99, i + round, 1);
        OK(ncclGroupStart());
        for (int i = 0; i < 3; i++)
            OK(ncclAllReduce(data[i], data[i], 99, ncclInt, ncclSum, comms[round % 2][i],
                             streams[i]));
        OK(ncclGroupEnd());
        for (int i = 0; i < 3; i++) finish(streams[i]);
        for (int i = 0; i < 3; i++) CHECK(holds(data[i], 99, 3 + 3 * round, 3));
    }
    for (int i = 0; i < 6; i++) OK(ncclCommDestroy(comms[i / 3][i % 3]));
}

static void non_blocking(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm, child;
    int *data = numbers(64, rank, 1);
    share_ids(3);
    /* Nobody else ever joins this one. */
    if (rank == 0) {
        CHECK(ncclCommInitRankConfig(&comm, 2, shared->ids[2], 0, &config) == ncclInProgress);
        FAILS(ncclBcast(data, 1, ncclInt, 0, comm, stream), ncclInvalidArgument, "ncclInProgress");
        OK(ncclCommAbort(comm));
    }
    /* Rank 1 does not start until rank 0 has come back. */
#define AHEAD(call) \
    if (rank == 1) meet(); \
    CHECK((call) == ncclInProgress); \
    if (rank == 0) meet(); \
    OK(changed(comm, ncclInProgress))
    AHEAD(ncclCommInitRankScalable(&comm, 2, rank, 2, shared->ids, &config));
    AHEAD(ncclAllReduce(data, data, 64, ncclInt, ncclSum, comm, stream));
    CHECK(holds(data, 64, 1, 2));
    AHEAD(ncclCommSplit(comm, 0, 0, &child, NULL));
    OK(changed(child, ncclInProgress));
    CHECK(ncclCommFinalize(child) == ncclInProgress);
    OK(changed(child, ncclInProgress));
    OK(ncclCommDestroy(child));
    OK(ncclCommDestroy(comm));
}

static void split(void) {
    ncclComm_t comm = join(), pair, backwards;
    int *data = numbers(2, rank + 1, 0), own;
    OK(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 9, 0, &pair, NULL));
    OK(ncclCommSplit(comm, 0, -rank, &backwards, NULL));
    OK(ncclCommDestroy(comm));
    OK(ncclCommUserRank(backwards, &own));
    CHECK((pair == NULL) == (rank == 1) && own == ranks - 1 - rank);
    if (pair) OK(ncclAllReduce(data, data, 1, ncclInt, ncclSum, pair, stream));
    OK(ncclBcast(data + 1, 1, ncclInt, 0, backwards, stream));
    CHECK(holds(data, 1, pair ? 4 : 2, 0) && holds(data + 1, 1, 3, 0));
}

static void shrink_after_a_death(void) {
    ncclComm_t comm = join(), survivors;
    int *data = numbers(8, 1, 0);
    OK(ncclAllReduce(data, data, 8, ncclInt, ncclSum, comm, stream));
    CHECK(holds(data, 8, 3, 0));
    meet();
    if (rank == 1) usleep(100000), _exit(0);
    ncclAllReduce(data, data, 8, ncclInt, ncclSum, comm, stream);
    FAILS(changed(comm, ncclSuccess), ncclRemoteError, "rank 1");
    OK(ncclCommShrink(comm, (int[]){1}, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
    OK(ncclCommAbort(comm));
    OK(ncclAllReduce(fill(data, 8, rank, 1), data, 8, ncclInt, ncclSum, survivors, stream));
    CHECK(holds(data, 8, 2, 2));
    OK(ncclCommDestroy(survivors));
}

/* Rank 1 coordinates, and rank 2 is new. */
static void grow(void) {
    ncclComm_t old, comm;
    ncclUniqueId *id = &shared->ids[1];
    int *data = numbers(8, rank, 1);
    share_ids(1);
    if (rank < 2) {
        OK(ncclCommInitRank(&old, 2, shared->ids[0], rank));
        FAILS(ncclCommGrow(old, 2, NULL, -1, &comm, NULL), ncclInvalidArgument, "cannot grow to 2");
        FAILS(ncclCommGrow(old, 3, NULL, rank, &comm, NULL), ncclInvalidArgument, "gives -1");
        FAILS(ncclCommGrow(old, 3, NULL, -1, &comm, NULL), ncclInvalidUsage, "one uniqueId");
    }
    if (rank == 1) OK(ncclCommGetUniqueId(old, id));
    meet();
    if (rank == 2) FAILS(ncclCommGrow(NULL, 3, NULL, 2, &comm, NULL), ncclInvalidArgument, "uniqueId");
    OK(ncclCommGrow(rank < 2 ? old : NULL, 3, rank > 0 ? id : NULL, rank < 2 ? -1 : 2, &comm, NULL));
    if (rank < 2) OK(ncclCommDestroy(old));
    OK(ncclBcast(data, 8, ncclInt, 1, comm, stream));
    OK(ncclAllReduce(data, data, 8, ncclInt, ncclSum, comm, stream));
    CHECK(holds(data, 8, 3, 3));
    OK(ncclCommDestroy(comm));
}

static void *revoke_soon(void *comm) {
    usleep(300000);
    OK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    return NULL;
}

/* Rank 2 never makes the second call. */
static void revoke_and_go_on(void) {
    ncclComm_t comm = join(), parts[2];
    int *data = numbers(8, 1, 0);
    pthread_t thread;
    OK(ncclAllReduce(data, data, 8, ncclInt, ncclSum, comm, stream));
    finish(stream);
    FAILS(ncclCommRevoke(comm, 1), ncclInvalidArgument, "revokeFlags");
    meet();
    pthread_create(&thread, NULL, revoke_soon, comm);
    if (rank < 2) ncclAllReduce(data, data, 8, ncclInt, ncclSum, comm, stream);
    pthread_join(thread, NULL);
    finish(stream);
    OK(changed(comm, ncclInProgress));
    FAILS(ncclBcast(data, 1, ncclInt, 0, comm, stream), ncclInvalidUsage, "revoked");
    FAILS(ncclSend(data, 1, ncclInt, 0, comm, stream), ncclInvalidUsage, "revoked");
    FAILS(ncclCommFinalize(comm), ncclInvalidUsage, "revoked");
    OK(ncclCommSplit(comm, rank == 2, 0, &parts[0], NULL));
    if (rank < 2) OK(ncclCommShrink(comm, (int[]){2}, 1, &parts[1], NULL, NCCL_SHRINK_DEFAULT));
    OK(ncclCommDestroy(comm));
    for (int i = 0; i < 2 && rank < 2; i++) {
        OK(ncclAllReduce(fill(data, 8, rank, 1), data, 8, ncclInt, ncclSum, parts[i], stream));
        CHECK(holds(data, 8, 1, 2));
    }
}

static void *abort_soon(void *comm) {
    usleep(300000);
    OK(ncclCommAbort(comm));
    return NULL;
}

static void abort_from_another_thread(void) {
    ncclComm_t comm = join();
    int *data = numbers(8, 1, 0);
    OK(ncclAllReduce(data, data, 8, ncclInt, ncclSum, comm, stream));
    finish(stream);
    meet();
    if (rank == 0) {
        pthread_t thread;
        pthread_create(&thread, NULL, abort_soon, comm);
        /* The CPU runs a call on this thread, and a GPU only queues it. */
        ncclResult_t result = ncclAllReduce(data, data, 8, ncclInt, ncclSum, comm, stream);
        CHECK(result == (driver ? ncclSuccess : ncclRemoteError));
        finish(stream);
        pthread_join(thread, NULL);
    }
    meet();
    usleep(200000);
    if (rank == 1)
        FAILS(ncclBcast(data, 1, ncclInt, 0, comm, stream), ncclRemoteError, "rank 0 aborted");
}

static void ranks_that_finish_first_fail_nobody(void) {
    ncclComm_t comm = join();
    int *data = numbers(8, rank, 0);
    if (rank == 0) return;
    if (rank == 1) return OK(ncclCommAbort(comm));
    usleep(500000);
    OK((rank == 2 ? ncclRecv(data, 8, ncclInt, 3, comm, stream)
                  : ncclSend(data, 8, ncclInt, 2, comm, stream)));
    CHECK(holds(data, 8, 3, 0) && changed(comm, ncclInProgress) == ncclSuccess);
}

static void windows(void) {
    const int n = large / 4, bytes = 4 * n * ranks;
    ncclComm_t comm = join();
    ncclWindow_t handles[2];
    int *in, *out;
    void *registration, *start;
    OK(ncclMemAlloc((void **)&in, bytes));
    OK(ncclMemAlloc((void **)&out, bytes));
    OK(ncclCommRegister(comm, in, bytes, &registration));
    OK(ncclGroupStart());
    OK(ncclCommWindowRegister(comm, in, bytes, &handles[0], NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclCommWindowRegister(comm, out, bytes, &handles[1], NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclGroupEnd());
    OK(ncclWinGetUserPtr(comm, handles[1], &start));
    CHECK(start == out);
    check_collectives(comm, in + 4, out + 4, n - 4);

    ncclWaitSignalDesc_t wait = {.opCnt = 2, .peer = 1 - rank};
    fill(in, n, 7 * rank, 1);
    meet();
    if (driver && has_peer_access) {
        FAILS(ncclPutSignal(in, n, ncclInt, 0, handles[1], bytes, 0, 0, 0, comm, stream),
              ncclInvalidArgument, "do not fit");
        delay(stream);
        OK(ncclGroupStart());
        OK(ncclWaitSignal(1, &wait, comm, stream));
        OK(ncclSignal(1 - rank, 0, 0, 0, comm, stream));
        OK(ncclPutSignal(in, n, ncclInt, 1 - rank, handles[1], 8, 0, 0, 0, comm, stream));
        OK(ncclGroupEnd());
        CHECK(holds(out + 2, n, 7 * (1 - rank), 1));
    }
    meet();
    for (int i = 0; i < 2; i++) OK(ncclCommWindowDeregister(comm, handles[i]));
    FAILS(ncclCommWindowDeregister(comm, handles[0]), ncclInvalidArgument, "not one of");
    OK(ncclCommDeregister(comm, registration));
    OK(ncclMemFree(in));
    OK(ncclMemFree(out));
    /* This signal never comes. */
    if (driver) OK(ncclWaitSignal(1, &wait, comm, stream));
    meet();
    OK(ncclCommAbort(comm));
    finish(stream);
}

/* Each step overwrites what the one before it reads, so any other order gives another result. */
static void streams(void) {
    ncclComm_t comm = join(), other;
    cudaStream_t first = new_stream(), second = new_stream();
    int *a = numbers(999, 1, 0), *b = numbers(999, 0, 0);
    OK(ncclCommSplit(comm, 0, 0, &other, NULL));
    OK(ncclAllReduce(b, b, 999, ncclInt, ncclSum, comm, NULL));
    OK(ncclAllReduce(b, b, 999, ncclInt, ncclSum, other, NULL));
    finish(NULL);

    delay(first);
    OK(ncclAllReduce(a, b, 999, ncclInt, ncclSum, comm, first));
    OK(ncclAllReduce(b, a, 999, ncclInt, ncclSum, comm, second));
    finish(second);
    CHECK(holds(a, 999, 4, 0));

    delay(second);
    CUDA(cuMemsetD32Async, b, 5, (size_t)999, second);
    OK(ncclGroupStart());
    OK(ncclAllReduce(a, a, 999, ncclInt, ncclSum, comm, first));
    OK(ncclAllReduce(b, b, 999, ncclInt, ncclSum, comm, second));
    OK(ncclGroupEnd());
    finish(second);
    CHECK(holds(a, 999, 8, 0) && holds(b, 999, 10, 0));

    /* The ranks call two communicators in opposite orders. */
    for (int i = 0; i < 2; i++) {
        int *data = i == rank ? a : b;
        OK(ncclAllReduce(data, data, 999, ncclInt, ncclSum, i == rank ? comm : other,
                         i ? second : first));
    }
    finish(first), finish(second);
    CHECK(holds(a, 999, 16, 0) && holds(b, 999, 20, 0));
}

/* As in a pipeline, where PyTorch makes a communicator for each pair when it is first needed. */
static void a_pending_receive_stalls_nothing(void) {
    ncclComm_t comm = join(), other;
    cudaStream_t waiting = new_stream();
    int *in = numbers(large, rank, 1), *out = numbers(large, 0, 0);
    if (rank == 0) OK(ncclRecv(out, large, ncclInt, 1, comm, waiting));
    meet();
    other = join();
    /* Nor does it stall new kinds of call, even once their kernels have been compiled. */
    int *sum = NULL;
    OK(ncclMemAlloc((void **)&sum, 4096));
    for (int round = 0; round < 20; round++, usleep(100000)) {
        OK(ncclAllReduce(in, sum, 1024, ncclInt, round % 2 ? ncclMax : ncclSum, other, stream));
        finish(stream);
    }
    OK(ncclMemFree(sum));
    if (rank == 0) OK(ncclSend(in, large, ncclInt, 1, other, stream));
    if (rank == 1) OK(ncclRecv(out, large, ncclInt, 0, other, stream));
    if (rank == 1) OK(ncclSend(out, large, ncclInt, 0, comm, stream));
    finish(waiting);
    CHECK(holds(out, large, 0, 1));
}

/* The receive is posted before either communicator has made any call. */
static void an_early_receive(void) {
    ncclComm_t comm = join(), other;
    cudaStream_t waiting = new_stream();
    int *sum = numbers(999, 1, 0), *message = numbers(999, rank, 1);
    OK(ncclCommSplit(comm, 0, 0, &other, NULL));
    if (rank == 0) OK(ncclRecv(message, 999, ncclInt, 1, comm, waiting));
    meet();
    OK(ncclAllReduce(sum, sum, 999, ncclInt, ncclSum, other, stream));
    CHECK(holds(sum, 999, ranks, 0));
    if (rank == 1) OK(ncclSend(message, 999, ncclInt, 0, comm, waiting));
    finish(waiting);
    CHECK(holds(message, 999, 1, 1));
}

/* Each rank queues many calls of one communicator, and only then those of the other. */
static void opposite_orders(void) {
    ncclComm_t comms[2] = {join()};
    cudaStream_t streams[2] = {new_stream(), new_stream()};
    int *data[2] = {numbers(large / 8, 1, 0), numbers(large / 8, 3, 0)};
    OK(ncclCommSplit(comms[0], 0, 0, &comms[1], NULL));
    for (int turn = 0; turn < 2; turn++) {
        const int i = (rank + turn) % 2;
        for (int call = 0; call < 6; call++)
            OK(ncclAllReduce(data[i], data[i], large / 8, ncclInt, ncclSum, comms[i], streams[i]));
    }
    finish(streams[0]), finish(streams[1]);
    CHECK(holds(data[0], large / 8, 64, 0) && holds(data[1], large / 8, 192, 0));
}

/* Each word holds 30000 twice in f16. The sum of four overflows, and the average must not. */
static void a_half_precision_average(void) {
    const int n = large / 16, word = 0x77537753;
    ncclComm_t comm = join();
    ncclWindow_t window;
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.algSelection = "allreduce_nvls";
    int *plain = allocate(4 * n), *registered;
    OK(ncclMemAlloc((void **)&registered, 4 * n));
    OK(ncclCommWindowRegister(comm, registered, 4 * n, &window, NCCL_WIN_COLL_SYMMETRIC));
    for (int round = 0; round < 4; round++) {
        int *data = fill(round % 2 ? plain : registered, n, word, 0);
        OK(ncclAllReduceConfig(data, data, 2 * n, ncclHalf, ncclAvg, comm, stream, &config));
        CHECK(holds(data, n, word, 0));
    }
}

static void graphs(void) {
    ncclComm_t comm = join();
    cudaStream_t first = new_stream(), second = new_stream();
    int *a = numbers(999, 0, 0), *b = numbers(999, 0, 0), *factor = numbers(1, 0, 0);
    void *fork, *graph, *executable;
    ncclRedOp_t scaled;
    OK(ncclRedOpCreatePreMulSum(&scaled, factor, ncclInt, ncclScalarDevice, comm));
    CUDA(cuEventCreate, &fork, 2);

    /* Nothing has been compiled yet, and this mode of capture forbids the most. */
    CUDA(cuStreamBeginCapture_v2, first, 0);
    CUDA(cuEventRecord, fork, first);
    CUDA(cuStreamWaitEvent, second, fork, 0);
    delay(first);
    OK(ncclAllReduce(a, b, 999, ncclInt, ncclSum, comm, first));
    OK(ncclAllReduce(b, a, 999, ncclInt, scaled, comm, second));
    OK(ncclGroupStart());
    OK(ncclSend(a, 999, ncclInt, 1 - rank, comm, first));
    OK(ncclRecv(b, 999, ncclInt, 1 - rank, comm, first));
    OK(ncclGroupEnd());
    CUDA(cuEventRecord, fork, second);
    CUDA(cuStreamWaitEvent, first, fork, 0);
    CUDA(cuStreamEndCapture, first, &graph);
    CUDA(cuGraphInstantiateWithFlags, &executable, graph, 0ull);

    for (int round = 1; round < 4; round++) {
        fill(a, 999, 1, 1), fill(factor, 1, round, 0);
        delay(second), delay(second);
        OK(ncclAllReduce(a, a, 999, ncclInt, ncclSum, comm, second));
        CUDA(cuGraphLaunch, executable, first);
        OK(ncclAllReduce(b, b, 999, ncclInt, ncclSum, comm, second));
        finish(second);
        CHECK(holds(b, 999, 16 * round, 16 * round));
    }
    OK(ncclCommDestroy(comm));
}

#include "device.h"
#include "memory.h"
#include "settings.h"

int main(int count, char **arguments) {
#define SCENARIO(name, ranks) \
    if (strcmp(arguments[1], #name) == 0) return launch(ranks, name)
    setvbuf(stdout, NULL, _IOLBF, 0);
    SCENARIO(bad_arguments, 2);
    SCENARIO(collectives, 3);
    SCENARIO(types_and_operators, 2);
    SCENARIO(call_configs, 2);
    SCENARIO(one_allreduce, 4);
    SCENARIO(each_function, 2);
    SCENARIO(invariant_bits, 4);
    SCENARIO(selections, 2);
    SCENARIO(windows_at_unequal_offsets, 2);
    SCENARIO(late_variables, 1);
    SCENARIO(two_communicators, 4);
    SCENARIO(listens_on_ipv6, 2);
    SCENARIO(transfers, 3);
    SCENARIO(one_thread_for_all_ranks, 1);
    SCENARIO(non_blocking, 2);
    SCENARIO(split, 3);
    SCENARIO(shrink_after_a_death, 3);
    SCENARIO(grow, 3);
    SCENARIO(revoke_and_go_on, 3);
    SCENARIO(abort_from_another_thread, 2);
    SCENARIO(ranks_that_finish_first_fail_nobody, 4);
    SCENARIO(windows, 2);
    SCENARIO(streams, 2);
    SCENARIO(a_pending_receive_stalls_nothing, 2);
    SCENARIO(an_early_receive, 2);
    SCENARIO(opposite_orders, 2);
    SCENARIO(a_half_precision_average, 4);
    SCENARIO(graphs, 2);
    SCENARIO(many_windows, 3);
    SCENARIO(registered_sends, 2);
    SCENARIO(suspension, 2);
    SCENARIO(windows_during_a_capture, 2);
    SCENARIO(device_windows, 3);
    SCENARIO(device_proxy, 3);
    SCENARIO(device_kernels, 3);
    SCENARIO(one_sided_calls_in_graphs, 2);
    return 2;
}
