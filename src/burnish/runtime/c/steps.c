/* The interpreter for a program's steps. It is C99, and leaves memory and threads to its caller. */
#include <inttypes.h>

enum { CACHE_LINE = 64 };

typedef struct run_state run_state;

/* What the interpreter leaves to its caller. Only a program that needs a session uses more than `call`. */
typedef struct {
    int32_t (*call)(run_state *run, const brt_step *step, burnish_error *error); /* runs a kernel or region */
    int32_t (*make_room)(run_state *run, const brt_place *place, void **data, burnish_error *error);
    void (*swap_buffers)(run_state *run, int64_t first, int64_t second);
    int32_t (*poll)(run_state *run, burnish_error *error); /* may end the run; NULL if nothing can */
} run_hooks;

struct run_state {
    const brt_program *program;
    int64_t *values, *slot_offsets;
    void **arguments, **outputs;
    char *arena;
    const burnish_tensor *inputs;
    const char *constants;
    run_hooks hooks;
    const burnish_tensor *wanted; /* the caller's outputs, if some may be BURNISH_UNWANTED; else NULL */
};

static int64_t whole_lines(int64_t bytes) { return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; }

/* Lays out the arena, with each thread's scratch memory first and then the slots, and returns its size.
 * `slot_offsets` may be NULL. */
static int64_t plan_arena(const brt_program *program, const int64_t *values, int32_t threads, int64_t *slot_offsets) {
    int64_t end = brt_mul(threads, values[program->scratch_bytes]);
    for (int32_t slot = 0; slot < program->slot_count; slot++) {
        if (slot_offsets) slot_offsets[slot] = end;
        end = brt_add(end, whole_lines(brt_max(values[program->slot_bytes[slot]], 0)));
    }
    return end;
}

/* Finds a step's arguments just before it runs, since a loop exchanges slots, and a buffer moves when it grows. */
static int32_t place_arguments(run_state *run, const brt_step *step, burnish_error *error) {
    for (int32_t i = step->first_place; i < step->first_place + step->place_count; i++) {
        const brt_place *place = &run->program->places[i];
        if (place->late_bytes >= 0) {
            int32_t status = run->hooks.make_room(run, place, &run->arguments[i], error);
            if (status) return status;
        } else if (place->space == BRT_SLOT) {
            run->arguments[i] = run->arena + run->slot_offsets[place->at];
        } else if (place->space == BRT_CONSTANT) {
            run->arguments[i] = (void *)(run->constants + place->at);
        } else {
            run->arguments[i] = place->space == BRT_INPUT ? run->inputs[place->at].data : run->outputs[place->at];
        }
    }
    return BURNISH_OK;
}

/* Copies a kernel's `dims` into one array. A kernel numbers its own, so that its code does not depend on the model. */
static const int64_t *gather_dimensions(run_state *run, const brt_step *step) {
    const brt_value *wanted = run->program->step_dimensions + step->first_dimension;
    int64_t *gathered = run->values + run->program->kernel_dimensions;
    for (int32_t i = 0; i < step->dimension_count; i++) gathered[i] = run->values[wanted[i]];
    return gathered;
}

/* Turns a kernel's return value into a status and an error message. */
static int32_t kernel_status(const brt_program *program, const brt_step *step, int32_t number, const int64_t *detail,
                             burnish_error *error) {
    if (!number) return BURNISH_OK;
    fail(error, 0, "%s", program->faults[step->first_fault + number - 1]);
    if (detail[1] >= 0) append(error, ": %" PRId64 " on an axis of %" PRId64 " elements", detail[0], detail[1]);
    return BURNISH_BAD_VALUE;
}

static int32_t check_sizes(run_state *run, const brt_step *step, burnish_error *error) {
    const char *const *texts = run->program->faults + step->first_fault;
    if (run->values[step->value] >= 0) return BURNISH_OK;
    if (!step->dimension_count) return unsuitable(run->program, run->values, texts[0], error);
    const int64_t *shown = gather_dimensions(run, step);
    fail(error, 0, "%s", texts[0]);
    for (int32_t i = 0; i < step->dimension_count; i++)
        append(error, "%s%s is %" PRId64, i ? " and " : ", where ", texts[i + 1], shown[i]);
    return BURNISH_BAD_VALUE;
}

static void set_symbol(run_state *run, brt_value symbol, int64_t value) {
    run->values[symbol] = value;
    run->program->derive(run->values, symbol);
}

static int32_t bind_symbol(run_state *run, const brt_step *step, burnish_error *error) {
    const int64_t value = *(const int64_t *)run->arguments[step->first_place], *bounds = gather_dimensions(run, step);
    if (value < bounds[0] || value > bounds[1])
        return fail(error, BURNISH_BAD_VALUE, "%s (%" PRId64 ")", run->program->faults[step->first_fault], value);
    set_symbol(run, step->symbol, value);
    return BURNISH_OK;
}

static void swap_places(run_state *run, const brt_place *pair) {
    if (pair->space == BRT_BUFFER) {
        run->hooks.swap_buffers(run, pair[0].at, pair[1].at);
        return;
    }
    int64_t first = run->slot_offsets[pair[0].at];
    run->slot_offsets[pair[0].at] = run->slot_offsets[pair[1].at];
    run->slot_offsets[pair[1].at] = first;
}

/* Whether the region that `step` opens runs again, after it has run `times` times. */
static bool goes_on(const run_state *run, const brt_step *step, int64_t times) {
    return times < run->values[step->value] && (!step->place_count || *(const char *)run->arguments[step->first_place]);
}

static bool is_spared(const run_state *run, const brt_step *step) {
    if (step->sole_output >= 0 && run->wanted && run->wanted[step->sole_output].data == BURNISH_UNWANTED) return true;
    if (step->in_place < 0) return false;
    return is_shared(run->program, run->values, run->inputs, step->in_place, run->outputs[run->program->places[step->first_place].at]);
}

static int32_t run_steps(run_state *run, const brt_step *steps, int32_t count, burnish_error *error);

static int32_t repeat(run_state *run, const brt_step *step, burnish_error *error) {
    int32_t status = BURNISH_OK;
    for (int64_t t = 0; !status && goes_on(run, step, t); t++) {
        set_symbol(run, step->symbol, t);
        status = run_steps(run, step + 1, step->length, error);
        if (!status) status = place_arguments(run, step, error); /* the condition is a state, and has moved */
    }
    return status;
}

static int32_t run_steps(run_state *run, const brt_step *steps, int32_t count, burnish_error *error) {
    int32_t status = BURNISH_OK;
    for (const brt_step *step = steps; !status && step < steps + count; step += 1 + step->length) {
        if (is_spared(run, step)) continue;
        if (run->hooks.poll && (status = run->hooks.poll(run, error))) break;
        if (step->kind != BRT_SWAP && (status = place_arguments(run, step, error))) break;
        switch (step->kind) {
        case BRT_CALL:
        case BRT_MODULE: status = run->hooks.call(run, step, error); break;
        case BRT_REPEAT: status = repeat(run, step, error); break;
        case BRT_IF: status = goes_on(run, step, 0) ? run_steps(run, step + 1, step->length, error) : BURNISH_OK; break;
        case BRT_CHECK: status = check_sizes(run, step, error); break;
        case BRT_BIND: status = bind_symbol(run, step, error); break;
        case BRT_SWAP: swap_places(run, run->program->places + step->first_place); break;
        }
    }
    return status;
}
