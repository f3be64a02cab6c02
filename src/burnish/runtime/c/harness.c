/* Times a kernel on the runtime's own pool, with the caches as a model would leave them. */
#define _GNU_SOURCE

#include <string.h>

#include "program.h"

#include "pool.c"

enum { LINE = 64, TOUCH_BYTES = 4096 };

typedef struct {
    char *data;
    int64_t bytes;
    enum {
        HARNESS_PLAIN,
        HARNESS_INPUT,  /* an earlier kernel has just written it */
        HARNESS_WEIGHTS /* all the model's other weights have been read since it last was */
    } role;
} harness_buffer;

typedef struct {
    burnish_kernel *kernel;
    int64_t tasks, buffer_count;
    const int64_t *buffers;
} harness_call;

typedef struct {
    const harness_call *calls;
    const harness_buffer *buffers;
    int64_t call_count, buffer_count;
    const int64_t *dims;
    char *scratch;
    int64_t scratch_bytes; /* for each thread */
} harness_kernel;

/* Stands in for a model's weights, whose values do not bear on the time. Each run takes the next stretch. */
typedef struct {
    char *data;
    int64_t bytes, next;
} harness_ring;

static int32_t touch(void *const *arguments, const int64_t *bytes, int64_t begin, int64_t end, void *scratch,
                     int64_t *detail) {
    (void)scratch, (void)detail;
    volatile char *data = arguments[0];
    for (int64_t at = begin * TOUCH_BYTES; at < brt_min(end * TOUCH_BYTES, *bytes); at += LINE) data[at] = data[at];
    return 0;
}

static char *prepare(pool *pool, const harness_buffer *buffer, harness_ring *ring) {
    if (ring && buffer->role == HARNESS_INPUT) {
        void *data = buffer->data;
        pool_run(pool, (pool_job){touch, &data, &buffer->bytes, buffer->bytes / TOUCH_BYTES + 1, NULL, 0});
    }
    if (!ring || buffer->role != HARNESS_WEIGHTS || buffer->bytes > ring->bytes) return buffer->data;
    int64_t start = ring->next + buffer->bytes > ring->bytes ? 0 : ring->next;
    ring->next = (start + buffer->bytes + LINE - 1) / LINE * LINE;
    return ring->data + start;
}

#pragma GCC visibility push(default)

pool *harness_open(int32_t threads) { return pool_create(threads); }
void harness_close(pool *pool) { pool_destroy(pool); }

/* Without a ring it runs on the buffers as they are, for its results. Returns 0, or the number of a fault. */
int32_t harness_run(pool *pool, const harness_kernel *kernel, harness_ring *ring, int64_t runs, int64_t *ns) {
    int32_t fault = 0;
    atomic_store(&pool->running, true); /* and stays so, which keeps the threads awake from one call to the next */
    for (int64_t run = 0; !fault && run < runs; run++) {
        char *data[kernel->buffer_count];
        for (int64_t i = 0; i < kernel->buffer_count; i++) data[i] = prepare(pool, &kernel->buffers[i], ring);
        int64_t start = now_ns();
        for (const harness_call *call = kernel->calls; !fault && call < kernel->calls + kernel->call_count; call++) {
            void *arguments[call->buffer_count];
            for (int64_t i = 0; i < call->buffer_count; i++) arguments[i] = data[call->buffers[i]];
            pool_job job = {call->kernel, arguments, kernel->dims, call->tasks, kernel->scratch, kernel->scratch_bytes};
            fault = pool_run(pool, job).number;
        }
        ns[run] = now_ns() - start;
    }
    return fault;
}
