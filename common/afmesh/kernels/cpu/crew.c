/* The threads of the CPU's kernels.
 *
 * The two sides of a mesh take turns on the same cores, which OpenMP serves badly: a region waits until all its threads
 * have woken, and they then spin on cores that the other side needs. Here the caller starts at once, a helper that is
 * late takes fewer units or none, and an idle one yields its core and soon sleeps.
 */
#include "crew.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Before a helper sleeps. Even one that yields slows the other side's turn, if that has the same cores. */
enum { LINGER_NS = 50000, LINGER_ALONE_NS = 2000000 };

static struct {
    pthread_mutex_t lock;
    int64_t helpers;
    Work *work;
    const void *job;
    int64_t units, ahead;
    _Alignas(64) _Atomic int64_t taken;
    _Alignas(64) _Atomic uint32_t turn; /* odd while a job is open */
    _Atomic int64_t wanted, inside, asleep, alone;
} crew = {.lock = PTHREAD_MUTEX_INITIALIZER};

static int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void take_units(void) {
    Work *work = crew.work;
    const void *job = crew.job;
    const int64_t units = crew.units, ahead = crew.ahead;
    for (int64_t unit = crew.taken++, next; unit < units; unit = ahead ? next : crew.taken++)
        work(job, unit, next = ahead ? crew.taken++ : units);
}

static void *help(void *index) {
    int64_t worked = now_ns();
    for (uint32_t seen = 0;;) {
        const uint32_t turn = crew.turn;
        if (turn % 2 && turn != seen && (intptr_t)index < crew.wanted) {
            crew.inside++;
            if (crew.turn == turn) take_units(); /* or else it has closed, and the next job may be half written */
            crew.inside--;
            seen = turn, worked = now_ns();
        } else if (now_ns() - worked < (crew.alone ? LINGER_ALONE_NS : LINGER_NS)) {
            sched_yield();
        } else {
            crew.asleep++;
            syscall(SYS_futex, &crew.turn, FUTEX_WAIT_PRIVATE, turn, NULL, NULL, 0);
            crew.asleep--;
            worked = now_ns();
        }
    }
    return NULL;
}

void linger(int64_t alone) { crew.alone = alone; }

void share_out(int64_t threads, Work *work, const void *job, int64_t units, int ahead) {
    if (threads == 1 || units == 1) {
        for (int64_t unit = 0; unit < units; unit++) work(job, unit, unit + 1);
        return;
    }
    pthread_mutex_lock(&crew.lock);
    pthread_t helper;
    while (crew.helpers < threads - 1 && !pthread_create(&helper, NULL, help, (void *)(intptr_t)crew.helpers))
        crew.helpers++;
    crew.work = work, crew.job = job, crew.units = units, crew.ahead = ahead;
    crew.taken = 0;
    crew.wanted = threads - 1;
    crew.turn++;
    if (crew.asleep) syscall(SYS_futex, &crew.turn, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
    take_units();
    crew.turn++;
    while (crew.inside) sched_yield();
    pthread_mutex_unlock(&crew.lock);
}
