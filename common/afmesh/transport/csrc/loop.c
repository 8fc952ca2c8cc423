// The loop's thread, its lock, and the way it waits.
#include "loop.h"

#include <dlfcn.h>
#include <math.h>
#include <poll.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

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

void raise_fd(int fd) { eventfd_write(fd, 1); }

void lock(Loop *loop) {
    loop->callers++;
    pthread_mutex_lock(&loop->mutex);
    loop->callers--;
}

void unlock(Loop *loop) {
    bool wake = loop->asleep_until > 0 && (loop->unfinished || loop->closing || loop->stopping);
    if (wake) loop->asleep_until = 0;
    pthread_mutex_unlock(&loop->mutex);
    if (wake) raise_fd(loop->wake_fd);
}

// The first error stands, and the worker exits with it.
__attribute__((format(printf, 2, 3))) static void fail(Loop *loop, const char *format, ...) {
    if (*loop->error) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(loop->error, TEXT, format, arguments);
    va_end(arguments);
    raise_fd(loop->setup.news_fd);
}

bool cuda_ok(Loop *loop, int result, const char *what) {
    if (result) fail(loop, "CUDA error %d while %s", result, what);
    return !result;
}

void flush_rows(Loop *loop) {
    enum { CURRENT_CONTEXT = 0, TO_OWNER = 100 }; // of cuFlushGPUDirectRDMAWrites
    if (loop->unflushed && loop->setup.cuda.flush)
        cuda_ok(loop, loop->setup.cuda.flush(CURRENT_CONTEXT, TO_OWNER), "flushing the NIC's writes");
    loop->unflushed = false;
}

static void sleep_until(Loop *loop, double deadline, double now) {
    double seconds = fmin(fmax(deadline - now, 0), 3600);
    struct timespec timeout = {(time_t)seconds, (long)((seconds - floor(seconds)) * 1e9)};
    struct pollfd fds[] = {{loop->ucx_fd, POLLIN, 0}, {loop->wake_fd, POLLIN, 0}};
    loop->asleep_until = now + seconds;
    pthread_mutex_unlock(&loop->mutex);
    eventfd_t count;
    if (ppoll(fds, 2, &timeout, NULL) > 0 && fds[1].revents) eventfd_read(loop->wake_fd, &count);
    pthread_mutex_lock(&loop->mutex);
    loop->asleep_until = 0;
}

// UCX has one queue in shared memory for all senders, and reads it in order. One that dies between taking a place in it
// and filling that blocks it for ever: UCX then will not sleep, and yet delivers nothing. Only a new worker mends that.
static void check_jam(Loop *loop, ucs_status_t armed, bool progressed, double seconds) {
    if (progressed || armed == UCS_OK) loop->jammed = 0;
    if (armed != UCS_ERR_BUSY) return;
    loop->jammed += fmin(seconds, TURN_SECONDS);
    // A send that waits for room in a slow peer's queue looks the same.
    for (Link *link = loop->links; link < loop->links + loop->links_used; link++)
        if (link->state != FAILED && link->users > 1) loop->jammed = 0;
    if (loop->jammed >= JAM_SECONDS)
        fail(loop, "UCX is blocked, as by a peer that died or froze in the middle of a message");
}

static void *run(void *argument) {
    Loop *loop = argument;
    const Cuda *cuda = &loop->setup.cuda;
    prctl(PR_SET_NAME, "loop");
    prctl(PR_SET_TIMERSLACK, 1000); // nanoseconds. The policy's holds are shorter than the usual slack
    pthread_mutex_lock(&loop->mutex);
    if (cuda->context) cuda_ok(loop, cuda->set_context(cuda->context), "taking the GPU");
    double before = clock_now();
    while (!loop->stopping) {
        loop->unfinished = false;
        bool progressed = loop->ucp_worker_progress(loop->setup.worker);
        close_failed_endpoints(loop);
        double deadline = loop->role->turn(loop), now = clock_now(), quiet = now - loop->last_active;
        bool busy = progressed || loop->unfinished || loop->closing || (loop->spins && quiet < SPIN_SECONDS);
        ucs_status_t armed = busy ? UCS_INPROGRESS : loop->ucp_worker_arm(loop->setup.worker);
        check_jam(loop, armed, progressed, now - before);
        before = now;
        if (armed == UCS_OK) {
            sleep_until(loop, deadline, now);
        } else if (loop->callers || quiet > (loop->spins ? YIELD_SECONDS : 0)) {
            pthread_mutex_unlock(&loop->mutex);
            if (!busy || loop->spins) sched_yield();
            while (loop->callers) sched_yield(); // a mutex is not fair to them
            pthread_mutex_lock(&loop->mutex);
        }
    }
    close_all_links(loop);
    pthread_mutex_unlock(&loop->mutex);
    return NULL;
}

// UCX is whichever one ucxx has loaded, so this library is linked to none.
static const char *find_ucx(Loop *loop) {
    void *library = dlopen("libucp.so.0", RTLD_NOW | RTLD_NOLOAD);
    if (!library) return "UCX is not loaded";
    const char *missing = NULL;
#define UCX_FIND(name)                                                                                                 \
    *(void **)&loop->name = dlsym(library, #name);                                                                     \
    if (!loop->name) missing = "UCX lacks " #name;
    UCX_CALLS(UCX_FIND)
    dlclose(library);
    if (missing) return missing;
    ucs_status_t status = loop->ucp_worker_get_efd(loop->setup.worker, &loop->ucx_fd);
    if (status == UCS_OK) status = link_listen(loop, true);
    return status == UCS_OK ? NULL : loop->ucs_status_string(status);
}

Loop *afm_start(const Setup *setup, char error[TEXT]) {
    size_t routes = (size_t)setup->lanes * setup->shards;
    Loop *loop = calloc(1, sizeof *loop);
    const char *problem = loop ? NULL : "no memory is left";
    if (setup->layers > MAX_LAYERS || setup->lanes > MAX_LANES || routes > MAX_LINKS)
        problem = "there are too many layers, lanes or shards";
    if (!problem) {
        loop->setup = *setup, loop->role = setup->batch ? &ffn_role : &attention_role;
        loop->spins = setup->cuda.context;
        pthread_mutex_init(&loop->mutex, NULL);
        problem = find_ucx(loop);
    }
    if (!problem) {
        loop->wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
        if (loop->wake_fd >= 0 && !pthread_create(&loop->thread, NULL, run, loop)) return loop;
        problem = "no descriptor or thread is left";
        link_listen(loop, false);
        close(loop->wake_fd);
    }
    snprintf(error, TEXT, "%s", problem);
    free(loop);
    return NULL;
}

void afm_stop(Loop *loop) {
    lock(loop);
    loop->stopping = true;
    unlock(loop);
    pthread_join(loop->thread, NULL);
    close(loop->wake_fd);
    free(loop);
}

const char *afm_error(Loop *loop) {
    lock(loop);
    const char *error = *loop->error ? loop->error : "";
    unlock(loop);
    return error;
}

void afm_signal(Loop *loop, _Atomic uint64_t *word, uint64_t value) {
    *word = value;
    if (loop->spins) return;
    lock(loop);
    loop->unfinished |= loop->role->turn(loop) < loop->asleep_until;
    unlock(loop);
}
