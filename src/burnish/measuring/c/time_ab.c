/* Part of harness.c: times kernels. The loop over turns is in C, so that no network round trip interrupts it. */

enum {
    LONGEST_CACHED_RING_BYTES = 48 << 20,
    STILL_WARM_NS = 8000000, /* so short a pause leaves no time to build or to pack much */
    SHORTEST_TURN_NS = 200000 /* a quicker kernel runs several times in one turn */
};

static int ascending(const void *first, const void *second) {
    double a = *(const double *)first, b = *(const double *)second;
    return (a > b) - (a < b);
}

/* Sorts `values` in place, and returns their median. */
static double median(double *values, int64_t count) {
    qsort(values, (size_t)count, sizeof *values, ascending);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

/* Reloads a small ring into the last-level cache. A small model's weights stay there, but a build has evicted these. */
static void warm(const harness *harness) {
    if (harness->ring_bytes > LONGEST_CACHED_RING_BYTES || now_ns() - harness->last_run_ns < STILL_WARM_NS) return;
    for (int64_t at = 0; at < harness->ring_bytes; at += LINE) (void)*(volatile const char *)(harness->ring + at);
}

/* Times one turn, which is `runs` runs in a row. Returns their median in seconds, or NaN after a fault. */
static double turn(harness *harness, kernel kernel, int64_t runs) {
    double seconds[runs];
    for (int64_t run = 0; run < runs; run++)
        if (isnan(seconds[run] = run_kernel(harness, kernel, true))) return NAN;
    return median(seconds, runs);
}

#pragma GCC visibility push(default)

/* Takes a harness, a kernel and nanoseconds. Answers the seconds of the fastest run, and of the first quartile's. */
int32_t harness_time(const int64_t *given, double *answer) {
    words from = list_at(given);
    harness *harness = take_address(&from);
    kernel kernel = take_kernel(&from);
    warm(harness);
    double seconds[MOST_RUNS];
    int64_t runs = 0, start = now_ns(), length = take(&from);
    for (; runs < 10 || now_ns() < start + length; runs++) /* the last runs are kept */
        if (isnan(seconds[runs % MOST_RUNS] = run_kernel(harness, kernel, true))) return HARNESS_FAULT;
    runs = brt_min(runs, MOST_RUNS);
    qsort(seconds, (size_t)runs, sizeof *seconds, ascending);
    answer[0] = seconds[0];
    answer[1] = seconds[runs / 4];
    return HARNESS_OK;
}

/* Times a candidate against its rival, in pairs of turns. Takes:
 *   - a harness;
 *   - the least number of pairs;
 *   - the nanoseconds after which no new pair starts;
 *   - a list with a cutoff for each pair: the speed-up, in millionths, below which the timing stops there;
 *   - a count of sizes, and the candidate and its rival at each.
 * Answers the candidate's seconds and its speed-up, as geometric means over the sizes.
 *
 * Turns alternate, and only their ratios are compared, since a machine's speed drifts by more than the gains. */
int32_t harness_time_ab(const int64_t *given, double *answer) {
    words from = list_at(given);
    harness *harness = take_address(&from);
    int64_t fewest = take(&from), length = take(&from);
    words cutoffs = take_list(&from);
    int64_t sizes = take(&from), most = cutoffs.end - cutoffs.next, runs[sizes];
    kernel sides[sizes][2];
    warm(harness);
    for (int64_t size = 0; size < sizes; size++) {
        sides[size][0] = take_kernel(&from);
        sides[size][1] = take_kernel(&from);
        double first = turn(harness, sides[size][1], 1);
        if (isnan(first)) return HARNESS_FAULT;
        runs[size] = brt_min((int64_t)(SHORTEST_TURN_NS / 1e9 / first) + 1, MOST_RUNS);
    }
    double ours[sizes][most], ratios[sizes][most];
    int64_t deadline = now_ns() + length;
    for (int64_t pairs = 1; pairs <= most; pairs++) {
        answer[0] = answer[1] = 1;
        for (int64_t size = 0; size < sizes; size++) {
            double seconds[2];
            for (int64_t step = 1; step <= 2; step++) {
                int64_t side = (pairs + step) % 2; /* who goes first alternates; side 0 is the candidate */
                seconds[side] = turn(harness, sides[size][side], runs[size]);
                if (isnan(seconds[side])) return HARNESS_FAULT;
            }
            ours[size][pairs - 1] = seconds[0];
            ratios[size][pairs - 1] = seconds[1] / seconds[0];
            answer[0] *= pow(median(ours[size], pairs), 1.0 / (double)sizes);
            answer[1] *= pow(median(ratios[size], pairs), 1.0 / (double)sizes);
        }
        if (answer[1] < (double)take(&cutoffs) / 1e6 || (pairs >= fewest && now_ns() > deadline)) break;
    }
    return HARNESS_OK;
}

#pragma GCC visibility pop
