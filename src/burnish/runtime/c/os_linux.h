/* os.h for Linux and Android. cores.c counts their cores. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

typedef pthread_mutex_t os_mutex;
typedef pthread_cond_t os_condition;
typedef pthread_t os_thread;
#define OS_MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER

static inline int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

static inline int64_t now_ns(void) { return read_clock(CLOCK_MONOTONIC); }
static inline int64_t coarse_now_ns(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }

static inline void os_mutex_init(os_mutex *mutex) { pthread_mutex_init(mutex, NULL); }
static inline void os_mutex_destroy(os_mutex *mutex) { pthread_mutex_destroy(mutex); }
static inline void os_mutex_lock(os_mutex *mutex) { pthread_mutex_lock(mutex); }
static inline void os_mutex_unlock(os_mutex *mutex) { pthread_mutex_unlock(mutex); }

static inline bool os_mutex_lock_within(os_mutex *mutex, int64_t ns) {
    int64_t until = read_clock(CLOCK_REALTIME) + ns;
    return !pthread_mutex_timedlock(mutex, &(struct timespec){until / 1000000000, until % 1000000000});
}

static inline void os_condition_init(os_condition *condition) { pthread_cond_init(condition, NULL); }
static inline void os_condition_destroy(os_condition *condition) { pthread_cond_destroy(condition); }
static inline void os_condition_wait(os_condition *condition, os_mutex *mutex) { pthread_cond_wait(condition, mutex); }
static inline void os_condition_broadcast(os_condition *condition) { pthread_cond_broadcast(condition); }

static inline bool os_thread_start(os_thread *thread, void *(*main)(void *), void *argument) {
    sigset_t all, before; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_started = !pthread_create(thread, NULL, main, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return has_started;
}

static inline void os_thread_join(os_thread *thread) { pthread_join(*thread, NULL); }
static inline void os_yield(void) { sched_yield(); }

static inline const char *os_variable(const char *name) { return getenv(name); }
static inline int os_process(void) { return getpid(); }
static inline void os_around_fork(void (*before)(void), void (*after)(void)) { pthread_atfork(before, after, after); }

static inline void *os_map(size_t bytes) {
    void *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return mapping == MAP_FAILED ? NULL : mapping;
}

static inline void os_unmap(void *mapping, size_t bytes) { munmap(mapping, bytes); }
static inline void os_prefer_huge_pages(void *start, size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }

static inline void *os_aligned(size_t alignment, size_t bytes) {
    void *memory;
    return posix_memalign(&memory, alignment, bytes) ? NULL : memory;
}

static inline void os_free(void *memory) { free(memory); }
static inline int64_t os_memory_bytes(void) { return (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE); }
