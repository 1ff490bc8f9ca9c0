/* Ranks as processes, and their memory and streams: a GPU's if ON_GPU is set, or else the host's.
 * The ranks take the GPUs in turn. On a virtual machine, they first take its HOSTS in turn.
 */
#include <dlfcn.h>
#include <nccl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static int rank, ranks, gpus = 1, has_peer_access = 1;
/* The number of elements in a large buffer. A virtual machine is slow, so it gets fewer. */
static int large = 1 << 20;
static void *driver;
static cudaStream_t stream;
static struct {
    ncclUniqueId ids[4];
    _Atomic int arrived[16];
} *shared;

#define CHECK(condition) \
    ((condition) ? (void)0 \
                 : (printf("rank %d, line %d: not %s\nlast error: %s\n", rank, __LINE__, \
                           #condition, ncclGetLastError(NULL)), \
                    exit(1)))
#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))
/* Every argument is a pointer or an integer, and those that are 64 bits wide are typed so. */
#define CUDA(name, ...) CHECK(((int (*)())dlsym(driver, #name))(__VA_ARGS__) == 0)

static void use_gpu(int index) {
    void *context;
    if (!driver) return;
    CUDA(cuDevicePrimaryCtxRetain, &context, index % gpus);
    CUDA(cuCtxSetCurrent, context);
}

static void meet(void) {
    static int meetings;
    _Atomic int *arrived = &shared->arrived[meetings++];
    for (++*arrived; *arrived < ranks;) usleep(100);
}

static cudaStream_t new_stream(void) {
    cudaStream_t made = NULL;
    if (driver) CUDA(cuStreamCreate, &made, 1);
    return made;
}

static void finish(cudaStream_t which) {
    if (driver) CUDA(cuStreamSynchronize, which);
}

static void *allocate(size_t bytes) {
    void *memory = NULL;
    if (!driver) return malloc(bytes);
    CUDA(cuMemAlloc_v2, &memory, bytes);
    return memory;
}

static void copy(void *to, const void *from, size_t bytes) {
    if (!driver) return (void)memcpy(to, from, bytes);
    CUDA(cuMemcpyAsync, to, from, bytes, stream);
    finish(stream);
}

/* Element i becomes first + step * i. */
static int *fill(int *memory, size_t count, int first, int step) {
    int *own = malloc(4 * count);
    for (size_t i = 0; i < count; i++) own[i] = first + step * (int)i;
    copy(memory, own, 4 * count);
    free(own);
    return memory;
}

static int *numbers(size_t count, int first, int step) {
    return fill(allocate(4 * count), count, first, step);
}

static bool holds(const int *memory, size_t count, int first, int step) {
    int *own = malloc(4 * count);
    size_t right = 0;
    copy(own, memory, 4 * count);
    while (right < count && own[right] == first + step * (int)right) right++;
    if (right < count) printf("element %zu of %zu is %d\n", right, count, own[right]);
    free(own);
    return right == count;
}

static void launch_kernel(void *kernel, unsigned blocks, unsigned threads, void **arguments) {
    struct {
        unsigned grid[3], block[3], shared_bytes;
        cudaStream_t stream;
        void *attributes;
        unsigned attribute_count;
    } config = {{blocks, 1, 1}, {threads, 1, 1}, .stream = stream};
    CUDA(cuLaunchKernelEx, &config, kernel, arguments, NULL);
}

static void doze(void *unused) {
    usleep(50000);
}

/* Holds up what is next put on a stream. */
static void delay(cudaStream_t which) {
    CUDA(cuLaunchHostFunc, which, doze, NULL);
}

/* The state of a communicator, once it is no longer `from`. */
static ncclResult_t changed(ncclComm_t comm, ncclResult_t from) {
    ncclResult_t state = from;
    for (; state == from; usleep(100)) OK(ncclCommGetAsyncError(comm, &state));
    return state;
}

static void share_ids(int count) {
    for (int i = 0; i < count && rank == ranks - 1; i++) OK(ncclGetUniqueId(&shared->ids[i]));
    meet();
}

static ncclComm_t join(void) {
    ncclComm_t comm;
    share_ids(1);
    OK(ncclCommInitRank(&comm, ranks, shared->ids[0], rank));
    return comm;
}

static int launch(int count, void (*scenario)(void)) {
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t children[count];
    for (ranks = count, rank = 0; rank < ranks; rank++) {
        if ((children[rank] = fork()) != 0) continue;
        alarm(120);
        if (getenv("ON_GPU")) {
            const int hosts = getenv("HOSTS") ? atoi(getenv("HOSTS")) : 1;
            if (getenv("HOSTS")) {
                setenv("HOCKET_VIRTUAL_HOST", (char[]){'0' + rank % hosts, 0}, 1);
                large = 1 << 15;
            }
            if (getenv("OWN_GPU_ONLY")) setenv("CUDA_VISIBLE_DEVICES", (char[]){'0' + rank, 0}, 1);
            CHECK((driver = dlopen("libcuda.so.1", RTLD_NOW)));
            CUDA(cuInit, 0);
            CUDA(cuDeviceGetCount, &gpus);
            if (gpus > 1) CUDA(cuDeviceCanAccessPeer, &has_peer_access, 0, 1);
            use_gpu(rank / hosts);
        }
        stream = new_stream();
        scenario();
        exit(0);
    }
    for (int left = count, status; left > 0; left--) {
        pid_t ended = wait(&status);
        for (int i = 0; i < count; i++) {
            if (children[i] == ended) children[i] = 0;
            if (children[i] != 0 && status != 0) kill(children[i], SIGKILL);
        }
        if (status != 0) return printf("a rank ended with status %#x\n", status), 1;
    }
    return 0;
}
