// Starts workers, and stands in for an FFN worker's device and for the CUDA driver, which checks how it is called.
#include "rig.h"

const int32_t GRAPH_ROWS[SIZES] = {2, 16, 256};
static _Thread_local Worker *current; // as a CUDA context is

static void *graph_of(int layer, int size) { return (void *)(uintptr_t)(1000 + 10 * layer + size); }

static int set_context(void *context) { return current = context, 0; }

static int upload(void *target, const void *source, size_t bytes, void *stream) {
    CHECK(stream == current && target == current->device_table && bytes <= sizeof current->device_table);
    CHECK(memcmp(target, source, bytes), "the table has not changed");
    memcpy(target, source, bytes);
    current->uploads++;
    return current->upload_error;
}

static int launch(void *graph, void *stream) {
    int size = 0;
    while (size < SIZES && GRAPH_ROWS[size] < current->batch.rows) size++;
    CHECK(stream == current && size < SIZES && graph == graph_of(current->batch.layer, size));
    current->launches++;
    if (current->launch_error) return current->launch_error;
    current->launched = true;
    eventfd_write(current->setup.work_fd, 1);
    return 0;
}

static int query(void *stream) { return ((Worker *)stream)->query_error; }

static int flush(int target, int scope) {
    CHECK(current, "this thread has no context");
    CHECK(current->kind == GPU && target == 0 && scope == 100);
    for (int i = 0; i < LINKS; i++) current->unflushed[i] = false;
    return current->flush_error;
}

static void note_rows(Link *link) {
    Worker *worker = link->loop->setup.stream;
    if (worker->kind == GPU && link->bell.rows) worker->unflushed[link - link->loop->links] = true;
    (worker->setup.batch ? &ffn_role : &attention_role)->received(link);
}

// The fake GPU's memory is the host's, so UCX is told that. The linker sends these two calls here.
__typeof__(ucp_mem_map) __real_ucp_mem_map;
__typeof__(ucp_am_send_nbx) __real_ucp_am_send_nbx;

ucs_status_t __wrap_ucp_mem_map(ucp_context_h context, const ucp_mem_map_params_t *asked, ucp_mem_h *registration) {
    ucp_mem_map_params_t memory = *asked;
    memory.memory_type = UCS_MEMORY_TYPE_HOST;
    return __real_ucp_mem_map(context, &memory, registration);
}

ucs_status_ptr_t __wrap_ucp_am_send_nbx(ucp_ep_h endpoint, unsigned id, const void *header, size_t header_bytes,
                                        const void *rows, size_t bytes, const ucp_request_param_t *asked) {
    ucp_request_param_t how = *asked;
    how.memory_type = UCS_MEMORY_TYPE_HOST;
    CHECK(!current || current->kind != SHORTCUT || !bytes);
    ucs_status_ptr_t request = __real_ucp_am_send_nbx(endpoint, id, header, header_bytes, rows, bytes, &how);
    if (current && current->send_microseconds) usleep((useconds_t)current->send_microseconds);
    return request;
}

static Worker *start(Worker *worker, Kind kind) {
    Setup *setup = &worker->setup;
    worker->ucx = ucx_start(), worker->kind = kind;
    setup->context = worker->ucx.context, setup->worker = worker->ucx.worker, setup->stream = worker;
    setup->news_fd = eventfd(0, EFD_NONBLOCK), setup->wake_fd = eventfd(0, EFD_NONBLOCK),
    setup->work_fd = eventfd(0, 0);
    setup->frame_row_bytes = FRAME_BYTES, setup->reply_row_bytes = REPLY_BYTES;
    if (kind != CPU) {
        setup->gpu = worker, setup->spins = true, setup->set_context = set_context;
        setup->launch = launch, setup->upload = upload, setup->query = query, setup->flush = flush;
    }
    Loop *loop = worker->loop = afm_start(setup);
    CHECK(loop);
    LOCKED(loop);
    worker->role = *loop->role, worker->role.received = note_rows, loop->role = &worker->role;
    return worker;
}

Worker *attention_start(Kind kind, uint32_t lanes, uint32_t stages, uint32_t width) {
    Worker *worker = calloc(1, sizeof *worker);
    worker->setup = (Setup){
        .layers = LAYERS, .lanes = lanes, .shards = stages * width, .width = width, .first_shard = worker->first_shard};
    for (uint32_t layer = 0; layer < LAYERS; layer++) worker->first_shard[layer] = layer * stages / LAYERS * width;
    for (uint32_t lane = 0; lane < lanes; lane++) worker->setup.signals[lane] = worker->signals[lane];
    pthread_mutex_init(&worker->opening, NULL);
    return start(worker, kind);
}

static void check_flushed(Worker *worker, struct Entry entry) {
    LOCKED(worker->loop);
    for (int i = 0; i < worker->loop->links_used; i++)
        if (worker->loop->links[i].setup.device_address == entry.frame) CHECK(!worker->unflushed[i]);
}

// A reply's word is its frame's, plus a number for the layer and the shard.
static void compute(Worker *worker) {
    const struct Entry *table = worker->kind == CPU ? worker->batch.table : worker->device_table;
    uint64_t rows = 0, added = (uint64_t)(100 * worker->batch.layer + worker->shard + 1);
    for (const struct Entry *entry = table; entry < table + MAX_FRAMES; rows += entry++->rows) {
        if (entry->rows && worker->kind == GPU) check_flushed(worker, *entry);
        for (uint64_t row = 0; row < entry->rows; row++) {
            const uint64_t *in = (uint64_t *)(entry->frame + row * FRAME_BYTES);
            uint64_t *out = (uint64_t *)(entry->reply + row * REPLY_BYTES);
            for (int i = 0; i < ROW_WORDS; i++) out[i] = in[i] + added;
        }
    }
    CHECK(rows == (uint64_t)worker->batch.rows);
    worker->merged += worker->batch.frames > 1;
}

static void spin(Worker *worker, bool spins) {
    worker->setup.spins = spins;
    afm_configure(worker->loop, &worker->setup, false);
}

static void *run_device(void *argument) {
    Worker *worker = argument;
    seed_thread(1000 + (uint64_t)worker->shard);
    for (eventfd_t count; !eventfd_read(worker->setup.work_fd, &count) && !worker->stopping;) {
        bool on_host = atomic_exchange(&worker->batch.to_host, 0);
        CHECK(on_host != atomic_exchange(&worker->launched, false));
        CHECK(!on_host || worker->kind == CPU || worker->batch.rows > GRAPH_ROWS[SIZES - 1]);
        worker->on_host += on_host;
        if (!below(4)) usleep(below(500));
        if (worker->pass_microseconds) usleep((useconds_t)worker->pass_microseconds);
        AWAIT(!worker->stalled);
        compute(worker);
        if (worker->kind == CPU && !below(16)) spin(worker, !below(4));
        worker->kind == CPU ? afm_signal(worker->loop, &worker->batch.done, 1) : (void)(worker->batch.done = 1);
    }
    return NULL;
}

static void capture(Worker *worker, uint32_t first_layer, uint32_t layers) {
    for (int i = 0; i < (int)layers * SIZES; i++) worker->graphs[i] = graph_of((int)first_layer + i / SIZES, i % SIZES);
}

Worker *ffn_start(Kind kind, int shard, uint32_t first_layer, uint32_t layers) {
    Worker *worker = calloc(1, sizeof *worker);
    worker->shard = shard, worker->query_error = 600;
    worker->setup = (Setup){.first_layer = first_layer,
                            .layers = layers,
                            .batch = &worker->batch,
                            .device_table = worker->device_table,
                            .graphs = worker->graphs,
                            .graph_rows = GRAPH_ROWS,
                            .sizes = kind == CPU ? 0 : SIZES};
    capture(worker, first_layer, layers);
    start(worker, kind);
    pthread_create(&worker->device, NULL, run_device, worker);
    return worker;
}

void ffn_move(Worker *worker, uint32_t first_layer, uint32_t layers) {
    worker->setup.first_layer = first_layer, worker->setup.layers = layers;
    capture(worker, first_layer, layers);
    afm_configure(worker->loop, &worker->setup, true);
    LOCKED(worker->loop);
    CHECK(!memcmp(worker->loop->costs, (Costs){0}, sizeof(Costs)), "it keeps the former shard's times");
}

void worker_stop(Worker *worker) {
    if (worker->setup.batch) {
        worker->stopping = true;
        eventfd_write(worker->setup.work_fd, 1);
        pthread_join(worker->device, NULL);
    }
    afm_stop(worker->loop);
    ucx_stop(&worker->ucx);
    close(worker->setup.news_fd), close(worker->setup.wake_fd), close(worker->setup.work_fd);
    free(worker);
}
