/* Times groups of collectives through NCCL's interface, with whichever library the loader finds.
 *
 *     nccl-groups RANKS
 *
 * The ranks are threads that share GPU 0. A figure is the microseconds for one group: the median of
 * 7 replays of 10 groups, each the shortest among the ranks. Sizes are those of a call's larger buffer,
 * and mixed sizes go round the powers of two from 256 bytes to 256 KiB. Every element is checked. */
#include <cuda_runtime.h>
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call) \
    if ((call) != 0) fprintf(stderr, "%s failed. %s\n", #call, ncclGetLastError(NULL)), exit(1)

enum { MAX_RANKS = 8, GROUPS = 10, REPLAYS = 7, ELEMENTS = 128 * 16384, MIXED = 0 };
enum Collective { ALLREDUCE, ALLGATHER, REDUCE_SCATTER };

struct Case {
    enum Collective collective;
    int calls;
    size_t bytes;
};

struct Rank {
    int number;
    ncclComm_t comm;
    cudaStream_t stream;
    float *input, *output, *host;
};

static int ranks;
static ncclUniqueId id;
static pthread_barrier_t barrier;
static float times[REPLAYS][MAX_RANKS];

static void meet(void) { pthread_barrier_wait(&barrier); }

static size_t elements_of(struct Case it, int call) {
    return (it.bytes == MIXED ? 256u << (call * 7 % 11) : it.bytes) / sizeof(float);
}

static void group(struct Rank *rank, struct Case it) {
    float *from = rank->input, *to = rank->output;
    CHECK(ncclGroupStart());
    for (int call = 0; call < it.calls; call++) {
        const size_t all = elements_of(it, call), part = all / ranks;
        if (it.collective == ALLREDUCE) {
            CHECK(ncclAllReduce(from, to, all, ncclFloat, ncclSum, rank->comm, rank->stream));
        } else if (it.collective == ALLGATHER) {
            CHECK(ncclAllGather(from, to, part, ncclFloat, rank->comm, rank->stream));
        } else {
            CHECK(ncclReduceScatter(from, to, part, ncclFloat, ncclSum, rank->comm, rank->stream));
        }
        from += all, to += all;
    }
    CHECK(ncclGroupEnd());
}

static float input_of(int rank, size_t index) { return index % 1021 + rank; }

static void check(struct Rank *rank, struct Case it) {
    const size_t bytes = ELEMENTS * sizeof(float);
    CHECK(cudaMemcpyAsync(rank->host, rank->output, bytes, cudaMemcpyDefault, rank->stream));
    CHECK(cudaMemsetAsync(rank->output, 0, bytes, rank->stream));
    CHECK(cudaStreamSynchronize(rank->stream));
    size_t start = 0;
    for (int call = 0; call < it.calls; start += elements_of(it, call++)) {
        const size_t all = elements_of(it, call), part = all / ranks;
        const size_t skipped = it.collective == REDUCE_SCATTER ? rank->number * part : 0;
        for (size_t at = 0; at < (it.collective == REDUCE_SCATTER ? part : all); at++) {
            const float sum = ranks * input_of(0, start + skipped + at) + ranks * (ranks - 1) / 2;
            const float gathered = input_of(at / part, start + at % part);
            CHECK(rank->host[start + at] != (it.collective == ALLGATHER ? gathered : sum));
        }
    }
}

static int compare(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

/* Replays `graph`, or makes the calls if it is null. */
static float measure(struct Rank *rank, struct Case it, cudaGraphExec_t graph) {
    cudaEvent_t start, end;
    CHECK(cudaEventCreate(&start) || cudaEventCreate(&end));
    for (int replay = 0; replay < REPLAYS; replay++) {
        meet();
        CHECK(cudaEventRecord(start, rank->stream));
        CHECK(graph && cudaGraphLaunch(graph, rank->stream));
        for (int index = 0; !graph && index < GROUPS; index++) group(rank, it);
        CHECK(cudaEventRecord(end, rank->stream) || cudaEventSynchronize(end));
        CHECK(cudaEventElapsedTime(&times[replay][rank->number], start, end));
    }
    check(rank, it);
    meet();
    float shortest[REPLAYS];
    for (int replay = 0; replay < REPLAYS; replay++) {
        shortest[replay] = times[replay][0];
        for (int other = 1; other < ranks; other++) {
            if (times[replay][other] < shortest[replay]) shortest[replay] = times[replay][other];
        }
    }
    qsort(shortest, REPLAYS, sizeof *shortest, compare);
    return 1000 * shortest[REPLAYS / 2] / GROUPS;
}

static void run_case(struct Rank *rank, struct Case it) {
    static const char *const names[] = {"allreduce", "allgather", "reduce_scatter"};
    group(rank, it);
    check(rank, it);
    meet();
    cudaGraph_t captured;
    cudaGraphExec_t graph;
    CHECK(cudaStreamBeginCapture(rank->stream, cudaStreamCaptureModeThreadLocal));
    for (int index = 0; index < GROUPS; index++) group(rank, it);
    CHECK(cudaStreamEndCapture(rank->stream, &captured));
    CHECK(cudaGraphInstantiate(&graph, captured, 0) || cudaGraphUpload(graph, rank->stream));
    const float in_graph = measure(rank, it, graph), eager = measure(rank, it, NULL);
    if (rank->number > 0) return;
    printf("%d ranks, %s, %d x ", ranks, names[it.collective], it.calls);
    it.bytes == MIXED ? printf("mixed") : printf("%zu KiB", it.bytes >> 10);
    printf(": graph %.1f eager %.1f\n", in_graph, eager);
    fflush(stdout);
}

static void *run_rank(void *argument) {
    struct Rank *rank = argument;
    const size_t bytes = ELEMENTS * sizeof(float), sizes[] = {1 << 10, 64 << 10, MIXED};
    CHECK(cudaStreamCreateWithFlags(&rank->stream, cudaStreamNonBlocking));
    CHECK(cudaMalloc((void **)&rank->input, bytes) || cudaMalloc((void **)&rank->output, bytes));
    CHECK(cudaMallocHost((void **)&rank->host, bytes));
    for (size_t at = 0; at < ELEMENTS; at++) rank->host[at] = input_of(rank->number, at);
    CHECK(cudaMemcpy(rank->input, rank->host, bytes, cudaMemcpyDefault));
    CHECK(ncclCommInitRank(&rank->comm, ranks, id, rank->number));
    meet();
    for (enum Collective collective = ALLREDUCE; collective <= REDUCE_SCATTER; collective++) {
        for (int calls = 16; calls <= 128; calls *= 8) {
            for (int size = 0; size < 3; size++) {
                run_case(rank, (struct Case){collective, calls, sizes[size]});
            }
        }
    }
    return NULL;
}

int main(int count, char **words) {
    ranks = count == 2 ? atoi(words[1]) : 0;
    if (ranks != 2 && ranks != 4 && ranks != 8) return fputs("usage: nccl-groups 2|4|8\n", stderr), 2;
    struct Rank all[MAX_RANKS];
    pthread_t threads[MAX_RANKS];
    CHECK(ncclGetUniqueId(&id) || pthread_barrier_init(&barrier, NULL, ranks));
    for (int rank = 0; rank < ranks; rank++) {
        all[rank].number = rank;
        CHECK(pthread_create(&threads[rank], NULL, run_rank, &all[rank]));
    }
    for (int rank = 0; rank < ranks; rank++) pthread_join(threads[rank], NULL);
    return 0;
}
