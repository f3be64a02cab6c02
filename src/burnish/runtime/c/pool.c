/* A persistent work-stealing pool of threads, which runs one kernel's tasks at a time.
 *
 * Each thread is given a contiguous share of the tasks, so from kernel to kernel it tends to touch the same data. It
 * claims tasks from the front of its own share, and then steals from the back of the others'. There is no barrier: a
 * kernel ends when its tasks are done, so a descheduled thread delays nobody unless it is in the middle of a task.
 *
 * A share's two ends must fit in one atomic word, so they count units. A unit is one task, unless the kernel has 2^31
 * tasks or more. */
#include <stdatomic.h>

#include "os.h"

enum {
    LINE_PAIR = 128,      /* CPUs fetch cache lines in pairs */
    SPINS_PER_YIELD = 256,
    LINGER_NS = 200000,   /* how long to spin after a run before sleeping: the next often follows at once */
    LONGEST_WAIT_NS = 5000000 /* how long to spin within a run before sleeping */
};

typedef struct {
    burnish_kernel *kernel;
    void *const *arguments;
    const int64_t *dims;
    int64_t tasks;
    char *scratch;
    int64_t scratch_bytes; /* for each thread */
} pool_job;

/* A failed check in a kernel, such as an index out of range. */
typedef struct {
    int32_t number; /* 0 for none */
    int64_t detail[2];
} pool_fault;

typedef struct pool pool;

typedef struct {
    _Alignas(LINE_PAIR) _Atomic uint64_t share; /* the units not yet claimed: begin << 32 | end */
    pool *pool;
    os_thread thread;
} pool_worker;

struct pool {
    /* A thread reads the job only after claiming work. The job cannot change until that work is done. */
    _Alignas(LINE_PAIR) pool_job job;
    int64_t unit_tasks;
    int size, started;
    burnish_parallel *lent; /* if not NULL, runs work on a back end's threads, and the pool has none of its own */
    pool_fault fault;
    atomic_bool faulted;
    _Alignas(LINE_PAIR) _Atomic int64_t units_left;
    _Alignas(LINE_PAIR) atomic_bool running;
    atomic_bool stopping;
    atomic_int sleepers;
    os_mutex mutex;
    os_condition wake;
    pool_worker workers[]; /* the first is the calling thread */
};

/* One iteration of a spin-wait. Every so often it yields the core, and then returns true. */
static bool spin_once(unsigned *turns) {
    if (++*turns % SPINS_PER_YIELD == 0) {
        os_yield();
        return true;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    return false;
}

/* Each thread has its own rounding and flush-to-zero modes. All use the defaults while they run tasks, so that results
 * do not depend on which thread runs which. */
#if defined(__x86_64__)
enum { DEFAULT_FLOAT_MODE = 0x1f80 };

static uint64_t swap_float_mode(uint64_t mode) {
    uint64_t before = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr((unsigned)mode);
    return before;
}
#elif defined(__aarch64__)
enum { DEFAULT_FLOAT_MODE = 0 };

static uint64_t swap_float_mode(uint64_t mode) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"(mode));
    return before;
}
#else
enum { DEFAULT_FLOAT_MODE = 0 };

static uint64_t swap_float_mode(uint64_t mode) { return mode; } /* WebAssembly has no modes */
#endif

static bool has_work(pool_worker *worker) {
    uint64_t share = atomic_load(&worker->share);
    return share >> 32 != (uint32_t)share;
}

/* Claims a quarter of what is left of a share, as [begin, end). Returns false if it is empty. So claims are large at
 * first, which saves atomic operations, and single units at the end, which balances the load. */
static bool claim(pool_worker *owner, bool from_front, int64_t *begin, int64_t *end) {
    uint64_t share = atomic_load(&owner->share), count, rest;
    do {
        uint64_t first = share >> 32, stop = (uint32_t)share;
        if (first == stop) return false;
        count = (stop - first + 3) / 4;
        *begin = (int64_t)(from_front ? first : stop - count);
        rest = from_front ? share + (count << 32) : share - count;
    } while (!atomic_compare_exchange_weak(&owner->share, &share, rest));
    *end = *begin + (int64_t)count;
    return true;
}

static void run_tasks(pool *pool, int self, int64_t begin, int64_t end) {
    const pool_job *job = &pool->job;
    pool_fault fault;
    char *scratch = job->scratch + self * job->scratch_bytes;
    fault.number = job->kernel(job->arguments, job->dims, begin, end, scratch, fault.detail);
    if (fault.number && !atomic_exchange(&pool->faulted, true)) pool->fault = fault;
}

/* Runs the thread's own share, then steals from each of the others in turn. */
static void work_and_steal(pool *pool, int self) {
    for (int turn = 0; turn < pool->size; turn++) {
        int64_t begin, end, done = 0;
        while (claim(&pool->workers[(self + turn) % pool->size], turn == 0, &begin, &end)) {
            run_tasks(pool, self, begin * pool->unit_tasks, brt_min(end * pool->unit_tasks, pool->job.tasks));
            done += end - begin;
        }
        if (done) atomic_fetch_sub(&pool->units_left, done);
    }
}

/* Returns when there may be work, or the pool is stopping. */
static void await_work(pool_worker *worker) {
    pool *pool = worker->pool;
    unsigned turns = 0;
    int64_t since = 0;
    while (!has_work(worker) && !atomic_load(&pool->stopping)) {
        if (!spin_once(&turns)) continue;
        if (!since) since = now_ns();
        if (now_ns() - since < (atomic_load(&pool->running) ? LONGEST_WAIT_NS : LINGER_NS)) continue;
        os_mutex_lock(&pool->mutex);
        atomic_fetch_add(&pool->sleepers, 1);
        if (!has_work(worker) && !atomic_load(&pool->stopping)) os_condition_wait(&pool->wake, &pool->mutex);
        atomic_fetch_sub(&pool->sleepers, 1);
        os_mutex_unlock(&pool->mutex);
        return;
    }
}

static void *worker_main(void *argument) {
    pool_worker *worker = argument;
    pool *pool = worker->pool;
    swap_float_mode(DEFAULT_FLOAT_MODE);
    while (!atomic_load(&pool->stopping)) {
        await_work(worker);
        work_and_steal(pool, (int)(worker - pool->workers));
    }
    return NULL;
}

static void wake_sleepers(pool *pool) {
    os_mutex_lock(&pool->mutex);
    os_condition_broadcast(&pool->wake);
    os_mutex_unlock(&pool->mutex);
}

static void work_on_lent_thread(void *argument, int32_t thread) {
    uint64_t owners_mode = swap_float_mode(DEFAULT_FLOAT_MODE);
    work_and_steal(argument, thread);
    swap_float_mode(owners_mode);
}

/* Runs all the job's tasks, and returns one of their faults if there were any. */
static pool_fault pool_run(pool *pool, pool_job job) {
    pool->job = job;
    if (pool->size == 1 || job.tasks <= 1) {
        run_tasks(pool, 0, 0, job.tasks);
    } else {
        pool->unit_tasks = job.tasks / INT32_MAX + 1;
        int64_t units = (job.tasks - 1) / pool->unit_tasks + 1;
        atomic_store(&pool->units_left, units);
        for (int i = pool->size; i-- > 0;)
            atomic_store(&pool->workers[i].share, (uint64_t)(units * i / pool->size) << 32 | units * (i + 1) / pool->size);
        if (atomic_load(&pool->sleepers)) wake_sleepers(pool);
        if (pool->lent) pool->lent(work_on_lent_thread, pool, pool->size);
        work_and_steal(pool, 0);
        for (unsigned turns = 0; atomic_load(&pool->units_left);) spin_once(&turns);
    }
    if (!atomic_load(&pool->faulted)) return (pool_fault){0};
    atomic_store(&pool->faulted, false);
    return pool->fault;
}

typedef struct {
    pool *pool;
    const brt_openmp *openmp;
    void (*lead)(void *argument);
    void *argument;
} team_call;

static void join_team(void *argument) {
    team_call *call = argument;
    pool *pool = call->pool;
    int self = call->openmp->thread_number();
    if (self == 0) {
        call->lead(call->argument);
        atomic_store(&pool->stopping, true);
        if (atomic_load(&pool->sleepers)) wake_sleepers(pool);
    } else {
        uint64_t owners_mode = swap_float_mode(DEFAULT_FLOAT_MODE);
        pool->workers[self].pool = pool;
        worker_main(&pool->workers[self]);
        swap_float_mode(owners_mode);
    }
}

/* Calls `lead`, and meanwhile the caller's OpenMP team serves as the workers of a pool that has no threads. One parallel
 * region spans all the kernels, so there is still no barrier between them. A smaller team steals the missing shares. */
static void pool_with_team(pool *pool, const brt_openmp *openmp, void (*lead)(void *), void *argument) {
    openmp->parallel(join_team, &(team_call){pool, openmp, lead, argument}, (unsigned)pool->size, 0);
    atomic_store(&pool->stopping, false);
}

static void pool_destroy(pool *pool) {
    atomic_store(&pool->stopping, true);
    wake_sleepers(pool);
    for (int i = 1; i < pool->started; i++) os_thread_join(&pool->workers[i].thread);
    os_condition_destroy(&pool->wake);
    os_mutex_destroy(&pool->mutex);
    os_free(pool);
}

/* Makes a pool that starts no threads, and runs on those of `lent`. Returns NULL if memory ran out. */
static pool *pool_borrow(int size, burnish_parallel *lent) {
    size_t bytes = sizeof(pool) + (size_t)size * sizeof(pool_worker);
    void *memory = os_aligned(LINE_PAIR, bytes);
    if (!memory) return NULL;
    pool *pool = memset(memory, 0, bytes);
    pool->size = size;
    os_mutex_init(&pool->mutex);
    os_condition_init(&pool->wake);
    pool->lent = lent;
    return pool;
}

/* Makes a pool of `size` threads, counting the caller's. Returns NULL if memory or threads ran out. */
static pool *pool_create(int size) {
    pool *pool = pool_borrow(size, NULL);
    if (!pool) return NULL;
    for (pool->started = 1; pool->started < size; pool->started++) {
        pool_worker *worker = &pool->workers[pool->started];
        worker->pool = pool;
        if (!os_thread_start(&worker->thread, worker_main, worker)) break;
    }
    if (pool->started == size) return pool;
    pool_destroy(pool);
    return NULL;
}
