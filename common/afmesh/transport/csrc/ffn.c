// An FFN worker's loop: collects frames, asks the policy, starts a batch, replies, and keeps account of the time.
#include <math.h>
#include <sched.h>
#include <string.h>

#include "loop.h"

// A step's last round trip is told by the next step's first bell. If none comes, these say when to stop waiting for it.
#define AFTER_LAST_LAYER_SECONDS 0.2
#define AFTER_ANY_LAYER_SECONDS 5.0
#define SLOW_BATCH_SECONDS 0.1 // from then on, ask whether the GPU has failed
enum { CUDA_NOT_READY = 600 };

static Sender *sender_of(const Link *link) { return &link->loop->ffn.senders[link - link->loop->links]; }

static void end_visit(Link *link) {
    Ffn *ffn = &link->loop->ffn;
    if (link->visit.frames) ffn->visits[ffn->visits_ended++ % VISITS_KEPT] = link->visit;
    link->visit.frames = 0;
}

static void account(Link *link, double arrived, double ended) {
    static const uint8_t untraced[CONTEXT_BYTES];
    Ffn *ffn = &link->loop->ffn;
    const Bell *bell = &link->bell;
    ffn->history[ffn->totals.frames++ % FRAMES_KEPT] =
        (PastFrame){bell->key, bell->step, bell->layer, bell->rows, arrived, ffn->began, ended};
    ffn->totals.queue += ffn->began - arrived;
    if (!memcmp(bell->context, untraced, CONTEXT_BYTES)) return;
    Visit *visit = &link->visit;
    if (!visit->frames) {
        *visit = (Visit){.step = bell->step, .began = arrived};
        memcpy(visit->context, bell->context, CONTEXT_BYTES);
    }
    visit->frames++, visit->tokens += bell->rows, visit->batch_frames += (uint32_t)ffn->decision.frames;
    visit->ended = ended, visit->queue += ffn->began - arrived, visit->kernels += ended - ffn->began;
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
    loop->ffn.totals.wire += bell->wire, link->visit.wire += bell->wire;
    if (bell->step != link->visit.step) end_visit(link);
    afm_arrive(sender, (int)(bell->layer - loop->setup.first_layer), (int)bell->rows, bell->seconds, loop->last_active);
    if (!bell->rows) afm_answer(sender, (int)loop->setup.layers, loop->last_active);
    link->out = bell->rows, loop->ffn.changed = true;
}

static void lost(Link *link) {
    *sender_of(link) = (Sender){0};
    link->loop->ffn.changed = true;
    end_visit(link);
}

// One graph for each layer and size serves any set of senders, because a table on the device names their frames.
static void launch(Loop *loop, double now) {
    const Setup *setup = &loop->setup;
    const Decision *decision = &loop->ffn.decision;
    Batch *batch = setup->batch;
    int entries = batch->frames > decision->frames ? batch->frames : decision->frames;
    bool same = true; // in steady decode it is, for every layer and step
    batch->rows = 0, batch->frames = decision->frames;
    for (int i = 0; i < entries; i++) {
        Entry entry = {0};
        if (i < decision->frames) {
            Link *link = &loop->links[decision->senders[i]];
            uint64_t frame = link->setup.device_address;
            entry = (Entry){link->bell.rows, frame, frame + (uint64_t)link->setup.capacity * setup->frame_row_bytes};
            link->users++, batch->rows += (int32_t)link->bell.rows, batch->layer = (int32_t)link->bell.layer;
        }
        same &= !memcmp(&entry, &batch->table[i], sizeof entry);
        batch->table[i] = entry;
    }
    batch->done = 0;
    loop->ffn.began = loop->last_active = now;
    flush_rows(loop);
    if (!same && setup->cuda.context) {
        size_t bytes = (size_t)entries * sizeof(Entry);
        if (!cuda_ok(loop, setup->cuda.upload(setup->device_table, batch->table, bytes, setup->stream), "copying"))
            return;
    }
    int size = 0;
    while (size < setup->sizes && setup->graph_rows[size] < batch->rows) size++;
    if (size < setup->sizes) {
        void *graph = setup->graphs[(batch->layer - (int)setup->first_layer) * setup->sizes + size];
        cuda_ok(loop, setup->cuda.launch(graph, setup->stream), "launching a batch");
    } else {
        batch->to_host = 1;
        raise_fd(setup->work_fd);
    }
}

static void decide(Loop *loop, double now) {
    Ffn *ffn = &loop->ffn;
    afm_decide(ffn->senders, loop->links_used, (int)loop->setup.layers, ffn->costs, now, &ffn->decision);
    ffn->changed = false;
    if (ffn->decision.frames) launch(loop, now);
}

// Many replies take longer than a launch, so the device gets its next batch first.
static void finish(Loop *loop, double now) {
    Ffn *ffn = &loop->ffn;
    const Decision ended = ffn->decision;
    float held[MAX_FRAMES];
    for (int i = 0; i < ended.frames; i++) {
        Link *link = &loop->links[ended.senders[i]];
        held[i] = (float)(now - sender_of(link)->since);
        if (link->state != READY) continue;
        account(link, sender_of(link)->since, now);
        afm_answer(sender_of(link), (int)loop->setup.layers, now);
    }
    int rows = loop->setup.batch->rows;
    afm_observe(ffn->costs, rows, now - ffn->began);
    ffn->totals.batches++, ffn->totals.tokens += (uint64_t)rows, ffn->totals.busy += now - ffn->began;
    loop->last_active = now;
    decide(loop, now);
    for (int i = 0; i < ended.frames; i++) {
        Link *link = &loop->links[ended.senders[i]];
        const Bell *frame = &link->bell;
        link->out = false;
        if (link->state == READY)
            link_send(link,
                      (Bell){.step = frame->step, .layer = frame->layer, .rows = frame->rows, .seconds = held[i]});
        link_release(link);
    }
}

static double turn(Loop *loop) {
    Ffn *ffn = &loop->ffn;
    const Setup *setup = &loop->setup;
    bool done = ffn->decision.frames && setup->batch->done;
    double now = clock_now();
    if (done) finish(loop, now);
    if (!ffn->decision.frames && (ffn->changed || now >= ffn->decision.until)) decide(loop, now);
    if (!ffn->decision.frames) return ffn->decision.until;
    if (!loop->spins) return INFINITY;
    if (setup->cuda.context && now - ffn->began > SLOW_BATCH_SECONDS) {
        int result = setup->cuda.query(setup->stream);
        cuda_ok(loop, result == CUDA_NOT_READY ? 0 : result, "running a batch");
    }
    return now + POLL_SECONDS;
}

const Role ffn_role = {expects, received, lost, turn};

bool afm_reload(Loop *loop, const Setup *setup) {
    lock(loop);
    bool idle = !loop->ffn.decision.frames;
    for (Link *link = loop->links; link < loop->links + loop->links_used; link++)
        idle &= link->state == UNUSED || link->state == FAILED;
    if (idle) {
        Setup *own = &loop->setup;
        own->first_layer = setup->first_layer, own->layers = setup->layers;
        own->stream = setup->stream, own->device_table = setup->device_table;
        own->graphs = setup->graphs, own->graph_rows = setup->graph_rows, own->sizes = setup->sizes;
        memset(own->batch->table, 0, sizeof own->batch->table); // as the new table on the device is
        memset(loop->ffn.costs, 0, sizeof loop->ffn.costs);
    }
    unlock(loop);
    return idle;
}

void afm_replace_graphs(Loop *loop, void *const *graphs) {
    lock(loop);
    loop->setup.graphs = graphs;
    unlock(loop);
}

void afm_spin(Loop *loop, bool spins) {
    lock(loop);
    loop->spins = spins;
    loop->unfinished = true;
    unlock(loop);
}

bool afm_await(const Batch *batch, double seconds) {
    for (double deadline = clock_now() + seconds; !batch->to_host && clock_now() < deadline;) sched_yield();
    return batch->to_host;
}

void afm_totals(Loop *loop, Totals *totals) {
    lock(loop);
    *totals = loop->ffn.totals;
    totals->running = loop->ffn.decision.frames ? (uint64_t)loop->setup.batch->rows : 0;
    unlock(loop);
}

int afm_history(Loop *loop, PastFrame frames[FRAMES_KEPT]) {
    lock(loop);
    uint64_t total = loop->ffn.totals.frames, count = total < FRAMES_KEPT ? total : FRAMES_KEPT;
    for (uint64_t i = 0; i < count; i++) frames[i] = loop->ffn.history[(total - count + i) % FRAMES_KEPT];
    unlock(loop);
    return (int)count;
}

int afm_visits(Loop *loop, Visit visits[VISITS_KEPT]) {
    lock(loop);
    Ffn *ffn = &loop->ffn;
    double now = clock_now();
    for (Link *link = loop->links; link < loop->links + loop->links_used; link++) {
        double patience =
            link->state == READY && sender_of(link)->layer ? AFTER_ANY_LAYER_SECONDS : AFTER_LAST_LAYER_SECONDS;
        if (link->state == READY && !link->out && now - link->visit.ended > patience) end_visit(link);
    }
    if (ffn->visits_ended - ffn->visits_read > VISITS_KEPT) ffn->visits_read = ffn->visits_ended - VISITS_KEPT;
    int count = 0;
    while (ffn->visits_read < ffn->visits_ended) visits[count++] = ffn->visits[ffn->visits_read++ % VISITS_KEPT];
    unlock(loop);
    return count;
}
