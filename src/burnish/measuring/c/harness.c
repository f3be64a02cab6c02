/* Checks and times a kernel on the runtime's own pool, with the caches as a model would leave them.
 *
 * It runs in the tuner's process and, through device.c or device.mjs, on a device.
 * So that a call can be sent there, each entry point takes one flat array of 64-bit words, and answers by filling in a
 * few doubles. harness.py encodes the words. */
#define _GNU_SOURCE

#include <math.h>
#include <string.h>
#include <unistd.h>

#include "program.h"

#include "pool.c"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

enum { LINE = 64, TOUCH_BYTES = 4096, CANARY = 0xff, MOST_RUNS = 4096, ANSWER_NUMBERS = 8 };
enum { HARNESS_OK, HARNESS_FAULT, HARNESS_NO_THREADS };

/* A cursor over a call's words, which are numbers, addresses and lists. A list starts with its length in words. */
typedef struct {
    const int64_t *next, *end;
} words;

static bool has_more(words list) { return list.next < list.end; }
static int64_t take(words *from) { return *from->next++; }
static void *take_address(words *from) { return (void *)(intptr_t)take(from); }
static words list_at(const int64_t *start) { return (words){start + 1, start + 1 + *start}; }

static words take_list(words *from) {
    words list = list_at(from->next);
    from->next = list.end;
    return list;
}

typedef struct {
    pool *pool;
    char *ring; /* stands in for a model's weights, whose values do not bear on the time */
    int64_t ring_bytes, next;
    int64_t last_run_ns; /* when a kernel last read the ring */
} harness;

enum {
    ROLE_PLAIN,
    ROLE_INPUT,  /* an earlier kernel has just written it */
    ROLE_WEIGHTS /* all the model's other weights have been read since its last use */
};

typedef struct {
    burnish_kernel *const *functions;
    char *scratch;
    int64_t scratch_bytes; /* for each thread */
    words dims;
    words buffers; /* for each: address, bytes, role */
    words calls;   /* for each function: its tasks, and a list of its buffers' numbers */
} kernel;

static kernel take_kernel(words *from) {
    kernel taken;
    taken.functions = take_address(from);
    taken.scratch = take_address(from);
    taken.scratch_bytes = take(from);
    taken.dims = take_list(from);
    taken.buffers = take_list(from);
    taken.calls = take_list(from);
    return taken;
}

/* A pool task that rewrites a buffer with its own values, which leaves it in the caches of the pool's threads. */
static int32_t touch(void *const *arguments, const int64_t *bytes, int64_t begin, int64_t end, void *scratch,
                     int64_t *detail) {
    (void)scratch, (void)detail;
    volatile char *data = arguments[0];
    for (int64_t at = begin * TOUCH_BYTES; at < brt_min(end * TOUCH_BYTES, *bytes); at += LINE) data[at] = data[at];
    return 0;
}

/* Returns a buffer's address. With `as_in_model`, an input is rewritten first, and weights are replaced by the next
 * stretch of the ring. */
static void *take_buffer(words *from, harness *harness, bool as_in_model) {
    void *data = take_address(from);
    int64_t bytes = take(from), role = take(from);
    if (as_in_model && role == ROLE_INPUT)
        pool_run(harness->pool, (pool_job){touch, &data, &bytes, bytes / TOUCH_BYTES + 1, NULL, 0});
    if (!as_in_model || role != ROLE_WEIGHTS || bytes > harness->ring_bytes) return data;
    int64_t start = harness->next + bytes > harness->ring_bytes ? 0 : harness->next;
    harness->next = (start + bytes + LINE - 1) / LINE * LINE;
    return harness->ring + start;
}

/* Returns the seconds of one run, or NaN after a fault. With `as_in_model`, the kernel's results are meaningless. */
static double run_kernel(harness *harness, kernel kernel, bool as_in_model) {
    atomic_store(&harness->pool->running, true); /* never cleared, so the threads stay awake between runs */
    void *data[kernel.buffers.end - kernel.buffers.next];
    for (int i = 0; has_more(kernel.buffers); i++) data[i] = take_buffer(&kernel.buffers, harness, as_in_model);
    int64_t start = now_ns();
    while (has_more(kernel.calls)) {
        int64_t tasks = take(&kernel.calls);
        words numbers = take_list(&kernel.calls);
        void *arguments[numbers.end - numbers.next];
        for (int i = 0; has_more(numbers); i++) arguments[i] = data[take(&numbers)];
        pool_job job = {*kernel.functions++, arguments, kernel.dims.next, tasks, kernel.scratch, kernel.scratch_bytes};
        if (pool_run(harness->pool, job).number) return NAN;
    }
    int64_t end = now_ns();
    if (as_in_model) harness->last_run_ns = end;
    return (double)brt_max(end - start, 1) / 1e9;
}

#include "check.c"
#include "time_ab.c"

#pragma GCC visibility push(default)

/* Takes memory for the harness, a thread count, and memory for the ring with its size. */
int32_t harness_open(const int64_t *given, double *answer) {
    (void)answer;
    words from = list_at(given);
    harness *harness = take_address(&from);
    os_ask_for_amx(); /* which a session would do, but these kernels run without one */
    harness->pool = pool_create((int)take(&from));
    harness->ring = take_address(&from);
    harness->ring_bytes = take(&from);
    for (int64_t i = 0; i < harness->ring_bytes / 4; i++) ((float *)harness->ring)[i] = 0x1p-7f;
    return harness->pool ? HARNESS_OK : HARNESS_NO_THREADS;
}

int32_t harness_close(const int64_t *given, double *answer) {
    (void)answer;
    words from = list_at(given);
    pool_destroy(((harness *)take_address(&from))->pool);
    return HARNESS_OK;
}

#ifdef __linux__
/* Answers 1 if this CPU is known to be emulated. */
int32_t harness_is_emulated(const int64_t *given, double *answer) {
    (void)given;
    /* A user-mode emulator fakes /proc/self/exe to name its guest, but not /proc/thread-self/exe. */
    char guest[1024] = "", real[1024] = "";
    *answer = readlink("/proc/self/exe", guest, sizeof guest - 1) > 0 &&
              readlink("/proc/thread-self/exe", real, sizeof real - 1) > 0 && strcmp(guest, real) != 0;
#if defined(__x86_64__)
    unsigned highest, name[3];
    __cpuid(0x40000000, highest, name[0], name[1], name[2]);
    if (memcmp(name, "TCGTCGTCGTCG", sizeof name) == 0) *answer = 1; /* QEMU without KVM */
#else
    uint64_t identity = 0;
    if (getauxval(AT_HWCAP) & 1 << 11) __asm__ volatile("mrs %0, midr_el1" : "=r"(identity)); /* Linux emulates it */
    if ((identity & 0xff00fff0) == 'Q' << 4) *answer = 1; /* QEMU's own CPU: implementer 0, part 'Q' */
#endif
    return HARNESS_OK;
}
#endif

#pragma GCC visibility pop
