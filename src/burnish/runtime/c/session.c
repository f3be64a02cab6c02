/* A session: an arena and a pool of threads, with which to run a program's steps. */
#include <inttypes.h>

enum { MOST_THREADS = 1024, POLL_NS = 50000000 };

/* The memory that a session supplies for an output, if the caller does not. */
typedef struct {
    char *given; /* the pointer that the last run returned */
    int64_t *shape;
    pages owned, spare; /* swapped when the last result comes back as an input, so that it is not overwritten */
} output_state;

/* How a caller can cancel its run. */
typedef struct {
    int32_t (*should_stop)(void *context);
    void *context;
    int64_t due_ns; /* when to ask next; 0 before the first look at the clock */
} watch;

struct burnish_session {
    run_state run; /* first, so that `call_step` can cast it to the session */
    int threads;
    atomic_int process; /* the process that owns the lock and the pool; negated while it sets them up */
    os_mutex lock;
    pool *pool;
    brt_openmp openmp; /* if it is set, runs use its threads, and the pool has none */
    pages arena, workspace; /* the workspace is lent to external regions, and to kernels whose scratch size is late */
    pages *buffers;
    output_state *outputs;
    region_state *regions;
    int64_t *step_ns; /* each step's time, while profiling; else NULL */
    int64_t runs, seed, memory_bytes;
    watch watch; /* of the run in progress */
};

/* Makes the session usable in this process. Threads do not survive fork(), and one of them may have held the lock,
 * so a child needs a new lock and a new pool. */
static void adopt(burnish_session *session) {
    int self = os_process(), owner;
    while ((owner = atomic_load(&session->process)) != self) {
        if (owner == -self || !atomic_compare_exchange_strong(&session->process, &owner, -self)) {
            os_yield();
            continue;
        }
        os_mutex_init(&session->lock);
        os_free(session->pool);
        session->pool = NULL;
        session->seed = (now_ns() ^ (int64_t)self << 38 ^ (int64_t)(uintptr_t)session) & (((int64_t)1 << 60) - 1);
        atomic_store(&session->process, self);
    }
}

static int32_t start_threads(burnish_session *session, burnish_error *error) {
    if (session->pool) return BURNISH_OK;
    burnish_parallel *lent = lent_threads(session->run.program);
    session->pool = lent || session->openmp.parallel ? pool_borrow(session->threads, lent) : pool_create(session->threads);
    return session->pool ? BURNISH_OK : fail(error, BURNISH_NO_RESOURCES, "cannot start %d threads", session->threads);
}

static bool holds_input(const pages *pages, const burnish_tensor *inputs, int32_t count) {
    for (int i = 0; i < count; i++)
        if ((uintptr_t)inputs[i].data - (uintptr_t)pages->data < (uintptr_t)pages->bytes) return true;
    return false;
}

/* Whether the session must supply an output's memory: the caller gave none, does not want it, or passed back what the last run gave. */
static bool is_owned(const output_state *state, const burnish_tensor *output) {
    return !output->data || output->data == BURNISH_UNWANTED || (output->shape == state->shape && output->data == state->given);
}

static int32_t place_outputs(burnish_session *session, const burnish_tensor *inputs, const burnish_tensor *outputs,
                             burnish_error *error) {
    const brt_program *program = session->run.program;
    int32_t status = BURNISH_OK;
    for (int i = 0; !status && i < program->output_count; i++) {
        output_state *state = &session->outputs[i];
        session->run.outputs[i] = outputs[i].data;
        if (!is_owned(state, &outputs[i]) && !program->outputs[i].late_axes) {
            status = check_output(&program->outputs[i], &outputs[i], session->run.values, error);
            continue;
        }
        if (holds_input(&state->owned, inputs, program->input_count)) swap_pages(&state->owned, &state->spare);
        int64_t bytes = program->outputs[i].late_axes ? 0 : session->run.values[program->outputs[i].bytes];
        status = reserve(&state->owned, bytes, error);
        session->run.outputs[i] = state->owned.data;
    }
    return status;
}

/* Describes the outputs that the session owns. One of the caller's with a late shape is only now checked and filled. */
static int32_t hand_over_outputs(burnish_session *session, burnish_tensor *outputs, burnish_error *error) {
    const brt_program *program = session->run.program;
    const int64_t *values = session->run.values;
    for (int i = 0; i < program->output_count; i++) {
        const brt_port *port = &program->outputs[i];
        output_state *state = &session->outputs[i];
        if (outputs[i].data == BURNISH_UNWANTED) continue;
        if (is_owned(state, &outputs[i])) {
            state->given = state->owned.data;
            for (int axis = 0; axis < port->info.rank; axis++) state->shape[axis] = values[port->extents[axis]];
            outputs[i] = (burnish_tensor){state->given, port->info.dtype, port->info.rank, state->shape};
        } else if (port->late_axes) {
            int32_t status = check_output(port, &outputs[i], values, error);
            if (status) return status;
            memmove(outputs[i].data, state->owned.data, (size_t)values[port->bytes]);
        }
    }
    return BURNISH_OK;
}

static int32_t make_room(run_state *run, const brt_place *place, void **data, burnish_error *error) {
    burnish_session *session = (burnish_session *)run;
    pages *block = place->space == BRT_BUFFER ? &session->buffers[place->at] : &session->outputs[place->at].owned;
    int64_t bytes = brt_max(run->values[place->late_bytes], 0);
    if (bytes > session->memory_bytes)
        return fail(error, BURNISH_NO_RESOURCES, "a tensor needs %" PRId64 " bytes, more than the machine has", bytes);
    int32_t status = grow(block, bytes, error);
    *data = block->data;
    return status;
}

static void swap_buffers(run_state *run, int64_t first, int64_t second) {
    pages *buffers = ((burnish_session *)run)->buffers;
    swap_pages(&buffers[first], &buffers[second]);
}

/* Asks the caller whether to stop, if it is time to. */
static int32_t ask_if_due(watch *watch, burnish_error *error) {
    int64_t now = coarse_now_ns();
    if (now < watch->due_ns) return BURNISH_OK;
    bool has_waited = watch->due_ns != 0;
    watch->due_ns = now + POLL_NS;
    return has_waited && watch->should_stop(watch->context) ? fail(error, BURNISH_CANCELLED, "the run was cancelled") : BURNISH_OK;
}

static int32_t poll_caller(run_state *run, burnish_error *error) {
    return ask_if_due(&((burnish_session *)run)->watch, error);
}

/* Waits for the session's lock. The run that holds it may never end, so this too can be cancelled. */
static int32_t take_turn(burnish_session *session, watch *watch, burnish_error *error) {
    if (!watch->should_stop) {
        os_mutex_lock(&session->lock);
        return BURNISH_OK;
    }
    while (!os_mutex_lock_within(&session->lock, POLL_NS))
        if (ask_if_due(watch, error)) return BURNISH_CANCELLED;
    return BURNISH_OK;
}

static void *lend_workspace(burnish_call *call, int64_t bytes) {
    pages *workspace = &((region_state *)call)->session->workspace;
    return bytes < 0 || reserve(workspace, bytes, NULL) ? NULL : workspace->data;
}

static int32_t call_step(run_state *run, const brt_step *step, burnish_error *error) {
    burnish_session *session = (burnish_session *)run;
    const brt_program *program = run->program;
    int64_t start = session->step_ns ? now_ns() : 0;
    int32_t status;
    if (step->kind == BRT_CALL) {
        pool_job job = {step->kernel, run->arguments + step->first_place, gather_dimensions(run, step),
                        run->values[step->value], run->arena, run->values[program->scratch_bytes]};
        if (step->late_scratch_bytes >= 0) {
            job.scratch_bytes = brt_max(run->values[step->late_scratch_bytes], 0);
            if ((status = reserve(&session->workspace, brt_mul(session->threads, job.scratch_bytes), error))) return status;
            job.scratch = session->workspace.data;
        }
        pool_fault fault = pool_run(session->pool, job);
        status = kernel_status(program, step, fault.number, fault.detail, error);
    } else {
        atomic_store(&session->pool->running, false); /* the module may need the cores, so the workers soon sleep */
        status = call_region(run, step, &session->regions[step->region - program->regions], error);
        atomic_store(&session->pool->running, true);
    }
    if (session->step_ns) session->step_ns[step - program->steps] += now_ns() - start;
    return status;
}

typedef struct {
    run_state *run;
    burnish_error *error;
    int32_t status;
} whole_run;

static void run_all_steps(void *argument) {
    whole_run *whole = argument;
    const brt_program *program = whole->run->program;
    whole->status = run_steps(whole->run, program->steps, program->step_count, whole->error);
}

static int32_t run_locked(burnish_session *session, const burnish_tensor *inputs, int32_t input_count,
                          burnish_tensor *outputs, burnish_error *error) {
    const brt_program *program = session->run.program;
    run_state *run = &session->run;
    int64_t *given = run->values + program->dimension_count;
    given[BRT_RUN_NUMBER] = session->runs++;
    given[BRT_SESSION_SEED] = session->seed;
    int32_t status = check_inputs(program, inputs, input_count, run->values, error);
    given[BRT_MEMORY_BYTES] = session->memory_bytes;
    if (!status) status = start_threads(session, error);
    if (!status) status = place_outputs(session, inputs, outputs, error);
    if (!status) status = check_sharing(program, run->values, inputs, run->outputs, error);
    if (!status) status = reserve(&session->arena, plan_arena(program, run->values, session->threads, run->slot_offsets), error);
    if (status) return status;
    run->arena = session->arena.data;
    run->inputs = inputs;
    run->wanted = outputs;
    run->hooks.poll = session->watch.should_stop ? poll_caller : NULL;

    uint64_t callers_mode = swap_float_mode(DEFAULT_FLOAT_MODE);
    atomic_store(&session->pool->running, true);
    whole_run whole = {run, error, BURNISH_OK};
    if (session->openmp.parallel && session->threads > 1 && !session->pool->lent)
        pool_with_team(session->pool, &session->openmp, run_all_steps, &whole);
    else
        run_all_steps(&whole);
    atomic_store(&session->pool->running, false);
    swap_float_mode(callers_mode);
    return whole.status ? whole.status : hand_over_outputs(session, outputs, error);
}

int32_t brt_run(burnish_session *session, const burnish_tensor *inputs, int32_t input_count, burnish_tensor *outputs,
                int32_t output_count, int32_t (*should_stop)(void *), void *context, burnish_error *error) {
    if (!session) return fail(error, BURNISH_BAD_ARGUMENT, "the session is NULL");
    if (check_output_count(session->run.program, outputs, output_count, error)) return BURNISH_BAD_ARGUMENT;
    adopt(session);
    watch watch = {should_stop, context, 0};
    if (take_turn(session, &watch, error)) return BURNISH_CANCELLED;
    session->watch = watch;
    int32_t status = run_locked(session, inputs, input_count, outputs, error);
    os_mutex_unlock(&session->lock);
    return status;
}

/* Like calloc, but NULL always means failure, even for a count of 0. */
static void *zeroed(int32_t count, size_t bytes) { return calloc((size_t)count + 1, bytes); }

static bool allocate_tables(burnish_session *session) {
    const brt_program *program = session->run.program;
    session->run.values = zeroed(program->value_count, sizeof(int64_t));
    session->run.slot_offsets = zeroed(program->slot_count, sizeof(int64_t));
    session->run.arguments = zeroed(program->place_count, sizeof(void *));
    session->outputs = zeroed(program->output_count, sizeof(output_state));
    session->run.outputs = zeroed(program->output_count, sizeof(void *));
    session->regions = zeroed(program->region_count, sizeof(region_state));
    session->buffers = zeroed(program->buffer_count, sizeof(pages));
    bool complete = session->run.values && session->run.slot_offsets && session->run.arguments && session->run.outputs &&
                    session->outputs && session->regions && session->buffers;
    for (int i = 0; complete && i < program->region_count; i++) {
        session->regions[i] = (region_state){{.threads = session->threads, .workspace = lend_workspace},
                                             session,
                                             zeroed(program->regions[i].tensor_count, sizeof(burnish_tensor)),
                                             zeroed(program->regions[i].size_count, sizeof(int64_t))};
        complete = session->regions[i].tensors && session->regions[i].sizes;
    }
    for (int i = 0; complete && i < program->output_count; i++)
        complete = (session->outputs[i].shape = zeroed(program->outputs[i].info.rank, sizeof(int64_t))) != NULL;
    return complete;
}

int32_t brt_open(const brt_program *program, int32_t threads, burnish_session **result, burnish_error *error) {
    if (!result) return fail(error, BURNISH_BAD_ARGUMENT, "the place for the session is NULL");
    *result = NULL;
    if (threads < 0 || threads > MOST_THREADS)
        return fail(error, BURNISH_BAD_ARGUMENT, "threads must be from 0 to %d, not %d", MOST_THREADS, threads);
    int32_t status = choose_variant(&program, error);
    if (!status) status = brt_init(program, error);
    if (status) return status;
    burnish_session *session = calloc(1, sizeof *session);
    if (!session) return fail(error, BURNISH_NO_RESOURCES, "out of memory");
    atomic_fetch_add(&open_sessions, 1);
    session->run = (run_state){.program = program, .constants = program->constants, .hooks = {call_step, make_room, swap_buffers}};
    session->memory_bytes = os_memory_bytes();
    session->threads = threads ? threads : program->threads ? program->threads : usable_cores();
    adopt(session);
    status = allocate_tables(session) ? start_threads(session, error) : fail(error, BURNISH_NO_RESOURCES, "out of memory");
    if (status)
        brt_close(session);
    else
        *result = session;
    return status;
}

int32_t brt_infer(const brt_program *program, const burnish_tensor *inputs, int32_t input_count, int64_t *dimensions,
                  burnish_error *error) {
    int64_t *values = zeroed(program->value_count, sizeof *values);
    if (!values) return fail(error, BURNISH_NO_RESOURCES, "out of memory");
    int32_t status = infer_shapes(program, inputs, input_count, values, dimensions, error);
    free(values);
    return status;
}

int32_t brt_threads(const burnish_session *session) { return session ? session->threads : 0; }

const char *brt_variant(const burnish_session *session) { return session ? session->run.program->variant : NULL; }

void brt_profile(burnish_session *session, int64_t *step_ns) { session->step_ns = step_ns; }

void brt_number_runs(burnish_session *session, int64_t first) { session->runs = first; }

void brt_use_openmp(burnish_session *session, const brt_openmp *openmp) {
    if (session->pool) pool_destroy(session->pool);
    session->pool = NULL;
    session->openmp = *openmp;
}

void brt_close(burnish_session *session) {
    if (!session) return;
    adopt(session);
    if (session->pool) pool_destroy(session->pool);
    os_mutex_destroy(&session->lock);
    for (int i = 0; session->regions && i < session->run.program->region_count; i++) {
        burnish_free *close = session->run.program->regions[i].close;
        if (close && session->regions[i].call.state) close(session->regions[i].call.state);
        free(session->regions[i].tensors);
        free(session->regions[i].sizes);
    }
    release(&session->arena);
    release(&session->workspace);
    for (int i = 0; session->outputs && i < session->run.program->output_count; i++) {
        release(&session->outputs[i].owned);
        release(&session->outputs[i].spare);
        free(session->outputs[i].shape);
    }
    for (int i = 0; session->buffers && i < session->run.program->buffer_count; i++) release(&session->buffers[i]);
    free(session->buffers);
    free(session->regions);
    free(session->outputs);
    free(session->run.outputs);
    free(session->run.arguments);
    free(session->run.slot_offsets);
    free(session->run.values);
    free(session);
    atomic_fetch_sub(&open_sessions, 1);
}
