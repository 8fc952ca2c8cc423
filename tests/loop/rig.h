// Workers in one process: real loops over real UCX, with threads and fakes in place of devices.
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "loop.h"

#define CHECK(condition, ...)                                                                                          \
    do {                                                                                                               \
        if (condition) break;                                                                                          \
        fprintf(stderr, "%s:%d: not so: %s. ", __FILE__, __LINE__, #condition);                                        \
        fprintf(stderr, " " __VA_ARGS__);                                                                              \
        _exit(1);                                                                                                      \
    } while (0)
#define AWAIT(condition)                                                                                               \
    for (time_t began_ = time(NULL); !(condition); usleep(100)) CHECK(time(NULL) < began_ + 60, #condition)

// A full frame is pulled, a tenth of one comes in several pieces, and a few rows come whole.
enum { ROW_WORDS = 32, REPLY_BYTES = 8 * ROW_WORDS, FRAME_BYTES = REPLY_BYTES + 64, CAPACITY = 1100 };
enum { LAYERS = 4, MAX_SHARDS = 4, LINKS = 64, SIZES = 3 };
extern const int32_t GRAPH_ROWS[SIZES];

typedef enum { CPU, GPU, SHORTCUT } Kind; // where a worker computes, and for a GPU how its rows travel

typedef struct {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
} Ucx;

typedef struct {
    Ucx ucx;
    Kind kind;
    Setup setup;
    Loop *loop;
    Role role; // the loop's own, but for noting what lands
    atomic_bool unflushed[LINKS];
    atomic_int send_microseconds; // a pause after each message

    // An attention worker's.
    _Atomic uint64_t signals[MAX_LANES][BELLS + MAX_SHARDS];
    uint32_t first_shard[LAYERS];
    pthread_mutex_t opening;
    uint32_t skipped[MAX_SHARDS];

    // An FFN worker's.
    int shard;
    Batch batch;
    struct Entry device_table[MAX_FRAMES];
    void *graphs[LAYERS * SIZES];
    pthread_t device;
    atomic_bool launched, stopping, stalled;
    atomic_int pass_microseconds; // what any batch takes, as for reading the weights
    atomic_int launches, uploads, on_host, merged;
    atomic_int launch_error, upload_error, query_error, flush_error;
} Worker;

typedef struct {
    Worker *worker;
    int number;
    char *memory;
    uint64_t key;
} End;

typedef struct {
    End near, far; // the attention worker's and the FFN worker's
} Pair;

// One lane of one attention worker.
typedef struct {
    Worker *worker;
    uint32_t lane, step;
    Pair pairs[MAX_SHARDS];
} Driver;

void seed_thread(uint64_t stream);
uint64_t random_word(void);
uint32_t below(uint32_t bound);
void skip_seconds(int seconds); // of the loops' clock

Ucx ucx_start(void);
void ucx_stop(Ucx *ucx);
Worker *attention_start(Kind kind, uint32_t lanes, uint32_t stages, uint32_t width);
Worker *ffn_start(Kind kind, int shard, uint32_t first_layer, uint32_t layers);
void ffn_move(Worker *worker, uint32_t first_layer, uint32_t layers);
void worker_stop(Worker *worker);

End end_open(Worker *worker, const Ucx *peer, LinkSetup setup); // with slots of its own, unless `setup` has some
enum State end_state(End end);
bool end_says(End end, const char *words);
void end_close(End end); // leaves its memory
Pair pair_open(Worker *attention, uint32_t lane, Worker *ffn);
bool pair_broken(Pair pair);
bool pair_ready(Pair pair); // waits for the greeting; false if an end fails first
void pair_close(Pair pair);
void abandon_open(Worker *attention, Worker *ffn); // the FFN worker accepts a link, and its answer is lost

void route(Driver *driver, int shard, Worker *ffn);
void unroute(Driver *driver);
uint64_t ring(Driver *driver, uint32_t layer, const uint32_t *rows); // returns the label
bool answered(Driver *driver, uint64_t label);
bool exchange(Driver *driver, uint32_t layer, const uint32_t *rows); // checks the replies; false if a link was lost
bool run_step(Driver *driver, uint32_t rows);

// Each scenario is a function of this kind, which main.c names.
typedef void Scenario(Kind kind);
Scenario experts, tensors, stages, opposite_order, chaos, abandoned_links, frozen_peer, late_rows, fuzz_ffn,
    fuzz_attention, graphs, another_shard, cuda_errors;
extern uint64_t seed;
