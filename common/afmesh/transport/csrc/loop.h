// What the loop's own files share. All of it needs the loop's lock.
#pragma once
#include <math.h>
#include <pthread.h>
#include <string.h>
#include <sys/eventfd.h>

#include "api.h"

#define GREETING UINT32_MAX // in place of a layer: a link's first message, which comes straight back
#define POLL_SECONDS 0.0002 // between looks at a word that a GPU writes, once the thread has stopped spinning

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
    Loop *loop;
    LinkSetup setup;
    enum State state;
    char failure[TEXT];
    ucp_ep_h endpoint;
    ucp_mem_h registration;
    int users;       // its endpoint, and the transfers and batches that may touch its memory
    bool awaited;    // its peer may yet ask UCX to pair their endpoints
    bool out;        // a frame is on its way, at the FFN, or on its way back
    bool landing;    // the rows of `bell` are being received
    Bell bell, sent; // the latest that came, and that left
    float wire;
    Visit visit;
} Link;

typedef struct {
    Link *route[MAX_LINKS]; // for each shard
    uint64_t label;         // of the latest layer that was rung
    int awaited, steps;     // replies, and steps that have begun and not ended
    double rung_at, released_at;
    struct Step {
        uint8_t context[CONTEXT_BYTES];
        double waited;
        bool host_waits;
    } step[STEPS_IN_FLIGHT];
} Lane;

// What the two kinds of worker do differently.
typedef struct {
    bool (*expects)(Link *link, const Bell *bell); // fails the link if not
    void (*received)(Link *link);                  // the bell, and all its rows
    void (*lost)(Link *link);
    double (*turn)(Loop *loop); // returns when it must next be called, bells aside
} Role;

extern const Role attention_role, ffn_role;

struct Loop {
    Setup setup;
    Status status;
    const Role *role;
    pthread_t thread;
    pthread_mutex_t mutex;
    atomic_int callers; // waiting for the lock
    atomic_bool spins;  // as in `setup`, for those who do not take it
    bool shares_cores;  // with other loops, so it yields whenever nothing has come
    bool stopping;
    bool unfinished;     // UCX has work that only the thread will drive on
    bool unflushed;      // rows have landed in GPU memory
    bool closing;        // some failed link still has its endpoint
    double last_active;  // when a bell last came or left
    double asleep_until; // zero while awake
    int links_used;      // one more than the highest number
    Link links[MAX_LINKS];
    Lane lanes[MAX_LANES]; // an attention worker's

    // An FFN worker's.
    Sender senders[MAX_LINKS]; // by the link's number
    Costs costs;
    Decision decision; // has frames while a batch runs
    bool changed;      // since that decision
    double began;      // of that batch
    PastFrame history[FRAMES_KEPT];
    Visit visits[VISITS_KEPT];
    uint64_t visits_ended, visits_read;
};

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define EACH_LINK(link, loop) for (Link *link = (loop)->links; link < (loop)->links + (loop)->links_used; link++)
#define LOCKED(loop) __attribute__((cleanup(unlock), unused)) Loop *const locked = lock(loop) // to the scope's end

double clock_now(void);
Loop *lock(Loop *loop);
void unlock(Loop *const *locked); // wakes the thread, if the caller has left it work
bool cuda_ok(Loop *loop, int result, const char *what);
void flush_rows(Loop *loop); // before a kernel reads what has landed

ucs_status_t link_listen(Loop *loop, bool listening);
void link_send(Link *link, Bell bell);
__attribute__((format(printf, 2, 3))) bool link_fail(Link *link, const char *format, ...); // returns false
void link_release(Link *link);                                                             // one user less
void close_failed_endpoints(Loop *loop);
void close_all_links(Loop *loop);
