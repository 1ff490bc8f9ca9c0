/* Runs the device function `own` in the kernel of functions.ptx, between ordinary calls. The
 * arguments are the module, the collective and the number of ranks. */
#include "harness.h"
#include "own.h"

static const char *module_text, *collective;

static bool is(const char *name) { return strcmp(collective, name) == 0; }

static void allreduce(ncclComm_t comm) {
    int *data = numbers(999, 1, 1);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.maxCTAs = 2;
    OK(ncclAllReduceConfig(data, data, 999, ncclInt, ncclSum, comm, stream, &config));
    CHECK(holds(data, 999, ranks, ranks));
}

static void check_refusals(ncclComm_t comm, int *in, int *out) {
    hocketCall call;
    hocketFunction stale = own_function;
    stale.abi = "0.0.1";
    FAILS(own_bind(in, out, 64, 71, 4, comm, &call), ncclInvalidUsage, "1 to 70 blocks");
    FAILS(own_bind(in, out, 64, 1, 3, comm, &call), ncclInvalidUsage, "multiples of 16 bytes");
    FAILS(own_bind(in, in + (1 << 28), 1 << 24, 1, 1 << 24, comm, &call), ncclInvalidUsage,
          "a slice has at most");
    FAILS(hocketBind(&stale, in, out, 64, 1, 4, comm, &call), ncclInvalidUsage,
          "from Hocket 0.0.1");
}

static void run(void) {
    const int sum = ranks * (ranks - 1) / 2, count = 3004;
    int parts = is("reduce_scatter") ? ranks : 1, first = rank;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.maxCTAs = 70;
    ncclComm_t comm;
    share_ids(1);
    OK(ncclCommInitRankConfig(&comm, ranks, shared->ids[0], rank, &config));
    int *in = numbers(ranks * count, 0, 0), *out = numbers(ranks * count, 0, 0);
    int *seen = numbers(3, 0, 0);
    check_refusals(comm, in, out);
    void *module, *kernel, *on_device = allocate(sizeof(hocketCall));
    CUDA(cuModuleLoadData, &module, module_text);
    CUDA(cuModuleGetFunction, &kernel, module, "caller");

    /* The first call has several tiles, and the second has only one. */
    for (int slice = 72; slice < 2000; slice *= 20, first += 100) {
        hocketCall call;
        if (own_bind(in, out, count, 3, slice, comm, &call) != ncclSuccess) {
            CHECK(own_function.uses_nvls && puts(ncclGetLastError(comm)) > 0 &&
                  fflush(stdout) == 0);
            break;
        }
        copy(on_device, &call, sizeof call);
        void *arguments[] = {&on_device,  &in,          &out,        &seen,
                             &first,      &parts,       &call.count, &call.chunk,
                             &call.slice, &call.pieces, &call.tiles};
        launch_kernel(kernel, call.blocks, 64, arguments);
        allreduce(comm);
        const int last = first - rank + 2;
        const int start =
            is("allgather") ? last : sum + ranks * (last + (parts > 1) * rank * count);
        CHECK(holds(seen, call.blocks, start, 0));
        for (int part = 0; part < ranks && is("allgather"); part++)
            CHECK(holds(out + part * count, count, last + part, 1));
        CHECK(is("allgather") || holds(out, count, start, ranks));
    }
    OK(ncclCommDestroy(comm));
}

int main(int count, char **arguments) {
    static char text[1 << 22];
    CHECK(fread(text, 1, sizeof text - 1, fopen(arguments[1], "r")) > 0);
    module_text = text, collective = arguments[2];
    return launch(atoi(arguments[3]), run);
}
