// A matrix product whose reduce-scatter overlaps it, as in a row-parallel linear layer. Each rank
// multiplies its own A (M x K) and B (K x N), and ends up with its rows of the sum of all products.
//
//     hocket compile reduce_scatter_direct --ranks 4 --dtype bf16 --emit device -o scatter.ptx
//     nvcc -arch=native -dc -maxrregcount=128 -I. matmul.cu scatter.ptx
//     nvcc -arch=native matmul.o scatter.o -lhocket_nccl -o matmul
//     ./matmul RANKS BLOCKS M N K
//
// It also times the same product followed by ncclReduceScatter: Hocket's, and that of the library
// which HOCKET_NCCL names. The ranks are processes, which take the GPUs in turn.
#include <cuda_bf16.h>
#include <cuda_pipeline.h>
#include <dlfcn.h>
#include <mma.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "scatter.h"

using bf16 = __nv_bfloat16;
namespace wmma = nvcuda::wmma;

// A block computes a square of SIDE x SIDE elements at a time, and a slice holds a few squares.
constexpr int SIDE = 128, SQUARE = SIDE * SIDE, DEPTH = 32, THREADS = 256, PADDING = 8;
constexpr int SLICE = 2 * SQUARE;

struct Problem {
    const bf16 *a, *b;
    int ranks, m, n, k;
};

// Writes the square of the product that starts at this row and column.
__device__ void multiply(const Problem &problem, int row, int column, bf16 *out, int pitch) {
    __shared__ __align__(128) bf16 a[2][SIDE][DEPTH + PADDING], b[2][DEPTH][SIDE + PADDING];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, top = warp / 4 * 64,
              left = warp % 4 * 32;
    const auto fetch = [&](int side, int k) {
        for (int at = 8 * threadIdx.x; at < SIDE * DEPTH; at += 8 * THREADS) {
            const bf16 *from_a = problem.a + size_t(row + at / DEPTH) * problem.k + k + at % DEPTH;
            const bf16 *from_b = problem.b + size_t(k + at / SIDE) * problem.n + column + at % SIDE;
            __pipeline_memcpy_async(&a[side][at / DEPTH][at % DEPTH], from_a, 16);
            __pipeline_memcpy_async(&b[side][at / SIDE][at % SIDE], from_b, 16);
        }
        __pipeline_commit();
    };
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[4][2];
    for (auto &pair : sums)
        for (auto &sum : pair) wmma::fill_fragment(sum, 0);
    __syncthreads();
    fetch(0, 0);
    for (int k = 0, side = 0; k < problem.k; k += DEPTH, side ^= 1) {
        __pipeline_wait_prior(0);
        __syncthreads();
        if (k + DEPTH < problem.k) fetch(side ^ 1, k + DEPTH);
#pragma unroll
        for (int step = 0; step < DEPTH; step += 16) {
            wmma::fragment<wmma::matrix_a, 16, 16, 16, bf16, wmma::row_major> rows;
            wmma::fragment<wmma::matrix_b, 16, 16, 16, bf16, wmma::row_major> columns[2];
            for (int j = 0; j < 2; j++)
                wmma::load_matrix_sync(columns[j], &b[side][step][left + 16 * j], SIDE + PADDING);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                wmma::load_matrix_sync(rows, &a[side][top + 16 * i][step], DEPTH + PADDING);
                for (int j = 0; j < 2; j++)
                    wmma::mma_sync(sums[i][j], rows, columns[j], sums[i][j]);
            }
        }
    }
    __syncthreads();
    float *staged = reinterpret_cast<float *>(a) + 256 * warp;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        wmma::store_matrix_sync(staged, sums[i / 2][i % 2], 16, wmma::mem_row_major);
        __syncwarp();
        __align__(16) bf16 rounded[8];
        for (int j = 0; j < 8; j++) rounded[j] = staged[8 * lane + j];
        bf16 *to =
            out + size_t(top + i / 2 * 16 + lane / 2) * pitch + left + i % 2 * 16 + lane % 2 * 8;
        *reinterpret_cast<uint4 *>(to) = *reinterpret_cast<uint4 *>(rounded);
        __syncwarp();
    }
}

__global__ void __launch_bounds__(THREADS, 2) product(const Problem problem, bf16 *partial) {
    const int across = problem.n / SIDE;
    for (int square = blockIdx.x; square < problem.m / SIDE * across; square += gridDim.x) {
        const int row = square / across * SIDE, column = square % across * SIDE;
        multiply(problem, row, column, partial + size_t(row) * problem.n + column, problem.n);
    }
}

// Copies one square into a matrix. All loads come first, so that they are in flight together.
__device__ void place(const bf16 *square, bf16 *corner, int pitch) {
    uint4 held[SQUARE / 8 / THREADS];
    for (int i = 0, at = 8 * threadIdx.x; i < SQUARE / 8 / THREADS; i++, at += 8 * THREADS)
        held[i] = *reinterpret_cast<const uint4 *>(square + at);
    for (int i = 0, at = 8 * threadIdx.x; i < SQUARE / 8 / THREADS; i++, at += 8 * THREADS)
        *reinterpret_cast<uint4 *>(corner + size_t(at / SIDE) * pitch + at % SIDE) = held[i];
}

// The call's input and output hold one square after another, and `result` holds rows.
__global__ void __launch_bounds__(THREADS, 2)
    overlapped(const Problem problem, const __grid_constant__ hocketCall call, bf16 *input,
               const bf16 *output, bf16 *result) {
    const int block = blockIdx.x, across = problem.n / SIDE, rows = problem.m / problem.ranks;
    const auto for_each_square = [&](unsigned tile, auto work) {
        const size_t start = hocketSliceStart(call, 0, block, tile);
        for (size_t at = start; at < start + SLICE && at < call.count; at += SQUARE)
            work(at, int(at / SQUARE) / across * SIDE, int(at / SQUARE) % across * SIDE);
    };
    for (unsigned tile = 0; tile <= call.tiles; tile++) {
        // Computing a tile before finishing the previous one hides the wait for the other ranks.
        for_each_square(tile, [&](size_t at, int row, int column) {
            for (int part = 0; part < problem.ranks; part++)
                multiply(problem, part * rows + row, column, input + part * call.count + at, SIDE);
        });
        if (tile > 0 && !scatter_finish(call, block, tile - 1)) return;
        if (tile < call.tiles && !scatter_start(call, block, tile)) return;
        if (tile == 0) continue;
        for_each_square(tile - 1, [&](size_t at, int row, int column) {
            place(output + at, result + size_t(row) * problem.n + column, problem.n);
        });
    }
}

// Few elements of A and B are other than zero, so that every sum is exact in bf16.
__host__ __device__ int element(unsigned seed, size_t index, unsigned sparseness) {
    const unsigned long long mixed = (index + 1 + (size_t(seed) << 40)) * 0x9e3779b97f4a7c15ull;
    const unsigned bits = (mixed ^ mixed >> 31) * 0xbf58476d1ce4e5b9ull >> 32;
    return bits / 2 % sparseness == 0 ? 1 - int(bits % 2) * 2 : 0;
}

__global__ void fill(bf16 *matrix, size_t count, unsigned seed, unsigned sparseness) {
    for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count;
         at += gridDim.x * blockDim.x)
        matrix[at] = element(seed, at, sparseness);
}

static void check(int code, const char *call) {
    if (code == 0) return;
    fprintf(stderr, "%s failed with %d. %s\n", call, code, ncclGetLastError(nullptr));
    exit(1);
}
#define CHECK(call) check(call, #call)
#define FIND(library, name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))

struct Shared {
    ncclUniqueId ids[2];
    std::atomic<int> has_id[2];
};

// Makes a communicator of Hocket's, or of another library's, whose calls use all the blocks.
static ncclComm_t join(void *library, Shared &shared, int rank, int ranks, int blocks) {
    const int index = library != RTLD_DEFAULT;
    if (rank == 0) CHECK(FIND(library, ncclGetUniqueId)(&shared.ids[index]));
    for (shared.has_id[index] += rank == 0; !shared.has_id[index];) usleep(1000);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.minCTAs = std::min(blocks, 64), config.maxCTAs = index == 0 ? blocks : config.minCTAs;
    ncclComm_t comm;
    CHECK(FIND(library, ncclCommInitRankConfig)(&comm, ranks, shared.ids[index], rank, &config));
    return comm;
}

static void run(Shared &shared, int rank, int ranks, int blocks, int m, int n, int k) {
    int gpus;
    CHECK(cudaGetDeviceCount(&gpus));
    CHECK(cudaSetDevice(rank % gpus));
    const size_t count = size_t(m) / ranks * n,
                 sizes[] = {size_t(m) * k, size_t(k) * n, ranks * count, count, count};
    bf16 *buffers[5];
    for (int i = 0; i < 5; i++) CHECK(cudaMalloc(&buffers[i], sizes[i] * sizeof(bf16)));
    bf16 *partial = buffers[2], *sums = buffers[3], *result = buffers[4];
    const unsigned sparseness = 1 + k * ranks / 256;
    fill<<<64, THREADS>>>(buffers[0], sizes[0], 2 * rank, sparseness);
    fill<<<64, THREADS>>>(buffers[1], sizes[1], 2 * rank + 1, 1);
    const Problem problem = {buffers[0], buffers[1], ranks, m, n, k};

    // Prints the median of seven runs of ten repetitions.
    const auto time = [&](const char *name, auto launch) {
        cudaEvent_t start, end;
        CHECK(cudaEventCreate(&start) || cudaEventCreate(&end));
        std::vector<float> times(8);
        for (float &took : times) {
            CHECK(cudaEventRecord(start));
            for (int repetition = 0; repetition < 10; repetition++) launch();
            CHECK(cudaEventRecord(end) || cudaEventSynchronize(end) ||
                  cudaEventElapsedTime(&took, start, end));
        }
        std::sort(times.begin() + 1, times.end());
        if (rank == 0) printf("%-22s %8.1f us\n", name, 100 * times[4]);
    };
    // Does the same, and checks every 997th element of the result.
    const auto measure = [&](const char *name, auto launch) {
        CHECK(cudaMemset(result, 0xff, count * sizeof(bf16)));
        time(name, launch);
        std::vector<bf16> found(count);
        CHECK(cudaMemcpy(found.data(), result, count * sizeof(bf16), cudaMemcpyDeviceToHost));
        for (size_t at = 0; at < count; at += 997) {
            int wanted = 0;
            for (int term = 0; term < ranks * k; term++)
                if (const int a =
                        element(term / k * 2, (rank * count + at) / n * k + term % k, sparseness))
                    wanted += a * element(term / k * 2 + 1, size_t(term % k) * n + at % n, 1);
            CHECK(float(found[at]) != wanted);
        }
    };
    const auto in_turn = [&](const char *name, void *library, ncclComm_t comm) {
        const auto reduce_scatter = FIND(library, ncclReduceScatter);
        measure(name, [&] {
            product<<<blocks, THREADS>>>(problem, partial);
            CHECK(reduce_scatter(partial, result, count, ncclBfloat16, ncclSum, comm, nullptr));
        });
    };

    const ncclComm_t comm = join(RTLD_DEFAULT, shared, rank, ranks, blocks);
    hocketCall call;
    CHECK(scatter_bind(partial, sums, count, blocks, SLICE, comm, &call));
    CHECK(call.pieces != 1);
    measure("overlapped",
            [&] { overlapped<<<blocks, THREADS>>>(problem, call, partial, sums, result); });
    in_turn("product, then Hocket", RTLD_DEFAULT, comm);
    // The ranks start together, in case they share a GPU.
    CHECK(ncclAllReduce(sums, sums, 1, ncclBfloat16, ncclSum, comm, nullptr));
    time("product alone", [&] { product<<<blocks, THREADS>>>(problem, partial); });
    if (const char *path = getenv("HOCKET_NCCL")) {
        void *nccl = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND);
        CHECK(nccl == nullptr);
        const ncclComm_t theirs = join(nccl, shared, rank, ranks, blocks);
        in_turn("product, then NCCL", nccl, theirs);
        CHECK(FIND(nccl, ncclCommDestroy)(theirs));
    }
    CHECK(ncclCommDestroy(comm));
}

int main(int count, char **arguments) {
    const auto number = [&](int at) { return count == 6 ? std::max(atoi(arguments[at]), 0) : 0; };
    const int ranks = number(1), blocks = number(2), m = number(3), n = number(4), k = number(5);
    if (!ranks || !blocks || !m || !n || !k || m % (ranks * SIDE) || n % SIDE || k % DEPTH) {
        fprintf(stderr,
                "usage: matmul RANKS BLOCKS M N K\n"
                "M must be a multiple of 128 * RANKS, N of 128, and K of 32.\n");
        return 2;
    }
    setlinebuf(stdout);
    void *shared =
        mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int rank = 0; rank < ranks; rank++)
        if (fork() == 0)
            return run(*static_cast<Shared *>(shared), rank, ranks, blocks, m, n, k), 0;
    int failures = 0;
    for (int status; wait(&status) > 0; failures += status != 0)
        if (status != 0) fprintf(stderr, "a rank ended with status %#x\n", status);
    return failures > 0;
}
