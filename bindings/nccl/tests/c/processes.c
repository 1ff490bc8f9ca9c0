/* Programs that fork, meet at a fixed address, or give memory up. The argument names one. */
#include <pthread.h>
#include <sys/resource.h>
#include <time.h>

#include "harness.h"

static void add_up(ncclComm_t comm, int *data, int count) {
    fill(data, count, rank, 1);
    OK(ncclAllReduce(data, data, count, ncclInt, ncclSum, comm, stream));
    CHECK(holds(data, count, ranks * (ranks - 1) / 2, ranks));
}

static void a_death_shows_while_a_child_lives(void) {
    _Atomic int *noticed = &shared->arrived[15];
    ncclComm_t comm = join();
    int *data = numbers(8, 0, 0);
    add_up(comm, data, 8);
    meet();
    if (rank == 1 && fork() == 0)
        for (alarm(60); *noticed < ranks - 1;) usleep(1000);
    if (rank == 1) _exit(0);
    time_t start = time(NULL);
    FAILS(ncclAllReduce(data, data, 8, ncclInt, ncclSum, comm, stream), ncclRemoteError, "rank 1");
    CHECK(time(NULL) - start < 30);
    ++*noticed;
}

/* Rank 3 is on another node than ranks 0 and 1, if there are two. */
static void an_exit_delivers_what_was_sent_and_fails_nobody(void) {
    ncclComm_t comm = join();
    int *data = numbers(30000, rank, 1);
    add_up(comm, numbers(8, 0, 0), 8);
    if (rank == 3) OK(ncclSend(data, 30000, ncclInt, 0, comm, stream));
    if (rank >= 2) return;
    usleep(500000);
    if (rank == 0) OK(ncclRecv(data, 30000, ncclInt, 3, comm, stream));
    if (rank == 0) OK(ncclSend(data, 30000, ncclInt, 1, comm, stream));
    if (rank == 1) OK(ncclRecv(data, 30000, ncclInt, 0, comm, stream));
    CHECK(holds(data, 30000, 3, 1));
    if (rank == 1) FAILS(ncclRecv(data, 1, ncclInt, 2, comm, stream), ncclRemoteError, "has left");
}

#define IN_CHILD(...) \
    do { \
        int status; \
        if (fork() == 0) { \
            alarm(60); \
            __VA_ARGS__; \
            exit(0); \
        } \
        CHECK(wait(&status) > 0 && status == 0); \
        add_up(comm, data, 8); \
    } while (0)

static void use_own_communicator(void) {
    ncclComm_t own;
    rank = 0, ranks = 1;
    unsetenv("HOCKET_TOPOLOGY");
    OK(ncclCommInitAll(&own, 1, NULL));
    add_up(own, numbers(8, 0, 0), 8);
}

static void children_disturb_nothing(void) {
    ncclComm_t comm = join(), part;
    ncclWindow_t window;
    int *data, absent = (rank + 1) % ranks;
    OK(ncclMemAlloc((void **)&data, 4096));
    OK(ncclCommWindowRegister(comm, data, 4096, &window, NCCL_WIN_COLL_SYMMETRIC));
    add_up(comm, data, 8);
    IN_CHILD();
    IN_CHILD(OK(ncclCommFinalize(comm)), OK(ncclCommDestroy(comm)));
    IN_CHILD(OK(ncclCommWindowDeregister(comm, window)), OK(ncclMemFree(data)),
             OK(ncclCommAbort(comm)));
    IN_CHILD(FAILS(ncclBcast(data, 8, ncclInt, 0, comm, stream), ncclInvalidUsage, "forked child"));
    IN_CHILD(FAILS(ncclCommShrink(comm, &absent, 1, &part, NULL, NCCL_SHRINK_ABORT),
                   ncclInvalidUsage, "forked child"));
    IN_CHILD(use_own_communicator());
    OK(changed(comm, ncclInProgress));
    OK(ncclCommDestroy(comm));
}

/* Each rank makes its own id, and rank 0 comes first in some rounds and last in others. */
static void ranks_meet_at_a_fixed_address(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclUniqueId ids[2];
    ncclComm_t comm;
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < 2; i++) OK(ncclGetUniqueId(&ids[i]));
        if ((rank == 0) == round % 2) usleep(200000);
        OK(ncclCommInitRankScalable(&comm, ranks, rank, 1 + round / 2, ids, NULL));
        add_up(comm, numbers(8, 0, 0), 8);
    }
    /* Each in turn waits alone and aborts, which must leave nothing in the next one's way. */
    config.blocking = 0;
    for (int alone = ranks - 1; alone >= 0; alone--) {
        meet();
        if (rank != alone) continue;
        CHECK(ncclCommInitRankConfig(&comm, ranks, ids[0], rank, &config) == ncclInProgress);
        usleep(100000);
        OK(ncclCommAbort(comm));
    }
    meet();
    OK(ncclCommInitRank(&comm, ranks, ids[0], rank));
    add_up(comm, numbers(8, 0, 0), 8);
}

static void rank_0_never_comes(void) {
    ncclUniqueId id;
    ncclComm_t comm;
    OK(ncclGetUniqueId(&id));
    FAILS(ncclCommInitRank(&comm, 2, id, 1), ncclRemoteError, "waited 300ms for rank 0");
}

static void the_limit_on_files_is_raised(void) {
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = 12;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    add_up(join(), numbers(8, 0, 0), 8);
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur == limit.rlim_max);
}

/* Only a GPU maps a window at other addresses, and so could use the pages of the round before. */
static void freed_memory_loses_its_windows(void) {
    const int n = 1 << 19;
    ncclComm_t comms[2] = {join()};
    ncclWindow_t windows[2];
    void *start;
    int *data;
    OK(ncclCommSplit(comms[0], 0, 0, &comms[1], NULL));
    for (int round = 0; round < 3; round++) {
        OK(ncclMemAlloc((void **)&data, 4 * n));
        for (int i = 0; i < 2; i++) {
            add_up(comms[i], data, n);
            OK(ncclCommWindowRegister(comms[i], data, 4 * n, &windows[i], NCCL_WIN_COLL_SYMMETRIC));
            add_up(comms[i], data, n);
        }
        meet();
        OK(ncclMemFree(data));
        for (int i = 0; i < 2; i++) {
            FAILS(ncclWinGetUserPtr(comms[i], windows[i], &start), ncclInvalidArgument, "freed");
            FAILS(ncclPutSignal(numbers(1, 0, 0), 1, ncclInt, 1 - rank, windows[i], 0, 0, 0, 0,
                                comms[i], stream),
                  ncclInvalidArgument, "freed");
        }
    }
    OK(ncclCommWindowDeregister(comms[0], windows[0]));
}

static void *split_alone(void *comm) {
    ncclComm_t part;
    FAILS(ncclCommSplit(comm, 0, 0, &part, NULL), ncclRemoteError, "rank 0 aborted");
    return NULL;
}

/* As PyTorch aborts. */
static void deregistering_waits_for_no_call(void) {
    ncclComm_t comm = join();
    ncclWindow_t window;
    void *data, *start;
    OK(ncclMemAlloc(&data, 4096));
    OK(ncclCommWindowRegister(comm, data, 4096, &window, NCCL_WIN_COLL_SYMMETRIC));
    meet();
    if (rank == 0) {
        pthread_t thread;
        pthread_create(&thread, NULL, split_alone, comm);
        usleep(500000);
        OK(ncclWinGetUserPtr(comm, window, &start));
        OK(ncclCommWindowDeregister(comm, window));
        OK(ncclCommAbort(comm));
        pthread_join(thread, NULL);
    }
    meet();
}

static void a_few_calls(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclCollConfig_t tagged = NCCL_COLLCONFIG_INITIALIZER;
    ncclComm_t comm;
    int *data = numbers(8, 0, 0), *parts = numbers(24, rank, 0);
    config.commName = "mine", tagged.userProfilerTag = 77;
    share_ids(1);
    OK(ncclCommInitRankConfig(&comm, ranks, shared->ids[0], rank, &config));
    add_up(comm, data, 8);
    OK(ncclAllReduceConfig(data, data, 8, ncclInt, ncclSum, comm, stream, &tagged));
    OK(ncclGroupStart());
    for (int *part = parts; part < parts + 16; part += 8)
        OK(ncclAllReduce(part, part, 8, ncclInt, ncclSum, comm, stream));
    OK(ncclBcast(parts + 16, 4, ncclInt, 2, comm, stream));
    OK(ncclSend(parts + 20, 2, ncclInt, (rank + 1) % 4, comm, stream));
    OK(ncclRecv(parts + 22, 2, ncclInt, (rank + 3) % 4, comm, stream));
    OK(ncclGroupEnd());
    CHECK(holds(parts, 16, 6, 0) && holds(parts + 16, 4, 2, 0));
    CHECK(holds(parts + 22, 2, (rank + 3) % 4, 0));
    OK(ncclCommDestroy(comm));
}

static void the_survivor_of_a_death_lingers(void) {
    ncclComm_t comm = join();
    int *data = numbers(8, 0, 0);
    meet();
    if (rank == 1) _exit(0);
    FAILS(ncclAllReduce(data, data, 8, ncclInt, ncclSum, comm, stream), ncclRemoteError, "rank 1");
    usleep(100000);
    puts("it has died");
    getchar();
}

int main(int count, char **arguments) {
#define SCENARIO(name, ranks) \
    if (strcmp(arguments[1], #name) == 0) return launch(ranks, name)
    setvbuf(stdout, NULL, _IOLBF, 0);
    SCENARIO(a_death_shows_while_a_child_lives, 4);
    SCENARIO(an_exit_delivers_what_was_sent_and_fails_nobody, 4);
    SCENARIO(children_disturb_nothing, 4);
    SCENARIO(ranks_meet_at_a_fixed_address, 3);
    SCENARIO(rank_0_never_comes, 1);
    SCENARIO(the_limit_on_files_is_raised, 4);
    SCENARIO(freed_memory_loses_its_windows, 2);
    SCENARIO(deregistering_waits_for_no_call, 2);
    SCENARIO(a_few_calls, 4);
    SCENARIO(the_survivor_of_a_death_lingers, 2);
    return 2;
}
