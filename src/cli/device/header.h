/* The device function {name}, for {ranks} ranks and {data_type}. Hocket has written this file.
 *
 * Compile {name}.ptx and your kernels with `nvcc -dc`, and link them with libhocket_nccl.so. */
#pragma once

#include <nccl.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

#ifndef HOCKET_CALL_DEFINED
#define HOCKET_CALL_DEFINED

/* A call with its buffers, which a kernel takes as a __grid_constant__ parameter. A part of `count`
 * elements has `pieces` chunks, and each block has one slice of every chunk in each tile. */
typedef struct {{
    uint64_t opaque[{words}];
    uint64_t count, chunk;
    uint32_t slice, pieces, blocks, tiles;
}} hocketCall;

typedef struct {{
    const char *abi, *type, *op, *schedule;
    int uses_nvls;
}} hocketFunction;

ncclResult_t hocketBind(const hocketFunction *function, const void *input, void *output,
                        size_t count, unsigned blocks, size_t slice, ncclComm_t comm,
                        hocketCall *call);

#ifdef __CUDACC__
/* Where a block's slice starts in each part. The result is `count` if there is no such slice. */
__host__ __device__ inline uint64_t hocketSliceStart(const hocketCall &call, unsigned piece,
                                                     unsigned block, unsigned tile) {{
    const uint64_t offset = ((uint64_t)tile * call.blocks + block) * call.slice;
    const uint64_t start = piece * call.chunk + offset;
    return block < call.blocks && offset < call.chunk && start < call.count ? start : call.count;
}}
#endif
#endif

#ifdef __CUDACC__
__device__ int {symbol}(const hocketCall *, unsigned block, unsigned tile, int finishes);

/* Sends the block's slices of a tile. Returns false if the communicator has failed. */
__device__ inline bool {name}_start(const hocketCall &call, unsigned block, unsigned tile) {{
    if (blockDim.x % 32 != 0 || blockDim.y * blockDim.z != 1) __trap();
    if (block >= call.blocks || tile >= call.tiles) __trap();
    return {symbol}(&call, block, tile, 0);
}}

/* Waits for the block's slices of the output. The block's next tile may then start. */
__device__ inline bool {name}_finish(const hocketCall &call, unsigned block, unsigned tile) {{
    return {symbol}(&call, block, tile, 1);
}}
#endif

static const hocketFunction {name}_function = {{"{abi}", "{data_type}", "{operator}",
{schedule},
    {uses_nvls}}};

/* Fills `call`. All ranks must give the same count, blocks and slice. */
static inline ncclResult_t {name}_bind(const void *input, void *output, size_t count,
                                       unsigned blocks, size_t slice, ncclComm_t comm,
                                       hocketCall *call) {{
    return hocketBind(&{name}_function, input, output, count, blocks, slice, comm, call);
}}

#ifdef __cplusplus
}}
#endif
