/* A session: an arena and a pool of threads, with which to go through a program's steps. */
#include <inttypes.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_THREADS = 1024, CACHE_LINE = 64, PAGE = 4096, HUGE_PAGE = 2 << 20 };

/* Pages straight from the kernel, so that they go back to it, and can be huge. */
typedef struct {
    char *data; /* aligned, within the mapping */
    int64_t bytes;
    void *mapping;
    size_t mapped_bytes;
} region;

typedef struct {
    char *data;  /* for this run */
    char *given; /* to the caller, last time */
    int64_t *shape;
    region owned, spare; /* they swap when the last result comes back as an input */
} output_state;

struct burnish_session {
    const brt_program *program;
    int threads;
    _Atomic pid_t process; /* whose lock and threads these are; negative while that process sets them up */
    pthread_mutex_t lock;
    pool *pool;
    region arena;
    int64_t *values, *slot_offsets;
    void **arguments;
    output_state *outputs;
    int64_t *step_ns; /* for a profile */
};

/* `mapping` is cleared first and set last, since another thread may fork at any moment. */
static void release(region *region) {
    void *mapping = __atomic_exchange_n(&region->mapping, NULL, __ATOMIC_SEQ_CST);
    if (mapping) munmap(mapping, region->mapped_bytes);
    memset(region, 0, sizeof *region);
}

/* Grows only. The contents are lost. */
static int32_t reserve(region *region, int64_t bytes, burnish_error *error) {
    if (region->mapping && bytes <= region->bytes) return BURNISH_OK;
    release(region);
    size_t alignment = bytes >= HUGE_PAGE / 2 ? HUGE_PAGE : PAGE;
    size_t usable = ((size_t)bytes + alignment - 1) / alignment * alignment;
    void *mapping = mmap(NULL, usable + alignment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED)
        return fail(error, BURNISH_NO_RESOURCES, "cannot allocate %" PRId64 " bytes of memory for these shapes", bytes);
    region->mapped_bytes = usable + alignment;
    region->data = (char *)mapping + -(uintptr_t)mapping % alignment;
    region->bytes = (int64_t)usable;
    __atomic_store_n(&region->mapping, mapping, __ATOMIC_SEQ_CST);
    if (alignment == HUGE_PAGE) madvise(region->data, usable, MADV_HUGEPAGE);
    return BURNISH_OK;
}

/* Threads do not survive fork(), and a lock may be held by one that did not: the child makes its own. */
static void adopt(burnish_session *session) {
    pid_t self = getpid(), owner;
    while ((owner = atomic_load(&session->process)) != self) {
        if (owner == -self || !atomic_compare_exchange_strong(&session->process, &owner, -self)) {
            sched_yield();
            continue;
        }
        pthread_mutex_init(&session->lock, NULL);
        free(session->pool);
        session->pool = NULL;
        atomic_store(&session->process, self);
    }
}

static int32_t start_threads(burnish_session *session, burnish_error *error) {
    if (!session->pool) session->pool = pool_create(session->threads);
    return session->pool ? BURNISH_OK : fail(error, BURNISH_NO_RESOURCES, "cannot start %d threads", session->threads);
}

static int64_t whole_lines(int64_t bytes) { return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

static bool holds_input(const region *region, const burnish_tensor *inputs, int32_t count) {
    for (int i = 0; i < count; i++)
        if ((uintptr_t)inputs[i].data - (uintptr_t)region->data < (uintptr_t)region->bytes) return true;
    return false;
}

/* Whether the session is to supply an output's memory: it has none, or has what an earlier run gave it. */
static bool is_owned(const output_state *state, const burnish_tensor *output) {
    return !output->data || (output->shape == state->shape && output->data == state->given);
}

static int32_t place_outputs(burnish_session *session, const burnish_tensor *inputs, const burnish_tensor *outputs,
                             burnish_error *error) {
    const brt_program *program = session->program;
    int32_t status = BURNISH_OK;
    for (int i = 0; !status && i < program->output_count; i++) {
        output_state *state = &session->outputs[i];
        state->data = outputs[i].data;
        if (!is_owned(state, &outputs[i])) {
            status = check_output(&program->outputs[i], &outputs[i], session->values, error);
            continue;
        }
        if (holds_input(&state->owned, inputs, program->input_count)) {
            region other = state->spare;
            state->spare = state->owned;
            state->owned = other;
        }
        status = reserve(&state->owned, session->values[program->outputs[i].bytes], error);
        state->data = state->owned.data;
    }
    return status;
}

/* The arena holds each thread's scratch memory, and then the slots. */
static int32_t place_arguments(burnish_session *session, const burnish_tensor *inputs, burnish_error *error) {
    const brt_program *program = session->program;
    int64_t end = brt_mul(session->threads, session->values[program->scratch_bytes]);
    for (int slot = 0; slot < program->slot_count; slot++) {
        session->slot_offsets[slot] = end;
        end = brt_add(end, whole_lines(brt_max(session->values[program->slot_bytes[slot]], 0)));
    }
    int32_t status = reserve(&session->arena, end, error);
    for (int i = 0; !status && i < program->place_count; i++) {
        int64_t at = program->places[i].at;
        switch (program->places[i].space) {
        case BRT_INPUT: session->arguments[i] = inputs[at].data; break;
        case BRT_OUTPUT: session->arguments[i] = session->outputs[at].data; break;
        case BRT_SLOT: session->arguments[i] = session->arena.data + session->slot_offsets[at]; break;
        case BRT_CONSTANT: session->arguments[i] = (void *)(program->constants + at); break;
        }
    }
    return status;
}

static int32_t call_kernel(burnish_session *session, const brt_step *step, burnish_error *error) {
    const brt_program *program = session->program;
    const int64_t *values = session->values;
    pool_job job = {step->kernel,        session->arguments + step->first_place, values, values[step->value],
                    session->arena.data, values[program->scratch_bytes]};
    int64_t start = session->step_ns ? now_ns() : 0;
    pool_fault fault = pool_run(session->pool, job);
    if (session->step_ns) session->step_ns[step - program->steps] += now_ns() - start;
    if (!fault.number) return BURNISH_OK;
    fail(error, 0, "%s", program->faults[step->first_fault + fault.number - 1]);
    if (fault.detail[1] >= 0)
        append(error, ": %" PRId64 " on an axis of %" PRId64 " elements", fault.detail[0], fault.detail[1]);
    return BURNISH_BAD_VALUE;
}

static int32_t run_steps(burnish_session *session, const brt_step *steps, int32_t count, burnish_error *error) {
    const brt_program *program = session->program;
    int64_t *values = session->values;
    int32_t status = BURNISH_OK;
    for (const brt_step *step = steps; !status && step < steps + count; step += 1 + step->length) {
        switch (step->kind) {
        case BRT_CALL: status = call_kernel(session, step, error); break;
        case BRT_REPEAT:
            for (values[step->counter] = 0; !status && values[step->counter] < values[step->value]; values[step->counter]++)
                status = run_steps(session, step + 1, step->length, error);
            break;
        case BRT_IF:
            if (*(const char *)session->arguments[step->first_place])
                status = run_steps(session, step + 1, step->length, error);
            break;
        case BRT_CHECK:
            if (values[step->value] < 0) status = unsuitable(program, values, program->faults[step->first_fault], error);
            break;
        }
    }
    return status;
}

static int32_t run_locked(burnish_session *session, const burnish_tensor *inputs, int32_t input_count,
                          burnish_tensor *outputs, burnish_error *error) {
    const brt_program *program = session->program;
    int32_t status = derive_values(program, inputs, input_count, session->values, error);
    for (int i = 0; !status && i < input_count; i++)
        status = check_data("input", &program->inputs[i], inputs[i].data, session->values, error);
    if (!status) status = start_threads(session, error);
    if (!status) status = place_outputs(session, inputs, outputs, error);
    if (!status) status = place_arguments(session, inputs, error);
    if (status) return status;

    uint64_t callers_mode = swap_float_mode(DEFAULT_FLOAT_MODE);
    atomic_store(&session->pool->running, true);
    status = run_steps(session, program->steps, program->step_count, error);
    atomic_store(&session->pool->running, false);
    swap_float_mode(callers_mode);

    for (int i = 0; !status && i < program->output_count; i++) {
        const brt_port *port = &program->outputs[i];
        output_state *state = &session->outputs[i];
        if (!is_owned(state, &outputs[i])) continue;
        state->given = state->data;
        write_shape(port, session->values, state->shape);
        outputs[i] = (burnish_tensor){state->data, port->info.dtype, port->info.rank, state->shape};
    }
    return status;
}

int32_t brt_run(burnish_session *session, const burnish_tensor *inputs, int32_t input_count, burnish_tensor *outputs,
                int32_t output_count, burnish_error *error) {
    if (!session) return fail(error, BURNISH_BAD_ARGUMENT, "the session is NULL");
    if (!outputs || output_count != session->program->output_count)
        return fail(error, BURNISH_BAD_ARGUMENT, "expected %d outputs, got %d", session->program->output_count,
                    outputs ? output_count : 0);
    adopt(session);
    pthread_mutex_lock(&session->lock);
    int32_t status = run_locked(session, inputs, input_count, outputs, error);
    pthread_mutex_unlock(&session->lock);
    return status;
}

/* Never NULL for a count of 0. */
static void *zeroed(int32_t count, size_t bytes) { return calloc((size_t)count + 1, bytes); }

static bool allocate_tables(burnish_session *session) {
    const brt_program *program = session->program;
    session->values = zeroed(program->value_count, sizeof(int64_t));
    session->slot_offsets = zeroed(program->slot_count, sizeof(int64_t));
    session->arguments = zeroed(program->place_count, sizeof(void *));
    session->outputs = zeroed(program->output_count, sizeof(output_state));
    bool complete = session->values && session->slot_offsets && session->arguments && session->outputs;
    for (int i = 0; complete && i < program->output_count; i++)
        complete = (session->outputs[i].shape = zeroed(program->outputs[i].info.rank, sizeof(int64_t))) != NULL;
    return complete;
}

int32_t brt_open(const brt_program *program, int32_t threads, burnish_session **result, burnish_error *error) {
    if (!result) return fail(error, BURNISH_BAD_ARGUMENT, "the place for the session is NULL");
    *result = NULL;
    if (threads < 0 || threads > MOST_THREADS)
        return fail(error, BURNISH_BAD_ARGUMENT, "threads must be from 0 to %d, not %d", MOST_THREADS, threads);
    int32_t status = brt_require_features(program->features, error);
    if (status) return status;
    burnish_session *session = calloc(1, sizeof *session);
    if (!session) return fail(error, BURNISH_NO_RESOURCES, "out of memory");
    session->program = program;
    session->threads = threads ? threads : program->threads ? program->threads : usable_cores();
    adopt(session);
    status = allocate_tables(session) ? start_threads(session, error) : fail(error, BURNISH_NO_RESOURCES, "out of memory");
    if (status)
        brt_close(session);
    else
        *result = session;
    return status;
}

int32_t brt_threads(const burnish_session *session) { return session ? session->threads : 0; }

void brt_profile(burnish_session *session, int64_t *step_ns) { session->step_ns = step_ns; }

void brt_close(burnish_session *session) {
    if (!session) return;
    adopt(session);
    if (session->pool) pool_destroy(session->pool);
    pthread_mutex_destroy(&session->lock);
    release(&session->arena);
    for (int i = 0; session->outputs && i < session->program->output_count; i++) {
        release(&session->outputs[i].owned);
        release(&session->outputs[i].spare);
        free(session->outputs[i].shape);
    }
    free(session->outputs);
    free(session->arguments);
    free(session->slot_offsets);
    free(session->values);
    free(session);
}
