// A peer that is a bare UCX endpoint, and sends what no loop would. A healthy link runs beside its own all along.
#include <math.h>

#include "rig.h"

enum { BELL_MESSAGE = 1, ROUNDS = 8 };

typedef struct {
    Bell bell;
    char beyond[sizeof(Bell)];
    size_t header_bytes, bytes;
    uint32_t protocol;
} Message;

static Ucx own;
static ucp_ep_h endpoint;
static Bell heard;
static int bells_heard;
static char payload[(CAPACITY + 1) * FRAME_BYTES];

static Worker *attention, *ffn, *target;
static Driver healthy, victim;
static End end; // the target's, of the link to the bare endpoint
static pthread_t thread;
static atomic_bool finished;
static atomic_int healthy_steps;

static ucs_status_t on_bell(void *argument, const void *header, size_t header_bytes, void *data, size_t bytes,
                            const ucp_am_recv_param_t *about) {
    Bell bell;
    CHECK(header_bytes == sizeof bell);
    memcpy(&bell, header, sizeof bell);
    if (bell.key == end.key) heard = bell, bells_heard++;
    return UCS_OK;
}

static void on_error(void *argument, ucp_ep_h failed, ucs_status_t status) {}

#define PUMP(condition) AWAIT((pump(), (condition)))
static void pump(void) {
    while (ucp_worker_progress(own.worker)) continue;
}

static void *drive_healthy(void *argument) {
    seed_thread(1);
    for (; !finished; healthy_steps++) {
        CHECK(run_step(&healthy, below(8) ? 3 : CAPACITY));
        usleep(2000);
    }
    return NULL;
}

static void start(Kind kind, bool at_ffn) {
    own = ucx_start();
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = BELL_MESSAGE, .cb = on_bell};
    CHECK(ucp_worker_set_am_recv_handler(own.worker, &handler) == UCS_OK);
    memset(payload, 0xA5, sizeof payload);
    attention = attention_start(kind, 2, 1, 1), ffn = ffn_start(kind, 0, 0, LAYERS), target = at_ffn ? ffn : attention;
    healthy = (Driver){.worker = attention}, victim = (Driver){.worker = attention, .lane = 1};
    route(&healthy, 0, ffn);
    pthread_create(&thread, NULL, drive_healthy, NULL);
}

static void stop(void) {
    int steps = healthy_steps;
    AWAIT(healthy_steps > steps + 1);
    finished = true;
    pthread_join(thread, NULL);
    unroute(&healthy);
    worker_stop(attention), worker_stop(ffn);
    pump(); // UCX aborts if a worker is destroyed before it has done with a closed endpoint
    ucx_stop(&own);
}

static void open_link(void) {
    ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                          UCP_EP_PARAM_FIELD_ERR_HANDLER,
                            .address = target->ucx.address,
                            .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                            .err_handler = {on_error, NULL}};
    CHECK(ucp_ep_create(own.worker, &peer, &endpoint) == UCS_OK);
    end = end_open(target, &own, (LinkSetup){.key = random_word(), .lane = 1});
    victim.pairs[0] = (Pair){end, end}, bells_heard = 0;
}

static void close_endpoint(void) {
    ucp_request_param_t force = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucs_status_ptr_t request = ucp_ep_close_nbx(endpoint, &force);
    if (!UCS_PTR_IS_PTR(request)) return;
    PUMP(ucp_request_check_status(request) != UCS_INPROGRESS);
    ucp_request_free(request);
}

static void close_link(void) {
    end_close(end), close_endpoint();
    free(end.memory);
}

static void post(Message message) {
    ucp_request_param_t how = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                               .flags = UCP_AM_SEND_FLAG_COPY_HEADER | message.protocol};
    ucs_status_ptr_t request =
        ucp_am_send_nbx(endpoint, BELL_MESSAGE, &message, message.header_bytes, payload, message.bytes, &how);
    if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
}

static size_t row_bytes(void) { return target->kind == SHORTCUT ? 0 : target == ffn ? FRAME_BYTES : REPLY_BYTES; }

static Message message_of(Bell bell) {
    bell.key = end.key, bell.link = (uint32_t)end.number;
    size_t bytes = bell.rows * row_bytes();
    bool pulled = bytes && (target->kind == GPU || below(2));
    return (Message){bell, .header_bytes = sizeof bell, .bytes = bytes, .protocol = pulled ? UCP_AM_SEND_FLAG_RNDV : 0};
}

// The message that a sound peer would send next. An attention worker is first made to ask for it.
static Message next_message(void) {
    uint32_t rows = below(3) ? 2 + below(200) : CAPACITY;
    bool greeted = end_state(end) == READY;
    if (target == ffn) return message_of((Bell){.layer = greeted ? below(LAYERS) : GREETING, .rows = rows});
    if (greeted) {
        afm_route(attention->loop, end.number, 0);
        afm_begin(attention->loop, 1, ++victim.step, (uint8_t[CONTEXT_BYTES]){0}, false);
        ring(&victim, below(LAYERS), &rows);
    }
    PUMP(bells_heard);
    bells_heard = 0;
    return message_of(heard);
}

static bool lane_released(void) { return attention->signals[1][ANSWERED] != 0; }

static void expect_taken(Message message) {
    post(message);
    if (target == ffn) {
        PUMP(bells_heard);
        bells_heard = 0;
        CHECK(heard.layer == message.bell.layer && heard.rows == message.bell.rows);
    } else {
        PUMP(message.bell.layer == GREETING ? end_state(end) != OPENING : lane_released());
    }
    CHECK(end_state(end) == READY);
}

static void expect_refused(Message message, const char *reason) {
    post(message);
    PUMP(end_state(end) == FAILED);
    LinkStatus status = afm_link(target->loop, end.number);
    CHECK(*status.failure && strstr(status.failure, reason), "it says '%s' and not '%s'", status.failure, reason);
    if (target == attention && victim.step) AWAIT(lane_released());
}

static uint32_t at_least(uint32_t least) {
    uint32_t edges[] = {least, least + 1, INT32_MAX, 1U << 31, UINT32_MAX - 1, least + below(1 << 20)};
    return edges[below(6)];
}

// Each of these would fail a link if it were taken for that link's.
static void send_strays(Message sound) {
    for (int i = 0; i < 12; i++) {
        Message stray = sound;
        stray.bell.seconds = -1;
        if (i % 4 == 0) stray.bell.key ^= UINT64_C(1) << below(64);
        if (i % 4 == 1) stray.bell.link = below(2) ? at_least(MAX_LINKS) : 2 + below(MAX_LINKS - 2);
        if (i % 4 == 2) stray.bell.link = 0; // the healthy one
        if (i % 4 == 3) stray.header_bytes = below(sizeof(Bell)) + (below(2) ? sizeof(Bell) + 1 : 0);
        post(stray);
    }
}

enum { ROWS, BYTES, TIMES, ORDER, LAYER, TWICE, UNLIKE, NOISE, MISDEEDS };

static void commit(int misdeed, Message message) {
    Bell *bell = &message.bell;
    bool greeting = bell->layer == GREETING;
    switch (misdeed) {
    case ROWS:
        bell->rows = at_least(CAPACITY + 1);
        if (bell->rows == CAPACITY + 1) message = message_of(*bell);
        return expect_refused(message, "a bell claims");
    case BYTES:
        if (target->kind == GPU && below(2))
            message.protocol = UCP_AM_SEND_FLAG_EAGER;
        else
            message.bytes =
                message.bytes && below(2) ? below((uint32_t)message.bytes) : message.bytes + 1 + below(REPLY_BYTES);
        return expect_refused(message, "bytes came for");
    case TIMES:
        *(below(2) ? &bell->seconds : &bell->wire) = (float[]){NAN, INFINITY, -INFINITY, -1e-9F, 1e30F}[below(5)];
        return expect_refused(message, "times are malformed");
    case ORDER:
        bell->layer = greeting ? 0 : GREETING;
        return expect_refused(message, "one greeting");
    case LAYER:
        bell->layer = at_least(LAYERS);
        return expect_refused(message, greeting ? "one greeting" : target == ffn ? "is for layer" : "not to the frame");
    case TWICE: // a reply again, or a frame while the FFN worker has the one before
        if (target == attention || greeting) {
            expect_taken(message);
            return expect_refused(message, greeting ? "one greeting" : "not to the frame");
        }
        ffn->stalled = true;
        post(message), expect_refused(message, "came before the r");
        ffn->stalled = false;
        return;
    case UNLIKE:
        if (target == ffn) return;
        below(2) ? bell->step++ : bell->rows--;
        return expect_refused(message_of(*bell), "not to the frame");
    default: // whatever comes of these, the last is refused
        for (int i = 0; i < 8; i++) {
            Message noisy = message;
            for (uint32_t flips = 1 + below(3); flips--;)
                ((uint8_t *)&noisy.bell)[offsetof(Bell, step) + below(sizeof(Bell) - offsetof(Bell, step))] ^=
                    (uint8_t)(1 << below(8));
            post(noisy.bell.rows <= CAPACITY ? message_of(noisy.bell) : noisy);
        }
        bell->seconds = -1;
        return expect_refused(message, "");
    }
}

static void fuzz(Kind kind, bool at_ffn) {
    start(kind, at_ffn);
    for (int round = 0; round < ROUNDS * MISDEEDS; round++) {
        open_link();
        for (int sound = round / MISDEEDS % 4; sound--;) {
            Message message = next_message();
            send_strays(message), expect_taken(message);
        }
        commit(round % MISDEEDS, next_message());
        close_link();
    }
    stop();
}

void fuzz_ffn(Kind kind) { fuzz(kind, true); }
void fuzz_attention(Kind kind) { fuzz(kind, false); }

static bool is_landing(void) {
    lock(target->loop);
    bool landing = target->loop->links[end.number].landing;
    unlock(&target->loop);
    return landing;
}

// Over TCP, rows that are pulled come only once their sender gets to it.
void late_rows(Kind kind) {
    start(kind, true);
    for (int second_bell = 0; second_bell < 2; second_bell++) {
        open_link();
        expect_taken(next_message());
        Message message = message_of((Bell){.rows = CAPACITY});
        message.protocol = UCP_AM_SEND_FLAG_RNDV;
        post(message);
        AWAIT(is_landing());
        if (second_bell) {
            post(message_of((Bell){0}));
            AWAIT(end_says(end, "before the rows"));
        }
        end_close(end);
        memset(end.memory, 0, CAPACITY * FRAME_BYTES);
        for (int i = 0; i < 100; i++) pump(), usleep(1000);
        CHECK(!memchr(end.memory, payload[0], CAPACITY * FRAME_BYTES), "a closed link's slot was written");
        close_endpoint(), free(end.memory);
    }
    stop();
}
