/* How often in a second this machine can read so many bytes: read_memory BYTES THREADS.
 *
 * This bounds generation, which reads every weight for each token. It tries one to eight streams in a thread, with and
 * without prefetching, on huge pages, and prints the rate of each of these patterns.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { PASSES = 7, MOST_STREAMS = 8, PREFETCH_LINES = 64, HUGE_PAGE = 2 << 20, MOST_THREADS = 256 };

/* As wide as the CPU's own vectors: gcc would keep a wider sum on the stack, and be several times slower than memory. */
typedef uint64_t vector __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
enum { VECTORS_PER_LINE = 64 / sizeof(vector) };
typedef struct {
    vector parts[VECTORS_PER_LINE];
} line;

typedef struct {
    const line *lines;
    size_t count, streams;
    int prefetches;
    vector sum;
} share;

static void *read_share(void *argument) {
    share *self = argument;
    size_t length = self->count / self->streams, ahead = PREFETCH_LINES / self->streams;
    vector sum = {0};
    for (int pass = 0; pass < PASSES; pass++)
        for (size_t step = 0; step < length; step++)
            for (size_t stream = 0; stream < self->streams; stream++) {
                const line *next = self->lines + stream * length + step;
                if (self->prefetches) __builtin_prefetch(next + ahead);
                for (int part = 0; part < VECTORS_PER_LINE; part++) sum += next->parts[part];
            }
    self->sum = sum;
    return NULL;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    size_t bytes = argc == 3 ? strtoull(argv[1], NULL, 10) : 0, threads = argc == 3 ? strtoull(argv[2], NULL, 10) : 0;
    size_t room = (bytes / HUGE_PAGE + 2) * HUGE_PAGE;
    line *lines = aligned_alloc(HUGE_PAGE, room);
    if (!lines || threads < 1 || threads > MOST_THREADS) return 1;
    madvise(lines, room, MADV_HUGEPAGE);
    memset(lines, 1, room);

    for (size_t streams = 1; streams <= MOST_STREAMS; streams *= 2)
        for (int prefetches = 0; prefetches < 2; prefetches++) {
            pthread_t ids[MOST_THREADS];
            share shares[MOST_THREADS];
            size_t count = bytes / sizeof(line) / threads;
            double start = now();
            for (size_t n = 0; n < threads; n++) {
                shares[n] = (share){lines + n * count, count, streams, prefetches, {0}};
                if (pthread_create(&ids[n], NULL, read_share, &shares[n])) return 1;
            }
            for (size_t n = 0; n < threads; n++) pthread_join(ids[n], NULL);
            printf("%f\n", PASSES / (now() - start));
        }
    return 0;
}
