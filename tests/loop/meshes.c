// Whole meshes under load: every reply is right, every lane gets on, and a link that fails does so alone.
#include "rig.h"

enum { SENDERS = 3, LANES = 2, STEPS = 12, FAULTS = 60 };

typedef struct {
    uint32_t senders, lanes, stages, width;
    bool by_expert; // a shard gets some of the rows, or none
    bool crossed;   // the second sender reaches the shards in the opposite order
    bool faulty;
} Shape;

static Shape shape;
static Worker *attention[SENDERS], *ffn[MAX_SHARDS];
static Driver drivers[SENDERS * LANES];
static atomic_int unfinished, reopened;
static atomic_bool calm; // no more links will be made to fail
static atomic_bool over;

static Worker *ffn_of(const Driver *driver, uint32_t shard) {
    return ffn[shape.crossed && driver->worker == attention[1] ? shape.width - 1 - shard : shard];
}

static void mend(Driver *driver) {
    for (uint32_t shard = 0; shard < shape.stages * shape.width; shard++) {
        for (Pair *pair = &driver->pairs[shard]; pair_broken(*pair); reopened++) {
            LinkStatus near = afm_link(pair->near.worker->loop, pair->near.number);
            LinkStatus far = afm_link(pair->far.worker->loop, pair->far.number);
            CHECK(!strcmp(near.failure, "a fault") || !strcmp(far.failure, "a fault"), "'%s' and '%s'", near.failure,
                  far.failure);
            pair_close(*pair);
            if (!below(3)) abandon_open(driver->worker, ffn_of(driver, shard));
            route(driver, (int)shard, ffn_of(driver, shard));
        }
    }
}

static bool random_step(Driver *driver) {
    uint32_t tokens = below(5) ? 1 + below(12) : 1 + below(CAPACITY), rows[MAX_SHARDS];
    bool whole = true;
    afm_begin(driver->worker->loop, (int)driver->lane, ++driver->step, (uint8_t[CONTEXT_BYTES]){1}, false);
    for (uint32_t layer = 0; layer < LAYERS; layer++) {
        for (uint32_t i = 0; i < shape.width; i++)
            rows[i] = !shape.by_expert ? tokens : below(3) ? below(tokens + 1) : 0;
        if (!below(3)) usleep(below(1000));
        whole &= exchange(driver, layer, rows);
    }
    afm_end(driver->worker->loop, (int)driver->lane, driver->step);
    return whole;
}

// Goes on until every lane has had its steps, so that one that starves is not saved by the others' leaving.
static void *drive(void *argument) {
    Driver *driver = argument;
    seed_thread(1 + (uint64_t)(driver - drivers));
    for (uint32_t shard = 0; shard < shape.stages * shape.width; shard++)
        route(driver, (int)shard, ffn_of(driver, shard));
    for (int steps = 0; !over;) {
        mend(driver);
        if (random_step(driver) && calm && ++steps == STEPS) unfinished--;
    }
    mend(driver);
    return NULL;
}

static void cause_fault(void) {
    static PastFrame frames[FRAMES_KEPT];
    static Visit visits[VISITS_KEPT];
    Worker *worker = below(2) ? attention[below(shape.senders)] : ffn[below(shape.stages * shape.width)];
    usleep(below(10000));
    if (below(4))
        afm_fail(worker->loop, (int)below(shape.senders * shape.lanes), "a fault");
    else
        lock(worker->loop), usleep(below(20000)), unlock(&worker->loop);
    if (worker->setup.batch) afm_history(worker->loop, frames), afm_visits(worker->loop, visits);
}

// The policy holds a frame for about a pass over the weights. So while passes are far shorter than a time slice, or
// than a crossed sender's pause, frames meet only by chance.
static void make_merging_pay(void) {
    for (uint32_t i = 0; i < shape.stages * shape.width; i++) ffn[i]->pass_microseconds = 10000;
}

static int merged_batches(void) {
    int merged = 0;
    for (uint32_t i = 0; i < shape.stages * shape.width; i++) merged += ffn[i]->merged;
    return merged;
}

static void run_mesh(Kind kind, Shape asked) {
    shape = asked;
    calm = !shape.faulty;
    unfinished = (int)(shape.senders * shape.lanes);
    uint32_t shards = shape.stages * shape.width, layers = LAYERS / shape.stages, lanes = shape.senders * shape.lanes;
    for (uint32_t i = 0; i < shards; i++) ffn[i] = ffn_start(kind, (int)i, i / shape.width * layers, layers);
    if (shape.crossed) make_merging_pay();
    for (uint32_t i = 0; i < shape.senders; i++) {
        attention[i] = attention_start(kind, shape.lanes, shape.stages, shape.width);
        attention[i]->send_microseconds = shape.crossed ? 1000 : 0;
    }
    pthread_t threads[SENDERS * LANES];
    for (uint32_t i = 0; i < lanes; i++) {
        drivers[i] = (Driver){.worker = attention[i / shape.lanes], .lane = i % shape.lanes};
        pthread_create(&threads[i], NULL, drive, &drivers[i]);
    }
    for (time_t began = time(NULL); shape.faulty && reopened < FAULTS; cause_fault()) CHECK(time(NULL) < began + 120);
    calm = true;
    AWAIT(!unfinished);
    // Two senders that are never held stay a pass apart, and merge in hardly any layer.
    if (shape.crossed) CHECK(merged_batches() >= (int)shards * STEPS * LAYERS / 4, "%d", merged_batches());
    make_merging_pay();
    AWAIT(merged_batches());
    over = true;
    for (uint32_t i = 0; i < lanes; i++) pthread_join(threads[i], NULL);
    for (uint32_t i = 0; i < lanes; i++) unroute(&drivers[i]);
    for (uint32_t i = 0; i < shape.senders; i++) worker_stop(attention[i]);
    for (uint32_t i = 0; i < shards; i++) worker_stop(ffn[i]);
}

void experts(Kind kind) { run_mesh(kind, (Shape){SENDERS, LANES, .stages = 1, .width = 3, .by_expert = true}); }
void tensors(Kind kind) { run_mesh(kind, (Shape){SENDERS, LANES, .stages = 1, .width = 2}); }
void stages(Kind kind) { run_mesh(kind, (Shape){SENDERS, LANES, .stages = 2, .width = 2, .by_expert = true}); }
void opposite_order(Kind kind) { run_mesh(kind, (Shape){2, 1, .stages = 1, .width = 2, .crossed = true}); }
void chaos(Kind kind) { run_mesh(kind, (Shape){2, LANES, .stages = 1, .width = 2, .by_expert = true, .faulty = true}); }
