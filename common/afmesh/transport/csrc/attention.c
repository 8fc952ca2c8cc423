// An attention worker's loop: sends the frames that a lane's device has rung, and lets it go on once all are answered.
//
// A lane that lacks a link is let through every layer at once, with nothing sent. Its step is then run again.
#include "loop.h"

#define FRAME_SECONDS 120.0 // for a peer that answers pings but no frames; death and freezing show much sooner
#define ROWS_MASK ((UINT64_C(1) << LAYER_SHIFT) - 1)
#define LAYER_MASK ((UINT64_C(1) << (STEP_SHIFT - LAYER_SHIFT)) - 1)

static bool is_routed(const Loop *loop, const Lane *lane) {
    for (uint32_t shard = 0; shard < loop->setup.shards; shard++)
        if (!lane->route[shard]) return false;
    return true;
}

static struct Step *step_of(Lane *lane, uint64_t step) { return &lane->step[step % STEPS_IN_FLIGHT]; }

static void count_reply(Loop *loop, Lane *lane) {
    if (--lane->awaited) return;
    struct Step *step = step_of(lane, lane->label >> STEP_SHIFT);
    loop->setup.signals[lane - loop->lanes][ANSWERED] = lane->label | 1;
    lane->released_at = clock_now();
    step->waited += lane->released_at - lane->rung_at;
    if (step->host_waits) eventfd_write(loop->setup.work_fd, 1);
}

static bool expects(Link *link, const Bell *bell) {
    const Bell *frame = &link->sent;
    bool same = bell->layer == frame->layer && bell->rows == frame->rows && bell->step == frame->step;
    return (link->out && same) || link_fail(link, "a reply is not to the frame that is out");
}

static void received(Link *link) {
    Loop *loop = link->loop;
    Lane *lane = &loop->lanes[link->setup.lane];
    link->out = false;
    if (link->state == OPENING) {
        link->state = READY;
        return (void)eventfd_write(loop->setup.news_fd, 1);
    }
    link->wire = (float)fmax(loop->last_active - lane->rung_at - link->bell.seconds, 0);
    if (lane->awaited == 1) flush_rows(loop); // not in `lost`, which a thread without the GPU's context may call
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

static void send_layer(Loop *loop, Lane *lane, uint64_t label, const _Atomic uint64_t *bells) {
    double now = loop->last_active = lane->rung_at = clock_now();
    lane->label = label;
    Bell bell = {.step = (uint32_t)(label >> STEP_SHIFT),
                 .layer = (uint32_t)(label >> LAYER_SHIFT & LAYER_MASK),
                 .seconds = (float)fmin(now - lane->released_at, FRAME_SECONDS)};
    memcpy(bell.context, step_of(lane, bell.step)->context, CONTEXT_BYTES);
    lane->awaited = 1; // so that a link that fails at once cannot release the lane early
    uint32_t shards = bell.layer < loop->setup.layers && is_routed(loop, lane) ? loop->setup.width : 0;
    for (uint32_t i = 0; i < shards; i++) {
        Link *link = lane->route[loop->setup.first_shard[bell.layer] + i];
        bell.rows = (uint32_t)(bells[i] & ROWS_MASK), bell.wire = link->wire;
        if (bell.rows > link->setup.capacity) {
            link_fail(link, "a frame has %u rows, and its link carries %u", bell.rows, link->setup.capacity);
            continue;
        }
        link->out = bell.rows, link->wire = 0;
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
        if (label != lane->label) send_layer(loop, lane, label, bells);
        if (lane->awaited && now - lane->rung_at > FRAME_SECONDS)
            EACH_LINK (link, loop)
                if (link->setup.lane == number && link->state == READY && link->out)
                    link_fail(link, "waited %.0f s for a reply", FRAME_SECONDS);
        // A GPU's bell wakes nobody.
        if (lane->steps) deadline = now + (loop->setup.gpu ? POLL_SECONDS : FRAME_SECONDS / 10);
    }
    return deadline;
}

const Role attention_role = {expects, received, lost, turn};

void afm_route(Loop *loop, int link, int shard) {
    LOCKED(loop);
    Link *own = &loop->links[link];
    if (own->state == READY) loop->lanes[own->setup.lane].route[shard] = own;
}

bool afm_routed(Loop *loop, int lane) {
    LOCKED(loop);
    return is_routed(loop, &loop->lanes[lane]);
}

void afm_begin(Loop *loop, int lane, uint32_t step, const uint8_t context[CONTEXT_BYTES], bool host_waits) {
    LOCKED(loop);
    struct Step *own = step_of(&loop->lanes[lane], step);
    *own = (struct Step){.host_waits = host_waits};
    memcpy(own->context, context, CONTEXT_BYTES);
    loop->lanes[lane].steps++, loop->last_active = clock_now();
    loop->unfinished |= loop->setup.gpu != NULL;
}

double afm_end(Loop *loop, int lane, uint32_t step) {
    LOCKED(loop);
    loop->lanes[lane].steps--;
    return step_of(&loop->lanes[lane], step)->waited;
}
