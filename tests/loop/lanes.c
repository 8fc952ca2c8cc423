// Stands in for Python, which opens and closes links, and for a lane's device, which rings and checks each reply.
#include "rig.h"

End end_open(Worker *worker, const Ucx *peer, LinkSetup setup) {
    if (!setup.memory) setup.memory = calloc(CAPACITY, FRAME_BYTES + REPLY_BYTES);
    setup.device_address = (uint64_t)setup.memory, setup.capacity = CAPACITY;
    setup.on_gpu = worker->kind != CPU, setup.shortcut = worker->kind == SHORTCUT;
    int number = afm_open(worker->loop, &setup, peer->address);
    CHECK(number >= 0);
    CHECK(number < LINKS, "numbers are not used again");
    return (End){worker, number, setup.memory, setup.key};
}

enum State end_state(End end) { return afm_link(end.worker->loop, end.number).state; }

bool end_says(End end, const char *words) {
    LinkStatus status = afm_link(end.worker->loop, end.number);
    return status.state == FAILED && strstr(status.failure, words);
}

void end_close(End end) {
    afm_fail(end.worker->loop, end.number, "it was closed");
    AWAIT(afm_close(end.worker->loop, end.number));
}

static End accept_link(Worker *attention, uint32_t lane, Worker *ffn) {
    return end_open(ffn, &attention->ucx, (LinkSetup){.key = random_word(), .lane = lane});
}

Pair pair_open(Worker *attention, uint32_t lane, Worker *ffn) {
    pthread_mutex_lock(&attention->opening);
    End far = accept_link(attention, lane, ffn);
    End near = end_open(attention, &ffn->ucx,
                        (LinkSetup){.key = far.key,
                                    .lane = lane,
                                    .memory = ffn->kind == SHORTCUT ? far.memory : NULL,
                                    .peers_number = (uint32_t)far.number,
                                    .skipped = attention->skipped[ffn->shard]});
    attention->skipped[ffn->shard] = 0;
    pthread_mutex_unlock(&attention->opening);
    return (Pair){near, far};
}

void abandon_open(Worker *attention, Worker *ffn) {
    pthread_mutex_lock(&attention->opening);
    End far = accept_link(attention, 0, ffn);
    attention->skipped[ffn->shard]++;
    pthread_mutex_unlock(&attention->opening);
    usleep(below(2000));
    end_close(far);
    free(far.memory);
}

// Passes the FFN worker's news on, as the Link call does.
bool pair_broken(Pair pair) {
    if (end_state(pair.far) == FAILED) afm_fail(pair.near.worker->loop, pair.near.number, "it closed the link");
    return end_state(pair.near) == FAILED;
}

bool pair_ready(Pair pair) {
    AWAIT(pair_broken(pair) || end_state(pair.near) == READY);
    return !pair_broken(pair);
}

void pair_close(Pair pair) {
    end_close(pair.near), end_close(pair.far);
    if (pair.far.memory != pair.near.memory) free(pair.far.memory);
    free(pair.near.memory);
}

void route(Driver *driver, int shard, Worker *ffn) {
    Pair pair = driver->pairs[shard] = pair_open(driver->worker, driver->lane, ffn);
    if (pair_ready(pair)) afm_route(driver->worker->loop, pair.near.number, shard);
}

void unroute(Driver *driver) {
    for (uint32_t shard = 0; shard < driver->worker->setup.shards; shard++) pair_close(driver->pairs[shard]);
}

static uint64_t word_of(End end, uint64_t label, uint32_t row, uint32_t word) {
    return end.key + label * 31 + row * ROW_WORDS + word;
}

// On the shortcut the bell orders the two devices' use of the slots. It crosses UCX, where the thread sanitizer cannot
// follow, so this passes through each loop's lock instead.
static void follow_bell(Pair pair) {
    if (pair.near.worker->kind == SHORTCUT) end_state(pair.far);
}

uint64_t ring(Driver *driver, uint32_t layer, const uint32_t *rows) {
    Worker *worker = driver->worker;
    _Atomic uint64_t *signals = worker->signals[driver->lane];
    uint64_t label = (uint64_t)driver->step << STEP_SHIFT | (uint64_t)layer << LAYER_SHIFT;
    signals[ANSWERED] = 0;
    for (uint32_t i = worker->setup.width; i--;) {
        Pair pair = driver->pairs[worker->first_shard[layer] + i];
        // An FFN worker that was given up may still be reading a shortcut's slots.
        uint32_t filled = worker->kind == SHORTCUT && !afm_routed(worker->loop, (int)driver->lane) ? 0 : rows[i];
        for (uint32_t row = 0; row < filled; row++)
            for (uint32_t word = 0; word < ROW_WORDS; word++)
                ((uint64_t *)(pair.near.memory + row * FRAME_BYTES))[word] = word_of(pair.near, label, row, word);
        follow_bell(pair);
        if (worker->kind == CPU && !i)
            afm_signal(worker->loop, &signals[BELLS], label | rows[0]);
        else
            signals[BELLS + i] = label | rows[i];
    }
    return label;
}

bool answered(Driver *driver, uint64_t label) { return driver->worker->signals[driver->lane][ANSWERED] == (label | 1); }

static bool answered_or_told(Driver *driver, uint64_t label, int *looks) {
    if (++*looks % 16 == 0)
        for (uint32_t shard = 0; shard < driver->worker->setup.shards; shard++) pair_broken(driver->pairs[shard]);
    return answered(driver, label);
}

bool exchange(Driver *driver, uint32_t layer, const uint32_t *rows) {
    Worker *worker = driver->worker;
    uint64_t label = ring(driver, layer, rows);
    int looks = 0;
    AWAIT(answered_or_told(driver, label, &looks));
    if (!afm_routed(worker->loop, (int)driver->lane)) return false;
    for (uint32_t i = 0; i < worker->setup.width; i++) {
        Pair pair = driver->pairs[worker->first_shard[layer] + i];
        const uint64_t *reply = (uint64_t *)(pair.near.memory + CAPACITY * FRAME_BYTES);
        uint64_t added = 100 * layer + (uint64_t)pair.far.worker->shard + 1;
        follow_bell(pair);
        CHECK(!rows[i] || !worker->unflushed[pair.near.number]);
        for (uint32_t at = 0; at < rows[i] * ROW_WORDS; at++)
            CHECK(reply[at] == word_of(pair.near, label, at / ROW_WORDS, at % ROW_WORDS) + added, "word %u", at);
    }
    return true;
}

bool run_step(Driver *driver, uint32_t rows) {
    afm_begin(driver->worker->loop, (int)driver->lane, ++driver->step, (uint8_t[CONTEXT_BYTES]){1}, false);
    bool whole = true;
    for (uint32_t layer = 0; layer < LAYERS; layer++)
        whole &= exchange(driver, layer, (uint32_t[MAX_SHARDS]){rows, rows, rows, rows});
    afm_end(driver->worker->loop, (int)driver->lane, driver->step);
    return whole;
}
