// An attention worker's loop: sends the frames that a lane's device has rung, and lets it go on once all are answered.
//
// A lane that lacks a link is let through every layer at once, with nothing sent. Its step is then run again.
#include <math.h>
#include <string.h>

#include "loop.h"

#define FRAME_SECONDS 120.0 // for a peer that answers pings but no frames; death and freezing show much sooner
#define ROWS_MASK ((UINT64_C(1) << LAYER_SHIFT) - 1)
#define LAYER_MASK ((UINT64_C(1) << (STEP_SHIFT - LAYER_SHIFT)) - 1)

static bool is_routed(const Loop *loop, const Lane *lane) {
    for (uint32_t shard = 0; shard < loop->setup.shards; shard++)
        if (!lane->route[shard]) return false;
    return true;
}

static void count_reply(Loop *loop, Lane *lane) {
    if (--lane->awaited) return;
    size_t slot = (lane->label >> STEP_SHIFT) % STEPS_IN_FLIGHT;
    loop->setup.signals[lane - loop->lanes][ANSWERED] = lane->label | 1;
    lane->released_at = clock_now();
    lane->step[slot].waited += lane->released_at - lane->rung_at;
    if (lane->step[slot].host_waits) raise_fd(loop->setup.work_fd);
}

static bool expects(Link *link, const Bell *bell) {
    const Bell *frame = &link->sent;
    bool same = bell->layer == frame->layer && bell->rows == frame->rows && bell->step == frame->step;
    return (link->out && same) || link_fail(link, "a reply is not to the frame that is out");
}

static void received(Link *link) {
    Loop *loop = link->loop;
    link->out = false;
    if (link->state == OPENING) {
        link->state = READY;
        return raise_fd(loop->setup.news_fd);
    }
    link->wire = (float)fmax(loop->last_active - link->sent_at - link->bell.seconds, 0);
    Lane *lane = &loop->lanes[link->setup.lane];
    if (lane->awaited == 1)
        flush_rows(loop); // not for a lost link, which a thread without the GPU's context may tell of
    count_reply(loop, lane);
}

static void lost(Link *link) {
    Lane *lane = &link->loop->lanes[link->setup.lane];
    for (uint32_t shard = 0; shard < link->loop->setup.shards; shard++)
        if (lane->route[shard] == link) lane->route[shard] = NULL;
    if (link->out && link->sent.layer != GREETING) count_reply(link->loop, lane);
    link->out = false;
}

// The label of a layer whose bells are all new, or else of the previous one.
static uint64_t rung_label(const Loop *loop, const Lane *lane, const _Atomic uint64_t *bells) {
    uint64_t label = bells[0] & ~ROWS_MASK;
    for (uint32_t i = 1; i < loop->setup.width && label != lane->label; i++)
        if ((bells[i] & ~ROWS_MASK) != label) return lane->label;
    return label;
}

static void send_layer(Loop *loop, Lane *lane, const _Atomic uint64_t *bells) {
    double now = loop->last_active = lane->rung_at = clock_now();
    Bell bell = {.step = (uint32_t)(lane->label >> STEP_SHIFT),
                 .layer = (uint32_t)(lane->label >> LAYER_SHIFT & LAYER_MASK),
                 .seconds = (float)fmin(now - lane->released_at, FRAME_SECONDS)};
    memcpy(bell.context, lane->step[bell.step % STEPS_IN_FLIGHT].context, CONTEXT_BYTES);
    lane->awaited = 1; // so that a link that fails at once cannot release the lane early
    uint32_t shards = bell.layer < loop->setup.layers && is_routed(loop, lane) ? loop->setup.width : 0;
    for (uint32_t i = 0; i < shards; i++) {
        Link *link = lane->route[loop->setup.first_shard[bell.layer] + i];
        bell.rows = (uint32_t)(bells[i] & ROWS_MASK), bell.wire = link->wire;
        if (bell.rows > link->setup.capacity) {
            link_fail(link, "a frame has %u rows, and its link carries %u", bell.rows, link->setup.capacity);
            continue;
        }
        link->out = bell.rows, link->sent_at = now, link->wire = 0;
        lane->awaited += link->out;
        link_send(link, bell);
    }
    count_reply(loop, lane);
}

static double turn(Loop *loop) {
    double deadline = INFINITY, now = clock_now();
    for (uint32_t number = 0; number < loop->setup.lanes; number++) {
        Lane *lane = &loop->lanes[number];
        const _Atomic uint64_t *bells = loop->setup.signals[number] + BELLS;
        uint64_t label = lane->awaited ? lane->label : rung_label(loop, lane, bells);
        if (label != lane->label) lane->label = label, send_layer(loop, lane, bells);
        for (uint32_t shard = 0; lane->awaited && now - lane->rung_at > FRAME_SECONDS && shard < loop->setup.shards;
             shard++)
            if (lane->route[shard] && lane->route[shard]->out)
                link_fail(lane->route[shard], "waited %.0f s for a reply", FRAME_SECONDS);
        // A GPU's bell wakes nobody.
        if (lane->steps)
            deadline = fmin(deadline, now + (loop->setup.cuda.context ? POLL_SECONDS : FRAME_SECONDS / 10));
    }
    return deadline;
}

const Role attention_role = {expects, received, lost, turn};

void afm_route(Loop *loop, int link, int shard) {
    lock(loop);
    Link *own = &loop->links[link];
    if (own->state == READY) loop->lanes[own->setup.lane].route[shard] = own;
    unlock(loop);
}

void afm_resize(Loop *loop, const Setup *setup) {
    lock(loop);
    Setup *own = &loop->setup;
    for (uint32_t lane = 0; lane < own->lanes; lane++)
        for (uint32_t shard = 0; shard < own->shards; shard++) loop->lanes[lane].route[shard] = NULL;
    own->shards = setup->shards, own->width = setup->width, own->first_shard = setup->first_shard;
    unlock(loop);
}

bool afm_routed(Loop *loop, int lane) {
    lock(loop);
    bool routed = is_routed(loop, &loop->lanes[lane]);
    unlock(loop);
    return routed;
}

void afm_begin(Loop *loop, int lane, uint32_t step, const uint8_t context[CONTEXT_BYTES], bool host_waits) {
    lock(loop);
    Lane *own = &loop->lanes[lane];
    memcpy(own->step[step % STEPS_IN_FLIGHT].context, context, CONTEXT_BYTES);
    own->step[step % STEPS_IN_FLIGHT].waited = 0, own->step[step % STEPS_IN_FLIGHT].host_waits = host_waits;
    own->steps++;
    loop->last_active = clock_now();
    loop->unfinished |= loop->setup.cuda.context != NULL;
    unlock(loop);
}

double afm_end(Loop *loop, int lane, uint32_t step) {
    lock(loop);
    loop->lanes[lane].steps--;
    double waited = loop->lanes[lane].step[step % STEPS_IN_FLIGHT].waited;
    unlock(loop);
    return waited;
}
