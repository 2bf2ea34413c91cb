/* A store's threads. They spin for a moment between steps, and then sleep.
 *
 * A part goes to whichever thread claims it, and each thread tries its own first, for its cache's
 * sake. So a step never waits for a thread that is asleep or has lost its core. */
#define _GNU_SOURCE
#include "runtime.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    _Alignas(128) atomic_bool is_posted;
    function *function; /* this and the next three are read only after a claim */
    void *words, *context;
    int64_t parts;
    pool *pool;
    pthread_t thread;
} seat;

struct pool {
    _Alignas(128) atomic_int unfinished;
    atomic_bool has_failed;
    _Alignas(128) atomic_int sleepers;
    atomic_bool is_closing;
    int threads, started;
    pid_t process;
    pthread_mutex_t lock;
    pthread_cond_t bell;
    seat seats[];
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static int64_t nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static void claim(pool *p, seat *which) {
    if (!atomic_load_explicit(&which->is_posted, memory_order_relaxed)) return;
    if (!atomic_exchange(&which->is_posted, false)) return;
    if (which->function(which->words, which - p->seats, which->parts, which->context))
        p->has_failed = true;
    atomic_fetch_sub(&p->unfinished, 1);
}

static void await(pool *p, seat *own) {
    int64_t deadline = 0;
    for (int turn = 1; !own->is_posted && !p->is_closing; turn++) {
        relax();
        if (turn % POOL_PAUSES_PER_ROUND) continue;
        if (!deadline) deadline = nanoseconds() + POOL_WORKER_SPIN_NS;
        if (nanoseconds() < deadline) continue;
        pthread_mutex_lock(&p->lock);
        p->sleepers++;
        while (!own->is_posted && !p->is_closing) pthread_cond_wait(&p->bell, &p->lock);
        p->sleepers--;
        pthread_mutex_unlock(&p->lock);
        return;
    }
}

static void *serve(void *argument) {
    seat *own = argument;
    while (!own->pool->is_closing) {
        await(own->pool, own);
        claim(own->pool, own);
    }
    return NULL;
}

static void ring(pool *p) {
    pthread_mutex_lock(&p->lock);
    pthread_cond_broadcast(&p->bell);
    pthread_mutex_unlock(&p->lock);
}

/* Run the parts, and say whether one failed. There are no more parts than threads. */
bool ra_pool_run(pool *p, function *f, void *words, int64_t parts, void *context) {
    if (parts == 1) return f(words, 0, 1, context) != 0;
    atomic_store_explicit(&p->has_failed, false, memory_order_relaxed);
    atomic_store_explicit(&p->unfinished, (int)parts, memory_order_relaxed);
    for (seat *each = p->seats + parts; each-- > p->seats;) {
        each->function = f, each->words = words, each->context = context, each->parts = parts;
        each->is_posted = true;
    }
    if (p->sleepers && p->process == getpid()) ring(p); /* a forked child has no workers */
    for (int64_t part = 0; part < parts; part++) claim(p, &p->seats[part]);
    for (int turn = 1; p->unfinished; turn++)
        if (turn % (16 * POOL_PAUSES_PER_ROUND)) relax();
        else sched_yield();
    return p->has_failed;
}

static int cores(void) {
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
    long count = sysconf(_SC_NPROCESSORS_ONLN);
    return count < 1 ? 1 : count > POOL_MAX_THREADS ? POOL_MAX_THREADS : (int)count;
}

int ra_pool_create(int threads, pool **made) {
    if (threads < 0 || threads > POOL_MAX_THREADS)
        return fail(DATA_ERROR, "threads is from 1 to %d, or 0 for every core, not %d",
                    POOL_MAX_THREADS, threads);
    if (!threads) threads = cores();
    pool *p = *made = aligned_alloc(_Alignof(pool), sizeof(pool) + threads * sizeof(seat));
    if (!p) return no_memory();
    *p = (pool){.threads = threads, .started = 1, .process = getpid()};
    pthread_mutex_init(&p->lock, NULL), pthread_cond_init(&p->bell, NULL);
    for (int i = 0; i < threads; i++) p->seats[i] = (seat){.pool = p};
    pthread_attr_t attributes;
    sigset_t all, before; /* the program's signals are for its own threads */
    pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, POOL_STACK_BYTES);
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    /* The caller runs the parts of any thread that the system refuses, with the same results. */
    while (p->started < threads &&
           !pthread_create(&p->seats[p->started].thread, &attributes, serve, &p->seats[p->started]))
        p->started++;
    pthread_sigmask(SIG_SETMASK, &before, NULL), pthread_attr_destroy(&attributes);
    return OK;
}

void ra_pool_destroy(pool *p) {
    if (p && p->process == getpid()) {
        p->is_closing = true;
        ring(p);
        for (int i = 1; i < p->started; i++) pthread_join(p->seats[i].thread, NULL);
        pthread_mutex_destroy(&p->lock), pthread_cond_destroy(&p->bell);
    }
    free(p);
}

int ra_pool_threads(const pool *p) { return p->threads; }
