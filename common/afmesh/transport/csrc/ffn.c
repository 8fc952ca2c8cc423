// An FFN worker's loop: collects frames, asks the policy, starts a batch, replies, and keeps account of the time.
#include "loop.h"

// A step's last round trip is told by the next step's first bell. If none comes, these say when to stop waiting for it.
#define AFTER_LAST_LAYER_SECONDS 0.2
#define AFTER_ANY_LAYER_SECONDS 5.0
#define SLOW_BATCH_SECONDS 0.1 // from then on, ask whether the GPU has failed
enum { CUDA_NOT_READY = 600 };

static Sender *sender_of(const Link *link) { return &link->loop->senders[link - link->loop->links]; }

static void end_visit(Link *link) {
    Loop *loop = link->loop;
    if (link->visit.frames) loop->visits[loop->visits_ended++ % VISITS_KEPT] = link->visit;
    link->visit.frames = 0;
}

static void account(Link *link, double arrived, double ended) {
    static const uint8_t untraced[CONTEXT_BYTES];
    Loop *loop = link->loop;
    const Bell *bell = &link->bell;
    loop->history[loop->status.frames++ % FRAMES_KEPT] =
        (PastFrame){bell->key, bell->step, bell->layer, bell->rows, arrived, loop->began, ended};
    loop->status.queue += loop->began - arrived;
    if (!memcmp(bell->context, untraced, CONTEXT_BYTES)) return;
    Visit *visit = &link->visit;
    if (!visit->frames) {
        *visit = (Visit){.step = bell->step, .began = arrived};
        memcpy(visit->context, bell->context, CONTEXT_BYTES);
    }
    visit->frames++, visit->tokens += bell->rows, visit->batch_frames += (uint32_t)loop->decision.frames;
    visit->ended = ended, visit->queue += loop->began - arrived, visit->kernels += ended - loop->began;
}

static bool expects(Link *link, const Bell *bell) {
    const Setup *setup = &link->loop->setup;
    if (link->out) return link_fail(link, "a frame came before the reply to the one before it");
    if (bell->layer == GREETING || bell->layer - setup->first_layer < setup->layers) return true;
    return link_fail(link, "a frame is for layer %u, and this shard has %u to %u", bell->layer, setup->first_layer,
                     setup->first_layer + setup->layers - 1);
}

static void received(Link *link) {
    Loop *loop = link->loop;
    const Bell *bell = &link->bell;
    Sender *sender = sender_of(link);
    if (link->state == OPENING) { // a greeting's step is the sender's number for the link
        link->state = READY, link->setup.peers_number = bell->step, sender->lane = (int32_t)link->setup.lane;
        return link_send(link, *bell);
    }
    loop->status.wire += bell->wire, link->visit.wire += bell->wire;
    if (bell->step != link->visit.step) end_visit(link);
    afm_arrive(sender, (int)(bell->layer - loop->setup.first_layer), (int)bell->rows, bell->seconds, loop->last_active);
    if (!bell->rows) afm_answer(sender, (int)loop->setup.layers, loop->last_active);
    link->out = bell->rows, loop->changed = true;
}

static void lost(Link *link) {
    *sender_of(link) = (Sender){0};
    link->loop->changed = true;
    end_visit(link);
}

static struct Entry join_batch(Link *link, Batch *batch) {
    uint64_t frame = link->setup.device_address, rows = link->bell.rows;
    link->users++;
    batch->rows += (int32_t)rows, batch->layer = (int32_t)link->bell.layer;
    return (struct Entry){rows, frame, frame + (uint64_t)link->setup.capacity * link->loop->setup.frame_row_bytes};
}

// One graph for each layer and size serves any set of senders, because a table on the device names their frames.
static void launch(Loop *loop, double now) {
    const Setup *setup = &loop->setup;
    const Decision *decision = &loop->decision;
    Batch *batch = setup->batch;
    int entries = batch->frames > decision->frames ? batch->frames : decision->frames;
    bool same = true; // in steady decode it is, for every layer and step
    batch->rows = 0, batch->frames = decision->frames;
    for (int i = 0; i < entries; i++) {
        struct Entry entry = {0};
        if (i < decision->frames) entry = join_batch(&loop->links[decision->senders[i]], batch);
        same &= !memcmp(&entry, &batch->table[i], sizeof entry);
        batch->table[i] = entry;
    }
    batch->done = 0;
    loop->began = loop->last_active = now, loop->status.running = (uint64_t)batch->rows;
    flush_rows(loop);
    size_t bytes = setup->gpu && !same ? (size_t)entries * sizeof *batch->table : 0;
    if (bytes && !cuda_ok(loop, setup->upload(setup->device_table, batch->table, bytes, setup->stream), "copying"))
        return;
    int size = 0;
    while (size < setup->sizes && setup->graph_rows[size] < batch->rows) size++;
    if (size < setup->sizes) {
        void *graph = setup->graphs[(batch->layer - (int)setup->first_layer) * setup->sizes + size];
        cuda_ok(loop, setup->launch(graph, setup->stream), "launching a batch");
    } else {
        batch->to_host = 1;
        eventfd_write(setup->work_fd, 1);
    }
}

static void decide(Loop *loop, double now) {
    afm_decide(loop->senders, loop->links_used, (int)loop->setup.layers, loop->costs, now, &loop->decision);
    loop->changed = false;
    if (loop->decision.frames) launch(loop, now);
}

// Many replies take longer than a launch, so the device gets its next batch first.
static void finish(Loop *loop, double now) {
    const Decision ended = loop->decision;
    float held[MAX_FRAMES];
    for (int i = 0; i < ended.frames; i++) {
        Link *link = &loop->links[ended.senders[i]];
        held[i] = (float)(now - sender_of(link)->since);
        if (link->state != READY) continue;
        account(link, sender_of(link)->since, now);
        afm_answer(sender_of(link), (int)loop->setup.layers, now);
    }
    afm_observe(loop->costs, (int)loop->status.running, now - loop->began);
    loop->status.batches++, loop->status.tokens += loop->status.running, loop->status.busy += now - loop->began;
    loop->status.running = 0, loop->last_active = now;
    decide(loop, now);
    for (int i = 0; i < ended.frames; i++) {
        Link *link = &loop->links[ended.senders[i]];
        Bell reply = {.step = link->bell.step, .layer = link->bell.layer, .rows = link->bell.rows, .seconds = held[i]};
        link->out = false;
        if (link->state == READY) link_send(link, reply);
        link_release(link);
    }
}

static double turn(Loop *loop) {
    const Setup *setup = &loop->setup;
    bool done = loop->decision.frames && setup->batch->done;
    double now = clock_now();
    if (done) finish(loop, now);
    if (!loop->decision.frames && (loop->changed || now >= loop->decision.until)) decide(loop, now);
    if (!loop->decision.frames) return loop->decision.until;
    if (!setup->spins) return INFINITY;
    if (setup->gpu && now - loop->began > SLOW_BATCH_SECONDS) {
        int result = setup->query(setup->stream);
        cuda_ok(loop, result == CUDA_NOT_READY ? 0 : result, "running a batch");
    }
    return now + POLL_SECONDS;
}

const Role ffn_role = {expects, received, lost, turn};

bool afm_await(const Batch *batch, double seconds) {
    for (double deadline = clock_now() + seconds; !batch->to_host && clock_now() < deadline;) sched_yield();
    return batch->to_host;
}

int afm_history(Loop *loop, PastFrame frames[FRAMES_KEPT]) {
    LOCKED(loop);
    uint64_t total = loop->status.frames, count = total < FRAMES_KEPT ? total : FRAMES_KEPT;
    for (uint64_t i = 0; i < count; i++) frames[i] = loop->history[(total - count + i) % FRAMES_KEPT];
    return (int)count;
}

int afm_visits(Loop *loop, Visit visits[VISITS_KEPT]) {
    LOCKED(loop);
    EACH_LINK (link, loop) {
        if (link->state != READY || link->out) continue;
        double patience = sender_of(link)->layer ? AFTER_ANY_LAYER_SECONDS : AFTER_LAST_LAYER_SECONDS;
        if (clock_now() - link->visit.ended > patience) end_visit(link);
    }
    if (loop->visits_ended - loop->visits_read > VISITS_KEPT) loop->visits_read = loop->visits_ended - VISITS_KEPT;
    int count = 0;
    while (loop->visits_read < loop->visits_ended) visits[count++] = loop->visits[loop->visits_read++ % VISITS_KEPT];
    return count;
}
