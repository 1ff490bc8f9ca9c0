/* A profiler plugin that prints a line for each event of rank 0, with the kind of its parent.
 *
 * VERSION is the version of its table, and MASK the events that it wants. With FAILS, it cannot be
 * initialised.
 */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { COLLECTIVE = 1, TRANSFER, LANE = 6, COLLECTIVE_CALL = 9, TRANSFER_CALL, PHASE = 15 };
static const char *const KINDS[] = {
    "group", "collective", "transfer", [LANE] = "lane", [8] = "group-call", "collective-call",
    "transfer-call", "launch", [PHASE] = "phase"};

typedef const char *Name;
typedef void (*Logger)(int, unsigned long, const char *, int, const char *, ...);

struct Event {
    int kind;
    bool has_stopped;
    uint64_t start;
};

struct Description {
#if VERSION == 4
    uint8_t kind;
#else
    uint64_t kind;
#endif
    struct Event *parent;
    int rank;
    union {
        struct { Name function; size_t count; Name type; } call;
        struct {
            uint64_t number; Name function; void *input, *output; size_t count; int root; Name type;
            uint8_t lanes, warps; Name algorithm, protocol; void *group; Name variant;
            bool is_symmetric; uint64_t tag;
        } collective;
        struct { Name function; void *buffer; Name type; size_t count; int peer; } transfer;
        struct { uint8_t number; uint64_t start; } lane;
        struct { uint8_t lane, number; Name name; uint64_t start; } phase;
    };
};

static _Atomic int running;

#if VERSION == 4
static int init(void **context, int *mask, Name name, uint64_t id, int nodes, int ranks, int rank,
                Logger log) {
#else
static int init(void **context, uint64_t id, int *mask, Name name, int nodes, int ranks, int rank,
                Logger log) {
#endif
#ifdef FAILS
    return log(2, 0, __FILE__, __LINE__, "the %s is full", "disk"), 2;
#endif
    if (rank == 0) printf("init: %s, %d nodes, %d ranks\n", name ? name : "no name", nodes, ranks);
    return *mask = MASK, *context = rank == 0 ? &running : NULL, 0;
}

static int start(void *context, struct Event **made, struct Description *it) {
    char details[256] = "";
    if (!context) return *made = NULL, 0;
    const int kind = __builtin_ctzll(it->kind);
    *made = calloc(1, sizeof **made);
    (*made)->kind = kind;
    running++;
    if (kind == COLLECTIVE_CALL || kind == TRANSFER_CALL)
        sprintf(details, "%s %zu %s", it->call.function, it->call.count, it->call.type);
    if (kind == COLLECTIVE)
        sprintf(details, "%s number %lu, %zu %s, root %d, tag %lu, %s %s", it->collective.function,
                it->collective.number, it->collective.count, it->collective.type,
                it->collective.root, VERSION < 7 ? 0 : it->collective.tag, it->collective.algorithm,
                it->collective.protocol);
    if (kind == TRANSFER)
        sprintf(details, "%s %zu %s, peer %d", it->transfer.function, it->transfer.count,
                it->transfer.type, it->transfer.peer);
    if (kind == LANE) sprintf(details, "%d", it->lane.number), (*made)->start = it->lane.start;
    if (kind == PHASE) sprintf(details, "%s", it->phase.name), (*made)->start = it->phase.start;
    printf("%s in %s: %s\n", KINDS[kind], it->parent ? KINDS[it->parent->kind] : "nothing", details);
    return 0;
}

static int stop(struct Event *event) {
    if (event->has_stopped) abort();
    event->has_stopped = true;
    running--;
    return 0;
}

static int record(struct Event *event, int state, uint64_t *time) {
    if (state == 22 && (event->start == 0 || *time < event->start)) abort();
    return 0;
}

static int finalize(void *context) {
    if (context) printf("finalize: %d events are running\n", running);
    return 0;
}

#define TABLE_OF(version) ncclProfiler_v##version
#define TABLE(version) TABLE_OF(version)

const void *TABLE(VERSION)[] = {"Printer", init, start, stop, record, finalize};
