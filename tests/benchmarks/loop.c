// loop LINKS ROWS_TRAVEL: prints the FFN loop's microseconds for a frame and its reply, and the frames in a batch.
//
// A GPU worker's loop spins, so its thread's CPU time says nothing. Instead this takes each loop's lock and makes its
// passes for it: the FFN worker's on one thread, and all senders' on another. It counts the FFN's passes that had work.
#include <sched.h>
#include <sys/eventfd.h>

#include "rig.h"

enum { ROW_BYTES = 4096, LANES = 2, MOST_SENDERS = 32, MODEL_LAYERS = 48, WINDOW_FRAMES = 192, MOST_WINDOWS = 4096 };
enum { WARM_FRAMES = 1024 }; // of each sender, by when every page of its shared-memory ring has been touched
#define TIMED_SECONDS 0.4

static Batch batch;
static Loop *ffn, *senders[MOST_SENDERS];
static _Atomic uint64_t signals[MOST_SENDERS][LANES][BELLS + 1];
static int count;

static int succeed(void *handle) { return 0; }
static int upload(void *target, const void *source, size_t bytes, void *stream) { return 0; }
static int launch(void *graph, void *stream) { return batch.done = 1, 0; }

static Loop *start(Setup setup, Ucx *ucx) {
    *ucx = ucx_start();
    setup.context = ucx->context, setup.worker = ucx->worker, setup.layers = MODEL_LAYERS;
    setup.wake_fd = eventfd(0, EFD_NONBLOCK), setup.news_fd = setup.work_fd = eventfd(0, EFD_NONBLOCK);
    setup.frame_row_bytes = ROW_BYTES + 64, setup.reply_row_bytes = ROW_BYTES;
    Loop *loop = afm_start(&setup);
    CHECK(loop);
    return loop;
}

static int open_end(Loop *loop, const Ucx *peer, LinkSetup setup) {
    setup.memory = aligned_alloc(ROW_BYTES, 3 * ROW_BYTES), setup.capacity = 1;
    setup.device_address = (uint64_t)memset(setup.memory, 1, 3 * ROW_BYTES);
    int number = afm_open(loop, &setup, peer->address);
    CHECK(number >= 0);
    return number;
}

static void *send_frames(void *unused) {
    static uint64_t rung[MOST_SENDERS][LANES];
    for (int i = 0; i < count; i++) lock(senders[i]);
    for (int idle = 0;; idle++) {
        for (int i = 0; i < count; i++) {
            while (ucp_worker_progress(senders[i]->setup.worker)) idle = 0;
            for (int lane = 0; lane < LANES; lane++) {
                if (rung[i][lane] && !signals[i][lane][ANSWERED]) continue;
                uint64_t next = MODEL_LAYERS + rung[i][lane]++;
                signals[i][lane][ANSWERED] = 0;
                signals[i][lane][BELLS] = next / MODEL_LAYERS << STEP_SHIFT | next % MODEL_LAYERS << LAYER_SHIFT | 1;
            }
            attention_role.turn(senders[i]);
        }
        if (idle > 100) sched_yield();
    }
    return unused;
}

static double time_a_window(void) {
    const Status *totals = &ffn->status;
    uint64_t first = totals->frames;
    double spent = 0, before = clock_now();
    for (int idle = 0; totals->frames < first + WINDOW_FRAMES; idle++) {
        bool worked = ffn->decision.frames || before >= ffn->decision.until;
        worked |= ucp_worker_progress(ffn->setup.worker) > 0;
        ffn_role.turn(ffn);
        if (!worked && idle > 1000) sched_yield();
        double now = clock_now();
        if (worked) spent += now - before, idle = 0;
        before = now;
    }
    return spent / (double)(totals->frames - first);
}

static int ascending(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

int main(int argument_count, char **arguments) {
    static void *graphs[MODEL_LAYERS];
    static const uint32_t first_shard[MODEL_LAYERS];
    static double windows[MOST_WINDOWS];
    CHECK(argument_count == 3 && atoi(arguments[1]) <= LANES * MOST_SENDERS);
    count = atoi(arguments[1]) / LANES;
    Ucx far, near;
    ffn = start((Setup){.spins = true,
                        .gpu = &batch,
                        .set_context = succeed,
                        .launch = launch,
                        .upload = upload,
                        .query = succeed,
                        .batch = &batch,
                        .graphs = graphs,
                        .graph_rows = (int32_t[]){MAX_ROWS},
                        .sizes = 1},
                &far);
    for (int i = 0; i < count; i++) {
        senders[i] = start((Setup){.lanes = LANES,
                                   .shards = 1,
                                   .width = 1,
                                   .first_shard = first_shard,
                                   .signals = {signals[i][0], signals[i][1]}},
                           &near);
        for (uint32_t lane = 0; lane < LANES; lane++) {
            LinkSetup link = {.key = 1, .lane = lane, .shortcut = !atoi(arguments[2])};
            link.peers_number = (uint32_t)open_end(ffn, &near, link);
            int number = open_end(senders[i], &far, link);
            AWAIT(afm_link(senders[i], number).state == READY);
            afm_route(senders[i], number, 0);
        }
    }
    lock(ffn);
    pthread_create(&(pthread_t){0}, NULL, send_frames, NULL);
    while (ffn->status.frames < (uint64_t)count * WARM_FRAMES) time_a_window();
    Status before = ffn->status;
    size_t timed = 0;
    for (double began = clock_now(); clock_now() < began + TIMED_SECONDS && timed < MOST_WINDOWS;)
        windows[timed++] = time_a_window();
    qsort(windows, timed, sizeof *windows, ascending);
    Status after = ffn->status;
    printf("%f %f\n", windows[timed / 2] * 1e6,
           (double)(after.frames - before.frames) / (double)(after.batches - before.batches));
    fflush(stdout);
    _exit(0);
}
