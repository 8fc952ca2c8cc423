// The loop's thread, its lock, and the way it waits. It never calls Python.
#include "loop.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/prctl.h>

// A GPU's layer is over sooner than a thread wakes, so a GPU worker spins for a while after any activity.
// A CPU worker must be told to: it might take the core from the peer that it waits for.
#define SPIN_SECONDS 0.02
#define YIELD_SECONDS 0.0005 // after which a spinning thread offers its core to others
#define JAM_SECONDS 5.0      // longer than it takes to give a frozen peer up
#define TURN_SECONDS 0.05    // the most that one turn counts toward that, since this process may have been frozen

double clock_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

Loop *lock(Loop *loop) {
    loop->callers++;
    pthread_mutex_lock(&loop->mutex);
    loop->callers--;
    return loop;
}

void unlock(Loop *const *locked) {
    Loop *loop = *locked;
    bool wake = loop->asleep_until > 0 && (loop->unfinished || loop->closing || loop->stopping);
    int wake_fd = loop->setup.wake_fd;
    if (wake) loop->asleep_until = 0;
    pthread_mutex_unlock(&loop->mutex);
    if (wake) eventfd_write(wake_fd, 1);
}

// The first error stands, and the worker exits with it.
static void fail(Loop *loop, const char *error) {
    if (*loop->status.error) return;
    snprintf(loop->status.error, TEXT, "%s", error);
    eventfd_write(loop->setup.news_fd, 1);
}

bool cuda_ok(Loop *loop, int result, const char *what) {
    if (!result) return true;
    char error[TEXT];
    snprintf(error, TEXT, "CUDA error %d while %s", result, what);
    fail(loop, error);
    return false;
}

void flush_rows(Loop *loop) {
    enum { CURRENT_CONTEXT = 0, TO_OWNER = 100 }; // of cuFlushGPUDirectRDMAWrites
    if (loop->unflushed && loop->setup.flush)
        cuda_ok(loop, loop->setup.flush(CURRENT_CONTEXT, TO_OWNER), "flushing the NIC's writes");
    loop->unflushed = false;
}

static void sleep_for(Loop *loop, int ucx_fd, double seconds, double now) {
    struct timespec timeout = {(time_t)seconds, (long)((seconds - floor(seconds)) * 1e9)};
    struct pollfd fds[] = {{ucx_fd, POLLIN, 0}, {loop->setup.wake_fd, POLLIN, 0}};
    loop->asleep_until = now + seconds;
    pthread_mutex_unlock(&loop->mutex);
    if (ppoll(fds, 2, &timeout, NULL) > 0 && fds[1].revents) eventfd_read(fds[1].fd, &(eventfd_t){0});
    pthread_mutex_lock(&loop->mutex);
    loop->asleep_until = 0;
}

// UCX has one queue in shared memory for all senders, and reads it in order. One that dies between taking a place in it
// and filling that blocks it for ever: UCX then will not sleep, and yet delivers nothing. Only a new worker mends that.
static double count_jam(Loop *loop, double seconds) {
    // A send that waits for room in a slow peer's queue looks the same.
    EACH_LINK (link, loop)
        if (link->state != FAILED && link->users > 1) return 0;
    if (seconds >= JAM_SECONDS)
        fail(loop, "UCX is blocked, as by a peer that died or froze in the middle of a message");
    return seconds;
}

static void *run(void *argument) {
    Loop *loop = argument;
    const Setup *setup = &loop->setup;
    int ucx_fd = -1;
    prctl(PR_SET_NAME, "loop");
    prctl(PR_SET_TIMERSLACK, 1000); // nanoseconds. The policy's holds are shorter than the usual slack
    pthread_mutex_lock(&loop->mutex);
    if (setup->gpu) cuda_ok(loop, setup->set_context(setup->gpu), "taking the GPU");
    ucs_status_t status = ucp_worker_get_efd(setup->worker, &ucx_fd);
    if (status != UCS_OK || (status = link_listen(loop, true)) != UCS_OK) fail(loop, ucs_status_string(status));
    for (double before = clock_now(), jammed = 0; !loop->stopping;) {
        loop->unfinished = false;
        bool progressed = ucp_worker_progress(setup->worker);
        close_failed_endpoints(loop);
        double deadline = loop->role->turn(loop), now = clock_now(), quiet = now - loop->last_active;
        bool busy = progressed || loop->unfinished || loop->closing || (setup->spins && quiet < SPIN_SECONDS);
        ucs_status_t armed = busy ? UCS_INPROGRESS : ucp_worker_arm(setup->worker);
        if (progressed || armed == UCS_OK) jammed = 0;
        if (armed == UCS_ERR_BUSY) jammed = count_jam(loop, jammed + fmin(now - before, TURN_SECONDS));
        before = now;
        if (armed == UCS_OK) {
            sleep_for(loop, ucx_fd, fmin(fmax(deadline - now, 0), 3600), now);
        } else if (loop->callers || quiet > (setup->spins && !loop->shares_cores ? YIELD_SECONDS : 0)) {
            pthread_mutex_unlock(&loop->mutex);
            if (!busy || (loop->spins && !progressed)) sched_yield();
            while (loop->callers) sched_yield(); // a mutex is not fair to them
            pthread_mutex_lock(&loop->mutex);
        }
    }
    close_all_links(loop);
    pthread_mutex_unlock(&loop->mutex);
    return NULL;
}

Loop *afm_start(const Setup *setup) {
    Loop *loop = calloc(1, sizeof *loop);
    if (!loop) return NULL;
    loop->setup = *setup, loop->role = setup->batch ? &ffn_role : &attention_role;
    loop->spins = setup->spins;
    pthread_mutex_init(&loop->mutex, NULL);
    if (!pthread_create(&loop->thread, NULL, run, loop)) return loop;
    free(loop);
    return NULL;
}

void afm_configure(Loop *loop, const Setup *setup, bool anew) {
    LOCKED(loop);
    loop->setup = *setup;
    loop->spins = loop->setup.spins;
    loop->unfinished = true;
    if (!anew) return;
    for (uint32_t i = 0; i < setup->lanes; i++) memset((void *)loop->lanes[i].route, 0, sizeof loop->lanes[i].route);
    memset(loop->costs, 0, sizeof loop->costs);
}

int afm_confine(Loop *loop, const cpu_set_t *cores, size_t bytes, bool shared) {
    LOCKED(loop);
    loop->shares_cores = shared;
    return pthread_setaffinity_np(loop->thread, bytes, cores);
}

Status afm_status(Loop *loop) {
    LOCKED(loop);
    return loop->status;
}

void afm_stop(Loop *loop) {
    lock(loop)->stopping = true;
    unlock(&loop);
    pthread_join(loop->thread, NULL);
    free(loop);
}

void afm_signal(Loop *loop, _Atomic uint64_t *word, uint64_t value) {
    *word = value;
    if (loop->spins) return;
    LOCKED(loop);
    loop->unfinished |= loop->role->turn(loop) < loop->asleep_until;
}
