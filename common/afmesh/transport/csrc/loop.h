// The loop: the one thread of a worker that moves frames. It never calls Python. native.py mirrors what is exported.
//
// A message is a bell, with its rows unless the link is a shortcut. The receiver checks the bell, and only then lets
// the rows into its slot. So no peer writes to a worker's memory over UCX, and one that was given up can change
// nothing.
#pragma once
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>
#include <ucp/api/ucp.h>

#include "merging.h"

enum { CONTEXT_BYTES = 24, STEPS_IN_FLIGHT = 4, MAX_LANES = 8, FRAMES_KEPT = 2048, VISITS_KEPT = 8192, TEXT = 160 };
// A bell in a lane's signals is step | layer | rows. Its label is the same without the rows.
enum { STEP_SHIFT = 36, LAYER_SHIFT = 21, ANSWERED = 0, BELLS = 8 };
#define GREETING UINT32_MAX // in place of a layer: a link's first message, which comes straight back

typedef struct {
    uint64_t key;  // the link's, which no other process knows
    uint32_t link; // the receiver's number for it
    uint32_t step, layer;
    uint32_t rows; // zero: the sender has none for this shard, and wants no reply
    float seconds; // of a frame: its sender's time since the previous layer. Of a reply: the frame's time at the FFN
    float wire;    // the previous frame's round trip, less its time at the FFN
    uint8_t context[CONTEXT_BYTES]; // of the microbatch's span, or zeros
} Bell;

typedef struct {
    uint64_t rows, frame, reply; // the addresses are as the worker's kernels see them
} Entry;

// The FFN worker's running batch, in memory that its device can reach.
typedef struct {
    _Atomic uint64_t done;   // raised by whatever computes it
    _Atomic int32_t to_host; // no graph can run it, so Python must
    int32_t layer, frames, rows;
    Entry table[MAX_FRAMES];
} Batch;

// Calls of the CUDA driver's. All are NULL on a CPU.
typedef struct {
    int (*set_context)(void *context);
    int (*launch)(void *graph, void *stream);
    int (*upload)(void *target, const void *source, size_t bytes, void *stream);
    int (*query)(void *stream);
    int (*flush)(int target, int scope); // NULL unless the NIC's writes to this GPU need it
    void *context;
} Cuda;

typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
    Cuda cuda;
    int32_t news_fd; // an eventfd, raised when a link's state changes or the loop fails
    int32_t work_fd; // another, raised for the thread that computes
    uint32_t frame_row_bytes, reply_row_bytes;
    uint32_t first_layer, layers;

    // An attention worker's. A layer goes to `width` shards, from `first_shard[layer]` on.
    uint32_t lanes, shards, width;
    const uint32_t *first_shard;
    _Atomic uint64_t *signals[MAX_LANES]; // each lane's words: ANSWERED, and a bell for each of those shards

    // An FFN worker's.
    Batch *batch;
    void *stream, *device_table;
    void *const *graphs;       // [layers, sizes]
    const int32_t *graph_rows; // ascending
    int32_t sizes;
} Setup;

typedef struct {
    const void *address; // of the peer's UCX worker
    char *memory;        // `capacity` rows of a frame, and then as many of a reply
    uint64_t device_address, key;
    uint32_t capacity, lane, peers_number;
    uint32_t skipped; // endpoints that the peer has made to this worker, for links that never opened here
    bool on_gpu, shortcut;
} LinkSetup;

typedef enum { UNUSED, OPENING, READY, FAILED } State;

typedef struct {
    uint64_t frames, batches, tokens;
    double busy, queue, wire;
    uint64_t running; // the rows of the batch that is under way, if any
} Totals;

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
EXPORT Loop *afm_start(const Setup *setup, char error[TEXT]);
EXPORT void afm_stop(Loop *loop);
EXPORT const char *afm_error(Loop *loop); // why the loop cannot go on, or ""
// A CPU's way to write a lane's first bell, or a batch's `done`. It acts on the word, which saves waking the thread.
EXPORT void afm_signal(Loop *loop, _Atomic uint64_t *word, uint64_t value);

// Returns the link's number, or -1 if it did not ask UCX for an endpoint.
EXPORT int afm_open(Loop *loop, const LinkSetup *setup, char error[TEXT]);
EXPORT State afm_state(Loop *loop, int link, char failure[TEXT]);
EXPORT void afm_describe(Loop *loop, int link, char *text, size_t size); // in UCX's words
EXPORT void afm_fail(Loop *loop, int link, const char *reason);
EXPORT bool afm_close(Loop *loop, int link); // of a failed link. False while its memory is in use: news will follow

// An attention worker's. A lane is routed while it has a ready link to every shard.
EXPORT void afm_route(Loop *loop, int link, int shard);
// Takes another layout's `shards`, `width` and `first_shard`, while no step runs. Every link must be routed again.
EXPORT void afm_resize(Loop *loop, const Setup *setup);
EXPORT bool afm_routed(Loop *loop, int lane);
EXPORT void afm_begin(Loop *loop, int lane, uint32_t step, const uint8_t context[CONTEXT_BYTES], bool host_waits);
EXPORT double afm_end(Loop *loop, int lane, uint32_t step); // the step's seconds at the FFN

// An FFN worker's. The last two return how many they copied.
// Takes the layers, stream, table and graphs of another shard. False, with nothing changed, while a link is in use.
EXPORT bool afm_reload(Loop *loop, const Setup *setup);
EXPORT void afm_replace_graphs(Loop *loop, void *const *graphs); // a batch that runs keeps its own
// Whether a CPU worker's loop spins between frames, as a GPU worker's does.
EXPORT void afm_spin(Loop *loop, bool spins);
EXPORT bool afm_await(const Batch *batch, double seconds); // spins until `to_host`, and returns that
EXPORT void afm_totals(Loop *loop, Totals *totals);
EXPORT int afm_history(Loop *loop, PastFrame frames[FRAMES_KEPT]);
EXPORT int afm_visits(Loop *loop, Visit visits[VISITS_KEPT]); // those that have ended since the last call

// The rest is shared by the loop's own files, and needs its lock.

typedef struct {
    Loop *loop;
    LinkSetup setup;
    State state;
    char failure[TEXT];
    ucp_ep_h endpoint;
    ucp_mem_h registration;
    int users;    // its endpoint, and the transfers and batches that may touch its memory
    bool awaited; // its peer may yet ask UCX to pair their endpoints
    bool out;     // a frame is on its way, at the FFN, or on its way back
    bool landing; // the rows of `bell` are being received
    Bell bell;    // the latest that came
    Bell sent;    // the latest that left
    double sent_at;
    float wire;
    Visit visit;
} Link;

typedef struct {
    Link *route[MAX_LINKS]; // for each shard
    uint64_t label;         // of the latest layer that was rung
    int awaited;            // replies
    int steps;              // begun and not ended
    double rung_at, released_at;
    struct {
        uint8_t context[CONTEXT_BYTES];
        double waited;
        bool host_waits;
    } step[STEPS_IN_FLIGHT];
} Lane;

typedef struct {
    Sender senders[MAX_LINKS]; // by the link's number
    Costs costs;
    Decision decision; // has frames while a batch runs
    bool changed;      // since that decision
    double began;
    Totals totals;
    PastFrame history[FRAMES_KEPT];
    Visit visits[VISITS_KEPT];
    uint64_t visits_ended, visits_read;
} Ffn;

// What the two kinds of worker do differently.
typedef struct {
    bool (*expects)(Link *link, const Bell *bell); // fails the link if not
    void (*received)(Link *link);                  // the bell, and all its rows
    void (*lost)(Link *link);
    double (*turn)(Loop *loop); // returns when it must next be called, bells aside
} Role;

extern const Role attention_role, ffn_role;

// clang-format off
#define UCX_CALLS(X) \
    X(ucp_am_recv_data_nbx) X(ucp_am_send_nbx) X(ucp_ep_close_nbx) X(ucp_ep_create) X(ucp_ep_print_info) \
    X(ucp_mem_map) X(ucp_mem_unmap) X(ucp_request_free) X(ucp_worker_arm) X(ucp_worker_get_efd) \
    X(ucp_worker_progress) X(ucp_worker_set_am_recv_handler) X(ucs_status_string)
// clang-format on
#define UCX_POINTER(name) __typeof__(name) *name; // NOLINT(bugprone-macro-parentheses)

struct Loop {
    Setup setup;
    const Role *role;
    UCX_CALLS(UCX_POINTER)
    pthread_t thread;
    pthread_mutex_t mutex;
    atomic_int callers; // waiting for the lock
    atomic_bool spins;  // and looks at the words that it waits for, which wake nobody
    int ucx_fd, wake_fd;
    bool stopping;
    bool unfinished;     // UCX has work that only the thread will drive on
    bool unflushed;      // rows have landed in GPU memory
    bool closing;        // some failed link still has its endpoint
    double jammed;       // the seconds for which UCX has neither delivered nor slept
    double last_active;  // when a bell last came or left
    double asleep_until; // zero while awake
    char error[TEXT];
    int links_used; // one more than the highest number
    Link links[MAX_LINKS];
    Lane lanes[MAX_LANES];
    Ffn ffn;
};

#define POLL_SECONDS 0.0002 // between looks at a word that a GPU writes, once the thread has stopped spinning

double clock_now(void);
void lock(Loop *loop);
void unlock(Loop *loop); // wakes the thread, if the caller has left it work
void raise_fd(int fd);
bool cuda_ok(Loop *loop, int result, const char *what);
void flush_rows(Loop *loop); // before a kernel reads what has landed

ucs_status_t link_listen(Loop *loop, bool listening);
void link_send(Link *link, Bell bell);
__attribute__((format(printf, 2, 3))) bool link_fail(Link *link, const char *format, ...); // returns false
void link_release(Link *link);                                                             // one user less
void close_failed_endpoints(Loop *loop);
void close_all_links(Loop *loop);
