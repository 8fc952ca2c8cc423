// What Python sees of the loop, which is the one thread of a worker that moves frames. native.py reads this file.
#pragma once
#include <sched.h>
#include <stdatomic.h>
#include <ucp/api/ucp.h>

#include "merging.h"

enum { CONTEXT_BYTES = 24, STEPS_IN_FLIGHT = 4, MAX_LANES = 8, FRAMES_KEPT = 2048, VISITS_KEPT = 8192, TEXT = 160 };
// A bell in a lane's signals is step | layer | rows. Its label is the same without the rows.
enum { STEP_SHIFT = 36, LAYER_SHIFT = 21, ANSWERED = 0, BELLS = 8 };

// The FFN worker's running batch, in memory that its device can reach.
typedef struct {
    _Atomic uint64_t done;   // raised by whatever computes it
    _Atomic int32_t to_host; // no graph can run it, so Python must
    int32_t layer, frames, rows;
    struct Entry {
        uint64_t rows, frame, reply; // the addresses are as the worker's kernels see them
    } table[MAX_FRAMES];
} Batch;

typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
    int32_t news_fd, work_fd, wake_fd; // eventfds: for changes of state, for the thread that computes, and the loop's
    uint32_t frame_row_bytes, reply_row_bytes, first_layer, layers;
    bool spins; // and so looks at the words that it waits for, which wake nobody

    // The CUDA driver's, or NULL on a CPU.
    void *gpu; // its context
    int (*set_context)(void *gpu);
    int (*launch)(void *graph, void *stream);
    int (*upload)(void *target, const void *source, size_t bytes, void *stream);
    int (*query)(void *stream);
    int (*flush)(int target, int scope); // NULL unless the NIC's writes to this GPU need it

    // An attention worker's. A layer goes to `width` shards, from `first_shard[layer]` on.
    uint32_t lanes, shards, width;
    _Atomic uint64_t *signals[MAX_LANES]; // each lane's words: ANSWERED, and a bell for each of those shards
    const uint32_t *first_shard;

    // An FFN worker's. A batch that runs keeps its graph.
    Batch *batch;
    void *stream, *device_table;
    void *const *graphs;       // [layers, sizes]
    const int32_t *graph_rows; // ascending
    int32_t sizes;
} Setup;

typedef struct {
    char error[TEXT];                          // why the loop cannot go on, if it cannot
    uint64_t frames, batches, tokens, running; // the last: the rows of the batch that is under way
    double busy, queue, wire;
} Status;

typedef struct {
    char *memory; // `capacity` rows of a frame, and then as many of a reply
    uint64_t device_address, key;
    uint32_t capacity, lane, peers_number;
    uint32_t skipped; // endpoints that the peer has made to this worker, for links that never opened here
    bool on_gpu, shortcut;
} LinkSetup;

typedef struct {
    enum State { UNUSED, OPENING, READY, FAILED } state;
    char failure[TEXT];
} LinkStatus;

typedef struct {
    uint64_t key;
    uint32_t step, layer, rows;
    double arrived, began, ended;
} PastFrame;

// A traced microbatch's frames to one FFN worker.
typedef struct {
    uint8_t context[CONTEXT_BYTES];
    uint32_t step, frames, tokens, batch_frames;
    double began, ended, wire, queue, kernels;
} Visit;

typedef struct Loop Loop;

// Any thread may call these, but none during afm_stop.
EXPORT Loop *afm_start(const Setup *setup); // NULL if no memory or thread is left
// `anew`: layers or shards have changed, while none was in use. That ends all routes, and batches are timed anew.
EXPORT void afm_configure(Loop *loop, const Setup *setup, bool anew);
EXPORT int afm_confine(Loop *loop, const cpu_set_t *cores, size_t bytes, bool shared); // returns an errno
EXPORT Status afm_status(Loop *loop);
EXPORT void afm_stop(Loop *loop);
// A CPU's way to write a lane's first bell, or a batch's `done`. It acts on the word, which saves waking the thread.
EXPORT void afm_signal(Loop *loop, _Atomic uint64_t *word, uint64_t value);

// `peer` is a UCX worker's address. Returns the link's number, or UCX's error if no endpoint was asked for.
EXPORT int afm_open(Loop *loop, const LinkSetup *setup, const void *peer);
EXPORT LinkStatus afm_link(Loop *loop, int link);
EXPORT void afm_describe(Loop *loop, int link, FILE *stream); // in UCX's words
EXPORT void afm_fail(Loop *loop, int link, const char *reason);
EXPORT bool afm_close(Loop *loop, int link); // of a failed link. False while its memory is in use: news will follow

// An attention worker's. A lane is routed while it has a ready link to every shard.
EXPORT void afm_route(Loop *loop, int link, int shard);
EXPORT bool afm_routed(Loop *loop, int lane);
EXPORT void afm_begin(Loop *loop, int lane, uint32_t step, const uint8_t context[CONTEXT_BYTES], bool host_waits);
EXPORT double afm_end(Loop *loop, int lane, uint32_t step); // the step's seconds at the FFN

// An FFN worker's. The last two return how many they copied.
EXPORT bool afm_await(const Batch *batch, double seconds); // spins until `to_host`, and returns that
EXPORT int afm_history(Loop *loop, PastFrame frames[FRAMES_KEPT]);
EXPORT int afm_visits(Loop *loop, Visit visits[VISITS_KEPT]); // those that have ended since the last call
