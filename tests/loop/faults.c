// Single faults, each at a chosen moment, and what the loop asks of a GPU.
#include "rig.h"

static Worker *attention, *ffn;
static Driver lanes[2];

static void start(Kind kind) {
    attention = attention_start(kind, 2, 1, 1), ffn = ffn_start(kind, 0, 0, LAYERS);
    for (uint32_t lane = 0; lane < 2; lane++) {
        lanes[lane] = (Driver){.worker = attention, .lane = lane};
        route(&lanes[lane], 0, ffn);
    }
}

// With the links open, as a worker that is told to stop has them.
static void stop(void) {
    worker_stop(attention), worker_stop(ffn);
    for (int lane = 0; lane < 2; lane++) {
        Pair pair = lanes[lane].pairs[0];
        if (pair.far.memory != pair.near.memory) free(pair.far.memory);
        free(pair.near.memory);
    }
}

static uint64_t begin_and_ring(Driver *driver, uint32_t rows) {
    afm_begin(attention->loop, (int)driver->lane, ++driver->step, (uint8_t[CONTEXT_BYTES]){0}, false);
    return ring(driver, 0, &rows);
}

void abandoned_links(Kind kind) {
    start(kind);
    for (uint32_t round = 0; round < 6; round++) {
        unroute(&lanes[round % 2]);
        for (uint32_t i = 0; i < round % 3; i++) abandon_open(attention, ffn);
        route(&lanes[round % 2], 0, ffn);
        CHECK(run_step(&lanes[0], CAPACITY) && run_step(&lanes[1], CAPACITY), "round %u", round);
    }
    stop();
}

void frozen_peer(Kind kind) {
    start(kind);
    Pair pair = lanes[0].pairs[0];

    // Its device stops. The link's memory is the batch's until that ends.
    ffn->stalled = true;
    uint64_t label = begin_and_ring(&lanes[0], CAPACITY);
    AWAIT(ffn->on_host);
    skip_seconds(121);
    afm_signal(attention->loop, &(_Atomic uint64_t){0}, 0);
    AWAIT(answered(&lanes[0], label));
    CHECK(end_says(pair.near, "waited 120 s for a reply") && !afm_routed(attention->loop, 0));
    CHECK(!run_step(&lanes[0], 1), "a lane without its link is let through");
    afm_fail(ffn->loop, pair.far.number, "its sender left");
    usleep(20000);
    CHECK(!afm_close(ffn->loop, pair.far.number));
    ffn->stalled = false;
    unroute(&lanes[0]), route(&lanes[0], 0, ffn);
    CHECK(run_step(&lanes[0], CAPACITY) && run_step(&lanes[1], CAPACITY));

    // All of it stops, with a frame on its way. The sender frees its end meanwhile.
    pair = lanes[0].pairs[0];
    lock(ffn->loop);
    label = begin_and_ring(&lanes[0], CAPACITY);
    usleep(20000);
    end_close(pair.near);
    AWAIT(answered(&lanes[0], label));
    unlock(&ffn->loop);
    CHECK(run_step(&lanes[1], CAPACITY));
    end_close(pair.far);
    free(pair.near.memory), free(pair.far.memory);
    route(&lanes[0], 0, ffn);
    CHECK(run_step(&lanes[0], CAPACITY));
    stop();
}

void graphs(Kind kind) {
    start(kind);
    for (uint32_t size = 0; size < SIZES; size++) {
        for (uint32_t over = 0; over < 2; over++) {
            int uploads = ffn->uploads;
            for (int step = 0; step < 2; step++) CHECK(run_step(&lanes[0], (uint32_t)GRAPH_ROWS[size] + over));
            CHECK(ffn->uploads == uploads + 1);
        }
    }
    CHECK(ffn->on_host == 2 * LAYERS && ffn->launches == (2 * SIZES - 1) * 2 * LAYERS);
    CHECK(!*afm_status(ffn->loop).error && !*afm_status(attention->loop).error);
    stop();
}

void another_shard(Kind kind) {
    start(kind);
    CHECK(run_step(&lanes[0], 1));
    unroute(&lanes[0]), unroute(&lanes[1]);
    ffn_move(ffn, 1, 1);
    route(&lanes[0], 0, ffn);
    CHECK(!run_step(&lanes[0], 1), "it serves a layer that it has left");
    unroute(&lanes[0]);
    ffn_move(ffn, 0, LAYERS);
    route(&lanes[0], 0, ffn), route(&lanes[1], 0, ffn);
    CHECK(run_step(&lanes[0], 1) && run_step(&lanes[1], CAPACITY));
    stop();
}

void cuda_errors(Kind kind) {
    const char *during[] = {"launching a batch", "copying", "running a batch", "flushing the NIC's writes"};
    for (int i = 0; i < 4; i++) {
        start(kind);
        atomic_int *errors[] = {&ffn->launch_error, &ffn->upload_error, &ffn->query_error, &ffn->flush_error};
        ffn->stalled = true;
        if (errors[i] != &ffn->query_error) *errors[i] = 700;
        begin_and_ring(&lanes[0], 1);
        if (errors[i] == &ffn->query_error) {
            AWAIT(ffn->launches);
            skip_seconds(1), usleep(20000);
            CHECK(!*afm_status(ffn->loop).error, "a slow batch is no error");
            *errors[i] = 700;
        }
        AWAIT(*afm_status(ffn->loop).error);
        Status status = afm_status(ffn->loop);
        CHECK(strstr(status.error, "CUDA error 700") && strstr(status.error, during[i]));
        ffn->stalled = false;
        stop();
    }
}
