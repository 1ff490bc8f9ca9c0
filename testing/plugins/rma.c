/* An RMA plugin over Unix datagrams, which keeps no more promises than NCCL asks for, and aborts if
 * its caller breaks one of NCCL's rules. A thread of each rank stands in for its NIC.
 *
 * VERSION is the version of its table. With FAILS, it cannot be initialised. With ON_GPU, it takes
 * host memory for GPU memory.
 * With PICKY, the first thread that registers memory cannot register much.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define REQUIRE(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "the plugin requires %s\n", #condition), abort()))

#if VERSION >= 15
#define OPTIONS uint32_t options,
#else
#define OPTIONS
#endif
#ifdef ON_GPU
enum { MEMORY_KINDS = 3 };
#else
enum { MEMORY_KINDS = 1 };
#endif

enum { PIECE = 1 << 15, MOST_RANKS = 16, MOST_REGIONS = 256, MOST_REQUESTS = 32 };
enum kind { PUT, GET, ADD, ARRIVE, STOP };

struct message {
    uint64_t kind, sender, region, offset, bytes;
    char data[PIECE];
};

struct region {
    uint64_t number, bytes;
    char *start;
};

struct request {
    struct request *next;
    bool is_get, is_done;
    uint32_t rank;
    char *local;
    uint64_t region, offset, bytes, signal_region, signal_offset, addend;
};

/* Each rank has one socket for its NIC, and one for the answers to its gets. */
struct group {
    int sockets[2], rank, ranks;
    uint64_t names[MOST_RANKS], region_count;
    struct region regions[MOST_REGIONS];
    pthread_mutex_t regions_lock;
    struct request *requests;
    atomic_uint arrivals, has_error;
    pthread_t nic;
};

static struct sockaddr_un address_of(uint64_t name, int socket) {
    struct sockaddr_un address = {AF_UNIX};
    sprintf(address.sun_path + 1, "hocket-rma-%lx-%d", name, socket);
    return address;
}

static bool send_to(struct group *group, int rank, int socket, struct message *message,
                    size_t bytes) {
    const struct sockaddr_un to = address_of(group->names[rank], socket);
    message->sender = group->rank;
    bytes += offsetof(struct message, data);
    return sendto(group->sockets[socket], message, bytes, 0, (void *)&to, sizeof to) > 0;
}

static void *serve(void *argument) {
    struct group *group = argument;
    for (struct message it; recv(group->sockets[0], &it, sizeof it, 0) > 0 && it.kind != STOP;) {
        if (it.kind == ARRIVE) {
            group->arrivals++;
            continue;
        }
        pthread_mutex_lock(&group->regions_lock);
        const struct region *region = &group->regions[it.region];
        char *place = region->start + it.offset;
        if (it.offset + it.bytes > region->bytes)
            group->has_error = true;
        else if (it.kind == ADD)
            atomic_fetch_add((_Atomic uint64_t *)place, *(uint64_t *)it.data);
        else if (it.kind == GET)
            memcpy(it.data, place, it.bytes);
        else
            memcpy(place, it.data, it.bytes);
        pthread_mutex_unlock(&group->regions_lock);
        if (it.kind == GET) send_to(group, it.sender, 1, &it, it.bytes);
    }
    return NULL;
}

/* Only a signal makes the earlier requests to its rank go first. */
static bool carry_out(struct group *group, struct request *request) {
    bool works = true;
    for (struct request *it = group->requests; request->addend && it != request; it = it->next)
        if (it->rank == request->rank && !it->is_done) works &= carry_out(group, it);
    struct message it = {request->is_get ? GET : PUT, 0, request->region};
    for (uint64_t at = 0; works && at < request->bytes; at += PIECE) {
        it.offset = request->offset + at;
        it.bytes = request->bytes - at < PIECE ? request->bytes - at : PIECE;
        if (!request->is_get) memcpy(it.data, request->local + at, it.bytes);
        works = send_to(group, request->rank, 0, &it, request->is_get ? 0 : it.bytes);
        if (works && request->is_get && (works = recv(group->sockets[1], &it, sizeof it, 0) > 0))
            memcpy(request->local + at, it.data, it.bytes);
    }
    it.kind = ADD, it.region = request->signal_region, it.offset = request->signal_offset,
    it.bytes = 8;
    memcpy(it.data, &request->addend, 8);
    request->is_done = true;
    return works && (!request->addend || send_to(group, request->rank, 0, &it, 8));
}

static int init(void **context, uint64_t id,
                void (*log)(int, long, const char *, int, const char *, ...)) {
#ifdef FAILS
    log(2, 8, __FILE__, __LINE__, "the card is unplugged");
    return 2;
#endif
    return *context = malloc(1), 0;
}

static int devices(int *count) { return *count = 1, 0; }

static int properties(int device, void *result) {
    struct {
        const char *name, *path;
        uint64_t guid;
        int memory_kinds;
    } *own = result;
    return own->name = "unix0", own->memory_kinds = MEMORY_KINDS, 0;
}

static int listen_on(void *context, int device, uint64_t *name, struct group **listener) {
    struct group *group = *listener = calloc(1, sizeof *group);
    REQUIRE(getrandom(name, sizeof *name, 0) == sizeof *name);
    const struct timeval patience = {10};
    for (int index = 0; index < 2; index++) {
        const struct sockaddr_un own = address_of(*name, index);
        group->sockets[index] = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
        REQUIRE(bind(group->sockets[index], (void *)&own, sizeof own) == 0);
    }
    return setsockopt(group->sockets[1], SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
}

static int connect_all(void *context, uint64_t *names[], int ranks, int rank, struct group *group,
                       void **result) {
    REQUIRE(ranks <= MOST_RANKS);
    for (int other = 0; other < ranks; other++) group->names[other] = *names[other];
    group->ranks = ranks, group->rank = rank, *result = group;
    return pthread_create(&group->nic, NULL, serve, group);
}

static int create_context(void *group, int config[3], void **context) {
    REQUIRE(config[0] == 1 && config[2] == 1);
    return *context = group, 0;
}

static int register_memory(struct group *group, char *start, size_t bytes, int kind, uint64_t flags,
                           void **result) {
#ifdef PICKY
    static _Atomic pthread_t picky;
    atomic_compare_exchange_strong(&picky, &(pthread_t){0}, pthread_self());
    if (bytes > 1 << 17 && picky == pthread_self()) return 2;
#endif
    const uint64_t number = group->region_count++;
    REQUIRE(number < MOST_REGIONS && kind & MEMORY_KINDS);
    pthread_mutex_lock(&group->regions_lock);
    *result = &group->regions[number],
    group->regions[number] = (struct region){number, bytes, start};
    pthread_mutex_unlock(&group->regions_lock);
    for (int rank = 0; rank < group->ranks; rank++)
        send_to(group, rank, 0, &(struct message){ARRIVE}, 0);
    for (int tries = 0; group->arrivals < group->ranks * group->region_count; usleep(1000))
        REQUIRE(tries++ < 60000 && "all ranks to register together");
    return 0;
}

static int deregister_memory(struct group *group, struct region *region) {
    pthread_mutex_lock(&group->regions_lock);
    region->bytes = 0;
    return pthread_mutex_unlock(&group->regions_lock);
}

static int close_group(struct group *group) {
    for (int number = 0; number < MOST_REGIONS; number++)
        REQUIRE(group->regions[number].bytes == 0);
    send_to(group, group->rank, 0, &(struct message){STOP}, 0);
    return pthread_join(group->nic, NULL);
}

static int close_listener(struct group *group) {
    return close(group->sockets[0]), close(group->sockets[1]), free(group), 0;
}

static int begin(struct group *group, uint32_t rank, struct region *local, uint64_t local_offset,
                 struct region *remote, uint64_t offset, size_t bytes, struct request **result) {
    REQUIRE(local_offset + bytes <= local->bytes && offset + bytes <= remote->bytes);
    struct request **last = &group->requests;
    for (int open = 0; *last; last = &(*last)->next)
        REQUIRE((*last)->rank != rank || ++open < MOST_REQUESTS);
    *result = *last = malloc(sizeof **last);
    **last = (struct request){NULL,           false,  false, rank, local->start + local_offset,
                              remote->number, offset, bytes};
    return 0;
}

static int put(struct group *group, int context, uint64_t source, void *from, size_t bytes,
               uint64_t target, void *to, uint32_t rank, OPTIONS struct request **result) {
    return begin(group, rank, from, source, to, target, bytes, result);
}

static int put_and_signal(struct group *group, int context, uint64_t source, void *from,
                          size_t bytes, uint64_t target, void *to, uint32_t rank, uint64_t word,
                          struct region *words, uint64_t addend, uint32_t operation, bool is_strong,
                          OPTIONS struct request **result) {
    REQUIRE(operation == 2 && is_strong && addend > 0);
    begin(group, rank, from, source, to, target, bytes, result);
    (*result)->signal_region = words->number, (*result)->signal_offset = word,
    (*result)->addend = addend;
    return 0;
}

static int get(struct group *group, int context, uint64_t source, void *from, size_t bytes,
               uint64_t target, void *to, uint32_t rank, OPTIONS struct request **result) {
    begin(group, rank, to, target, from, source, bytes, result);
    return (*result)->is_get = true, 0;
}

static int test(struct group *group, struct request *request, int *is_done) {
    if (!request->is_done && random() % 3 == 0 && !carry_out(group, request)) return 6;
    struct request **link = &group->requests;
    for (; *link != request; link = &(*link)->next) REQUIRE(*link);
    if ((*is_done = request->is_done)) *link = request->next, free(request);
    return 0;
}

static int last_error(struct group *group, bool *has_error) {
    return *has_error = group->has_error, 0;
}
static int keep(void *object) { return 0; }
static int finalize(void *context) { return free(context), 0; }

#define TABLE(version) TABLE_OF(version)
#define TABLE_OF(version) ncclRmaPlugin_v##version
const void *TABLE(VERSION)[] = {
    "Unix",         init,
    devices,        properties,
    listen_on,      connect_all,
    create_context, register_memory,
    NULL,           deregister_memory,
    keep,           close_group,
    close_listener, put,
    put_and_signal, get,
    NULL,           test,
    NULL,           last_error,
    finalize,
};
