// Kernels that use NCCL's device API. Element i of a rank's source is first + rank + i * ranks.
// Each kernel counts the elements that it finds wrong, and each block has a context and a part of
// its own.
#include <nccl_device.h>

#define KERNEL(name) \
    extern "C" __global__ void name(ncclDevComm comm, ncclWindow_t source, ncclWindow_t target, \
                                    int *out, int n, int first, int *wrong)

// Checks that `found` holds the block's share of a part of a rank's source.
__device__ void check(const int *found, ncclDevComm &comm, int rank, int part, int n, int first,
                      int *wrong) {
    const int share = n / gridDim.x;
    for (int i = blockIdx.x * share + threadIdx.x; i < (blockIdx.x + 1) * share; i += blockDim.x)
        if (found[i] != first + rank + (part * n + i) * comm.nRanks) atomicAdd(wrong, 1);
}

KERNEL(load_from_peers) {
    ncclLsaBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), comm, ncclTeamTagLsa(), blockIdx.x);
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
    if (ncclFindWindow(ncclCoopWarp(), comm, out + n) != target) atomicAdd(wrong, 1);
    for (int peer = 0; peer < comm.lsaSize; peer++) {
        const int rank = ncclTeamRankToWorld(comm, ncclTeamLsa(comm), peer);
        check((int *)ncclGetLsaPointer(source, 0, peer), comm, rank, 0, n, first, wrong);
        check((int *)ncclGetPeerPointer(source, 4 * n, rank), comm, rank, 1, n, first, wrong);
    }
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
}

KERNEL(put_and_signal) {
    ncclGin gin(comm, blockIdx.x);
    ncclBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), ncclTeamTagWorld(), gin, blockIdx.x);
    if (threadIdx.x == 0) gin.resetSignal(0), gin.resetCounter(0);
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
    const size_t bytes = 4 * n / gridDim.x, start = blockIdx.x * bytes;
    if (const int peer = threadIdx.x; peer < comm.nRanks)
        gin.put(ncclTeamWorld(comm), peer, target, 4 * n * comm.rank + start, source,
                4 * n * peer + start, bytes, ncclGin_SignalAdd{0, 3}, ncclGin_CounterInc{0});
    gin.waitSignal(ncclCoopCta(), 0, 3 * comm.nRanks);
    for (int peer = 0; peer < comm.nRanks; peer++)
        check(out + peer * n, comm, peer, comm.rank, n, first, wrong);
    gin.waitCounter(ncclCoopCta(), 0, comm.nRanks);
}

KERNEL(get_and_put_values) {
    ncclGin gin(comm, blockIdx.x);
    ncclGinBarrierSession<ncclCoopCta> barrier(ncclCoopCta(), gin, ncclTeamTagWorld(), blockIdx.x);
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
    const size_t bytes = 4 * n / gridDim.x, start = blockIdx.x * bytes;
    const size_t signal = 4 * n * comm.nRanks + start, values = signal + 8;
    if (const int peer = threadIdx.x; peer < comm.nRanks) {
        gin.get(ncclTeamWorld(comm), peer, source, start, target, 4 * n * peer + start, bytes);
        gin.putValue(ncclTeamWorld(comm), peer, target, values + 8 * comm.rank, -1ll - comm.rank,
                     ncclGin_VASignalInc{target, signal});
    }
    gin.flush(ncclCoopCta());
    gin.waitSignal(ncclCoopCta(), target, signal, comm.nRanks);
    for (int peer = 0; peer < comm.nRanks; peer++) {
        check(out + peer * n, comm, peer, 0, n, first, wrong);
        if (((long long *)out)[values / 8 + peer] != -1 - peer) atomicAdd(wrong, 1);
    }
    barrier.sync(ncclCoopCta(), cuda::memory_order_acq_rel);
}

// Sends more signals than a queue holds, but only once it has waited for `first` signals itself.
KERNEL(signal_late) {
    ncclGin gin(comm, 0);
    for (const long start = clock64(); clock64() - start < 200000000;) {}
    gin.waitSignal(ncclCoopThread(), 0, first);
    for (int i = 0; i < 1000; i++)
        gin.signal(ncclTeamWorld(comm), (comm.rank + 1) % comm.nRanks, ncclGin_SignalInc{0});
    gin.waitSignal(ncclCoopThread(), 0, 1000);
}
