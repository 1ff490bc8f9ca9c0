/* A net plugin over Unix sockets, which aborts if its caller breaks one of NCCL's rules.
 *
 * VERSION is the version of its table. With FAILS, it cannot be initialised. With ON_GPU, it takes
 * host memory for GPU memory.
 */
#define _GNU_SOURCE
#include <errno.h>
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

/* These add the arguments that a version has gained. */
#if VERSION >= 11
#define CONTEXT void *context,
#else
#define CONTEXT
#endif
#if VERSION >= 10
#define EVENT void *event,
#else
#define EVENT
#endif
#if VERSION == 10
#define CONFIG int *config,
#else
#define CONFIG
#endif
#if VERSION >= 7
#define OFFLOAD , void **offload
#else
#define OFFLOAD
#endif
#if VERSION >= 9
typedef size_t Length;
#else
typedef int Length;
#endif

enum { SUCCESS, SYSTEM_ERROR = 2, MAX_REQUESTS = VERSION > 6 ? 32 : 8, HOST = 1, GPU = 2 };
typedef void (*Logger)(int, unsigned long, const char *, int, const char *, ...);
static Logger logger;

struct Request {
    struct Connection *connection;
    char *data;
    uint64_t room, length;
    size_t moved;
};

/* Requests are begun, finish and are tested in order. */
struct Connection {
    int socket, is_sending, registrations;
    unsigned begun, finished, tested, attempts;
    struct Request requests[MAX_REQUESTS];
};

struct Registration {
    struct Connection *connection;
    char *start, *end;
};

struct Handle {
    char name[32];
    int attempts;
};

#if VERSION >= 11
static int init(void **context, uint64_t id, int *config, Logger given, void *callback) {
    REQUIRE(config && callback);
    *context = &logger;
#else
static int init(Logger given) {
#endif
    REQUIRE(VERSION >= 11 || !logger);
    logger = given;
#ifdef FAILS
    logger(2, 0, __FILE__, __LINE__, "there are %d %s", 0, "cables");
    return SYSTEM_ERROR;
#endif
    return SUCCESS;
}

static int devices(int *count) {
    return *count = 1, SUCCESS;
}

struct Properties {
    const char *name, *path;
    uint64_t guid;
    int kinds;
#if VERSION >= 8
    int is_global;
#endif
#if VERSION >= 9
    int forces_flush;
#endif
    int speed, port;
    float latency;
    int connections, receives, offload;
};

static int properties(int device, struct Properties *own) {
    *own = (struct Properties){
        .name = "unix0", .kinds = HOST, .speed = 1000, .port = 1, .latency = 1, .connections = 999,
        .receives = 1};
#ifdef ON_GPU
    own->kinds |= GPU;
#endif
    return SUCCESS;
}

static int open_socket(struct Handle *handle, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    memcpy(address->sun_path + 1, handle->name, sizeof handle->name);
    return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static int start_listening(CONTEXT int device, struct Handle *handle, void **listener) {
    struct sockaddr_un address;
    REQUIRE(device == 0 && getrandom(handle->name, sizeof handle->name, 0) > 0);
    intptr_t own = open_socket(handle, &address);
    *listener = (void *)own;
    return bind(own, (void *)&address, sizeof address) || listen(own, 1) ? SYSTEM_ERROR : SUCCESS;
}

static void *new_connection(int socket, int is_sending) {
    struct Connection *made = calloc(1, sizeof *made);
    made->socket = socket, made->is_sending = is_sending;
    return made;
}

static int dial(CONTEXT int device, CONFIG struct Handle *handle, void **made OFFLOAD) {
    struct sockaddr_un address;
    REQUIRE(device == 0 && handle->attempts < 3);
    if (++handle->attempts < 3) return *made = NULL, SUCCESS;
    int own = open_socket(handle, &address);
    if (connect(own, (void *)&address, sizeof address)) return close(own), SYSTEM_ERROR;
    return *made = new_connection(own, 1), SUCCESS;
}

static int take(void *listener, void **made OFFLOAD) {
    int own = accept4((intptr_t)listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    return *made = own < 0 ? NULL : new_connection(own, 0), SUCCESS;
}

#if VERSION >= 8
static int register_memory(struct Connection *own, char *start, size_t bytes, int kind, void **made) {
#else
static int register_memory(struct Connection *own, char *start, int bytes, int kind, void **made) {
#endif
    struct Registration *registration = *made = malloc(sizeof *registration);
    *registration = (struct Registration){own, start, start + bytes};
    return own->registrations++, SUCCESS;
}

static int deregister(struct Connection *own, struct Registration *registration) {
    REQUIRE(registration->connection == own);
    return own->registrations--, free(registration), SUCCESS;
}

/* Every seventh attempt is put off. */
static int begin(struct Connection *own, char *data, size_t bytes, struct Registration *memory,
                 void **made) {
    REQUIRE(memory->connection == own && memory->start <= data && data + bytes <= memory->end);
    REQUIRE(own->begun - own->tested < MAX_REQUESTS);
    if (++own->attempts % 7 == 0) return *made = NULL, SUCCESS;
    struct Request *request = *made = &own->requests[own->begun++ % MAX_REQUESTS];
    return *request = (struct Request){own, data, bytes, bytes}, SUCCESS;
}

static int isend(struct Connection *own, char *data, Length bytes, int tag, void *memory,
                 EVENT void **made) {
    REQUIRE(own->is_sending);
    return begin(own, data, bytes, memory, made);
}

static int irecv(struct Connection *own, int count, char **data, Length *bytes, int *tags,
                 void **memory, EVENT void **made) {
    REQUIRE(!own->is_sending && count == 1);
    return begin(own, *data, *bytes, *memory, made);
}

/* A message is its length, followed by its data. */
static int advance(struct Connection *own) {
    while (own->finished != own->begun) {
        struct Request *next = &own->requests[own->finished % MAX_REQUESTS];
        const int is_data = next->moved >= 8;
        REQUIRE(!is_data || next->length <= next->room);
        char *at = is_data ? next->data + next->moved - 8 : (char *)&next->length + next->moved;
        size_t left = 8 + (is_data ? next->length : 0) - next->moved;
        if (left == 0) {
            own->finished++;
            continue;
        }
        ssize_t moved = own->is_sending ? send(own->socket, at, left, MSG_NOSIGNAL)
                                        : recv(own->socket, at, left, 0);
        if (moved <= 0) return moved < 0 && errno == EAGAIN ? SUCCESS : SYSTEM_ERROR;
        next->moved += moved;
    }
    return SUCCESS;
}

static int test(struct Request *request, int *has_ended, int *bytes) {
    struct Connection *own = request->connection;
    REQUIRE(own->tested != own->begun && request == &own->requests[own->tested % MAX_REQUESTS]);
    const int outcome = advance(own);
    own->tested += *has_ended = own->finished != own->tested;
    return *bytes = request->length, *has_ended ? SUCCESS : outcome;
}

static int close_connection(struct Connection *own) {
    REQUIRE(own->registrations == 0);
    return close(own->socket), free(own), SUCCESS;
}

static int close_listener(void *listener) {
    return close((intptr_t)listener), SUCCESS;
}

#define TABLE_OF(version) ncclNetPlugin_v##version
#define TABLE(version) TABLE_OF(version)

const void *TABLE(VERSION)[22] = {
    "Unix", init, devices, properties, start_listening, dial, take, register_memory, NULL,
    deregister, isend, irecv, NULL, test, close_connection, close_connection, close_listener,
};
