/* The runtime of a source bundle. It is C99 with no threads and no heap, unless BURNISH_SESSIONS asks for those. */
#define BRT_API static

#ifdef BURNISH_SESSIONS
#include "runtime.c"
#else
#define BRT_NO_SESSIONS
#include "program.h"

#include "errors.c"
#include "shapes.c"
#include "steps.c"

static int32_t brt_infer(const brt_program *program, const burnish_tensor *inputs, int32_t input_count,
                         int64_t *dimensions, burnish_error *error) {
    int64_t values[BRT_VALUE_COUNT];
    return infer_shapes(program, inputs, input_count, values, dimensions, error);
}
#endif

#include "scalars.h"

/* The caller's memory holds the run's tables, in entries of 8 bytes on any machine, and then the arena. */
static int64_t table_bytes(const brt_program *program) {
    return whole_lines(8 * ((int64_t)program->slot_count + program->place_count + program->output_count));
}

static int64_t memory_bytes(const brt_program *program, const int64_t *values) {
    return brt_add(CACHE_LINE + table_bytes(program), plan_arena(program, values, 1, NULL));
}

static int32_t refuse_without_session(burnish_error *error) {
    return fail(error, BURNISH_NO_RESOURCES, "this model has sizes that are known only during the run, or random "
                "operators, so it needs a session: build with -DBURNISH_SESSIONS");
}

static int32_t brt_memory_size(const brt_program *program, const burnish_tensor *inputs, int32_t input_count,
                               int64_t *bytes, burnish_error *error) {
    int64_t values[BRT_VALUE_COUNT];
    if (program->needs_session) return refuse_without_session(error);
    if (!bytes) return fail(error, BURNISH_BAD_ARGUMENT, "`bytes` is NULL");
    int32_t status = derive_values(program, inputs, input_count, values, error);
    if (!status) *bytes = memory_bytes(program, values);
    return status;
}

/* Runs all of a kernel's tasks on the calling thread. */
static int32_t call_here(run_state *run, const brt_step *step, burnish_error *error) {
    int64_t detail[2] = {0, 0};
    const int64_t *dims = gather_dimensions(run, step);
    int32_t number = step->kernel(run->arguments + step->first_place, dims, 0, run->values[step->value], run->arena, detail);
    return kernel_status(run->program, step, number, detail, error);
}

static int32_t brt_run_in(const brt_program *program, const void *weights, void *memory, int64_t bytes,
                          const burnish_tensor *inputs, int32_t input_count, const burnish_tensor *outputs,
                          int32_t output_count, burnish_error *error) {
    const uint16_t one = 1;
    if (program->needs_session) return refuse_without_session(error);
    if (!*(const char *)&one) return fail(error, BURNISH_WRONG_CPU, "the weights are for little-endian machines");
    if (!weights || (uintptr_t)weights % 8) return fail(error, BURNISH_BAD_ARGUMENT, "the weights are NULL or misaligned");
    int64_t values[BRT_VALUE_COUNT] = {0};
    int32_t status = check_output_count(program, outputs, output_count, error);
    if (!status) status = check_inputs(program, inputs, input_count, values, error);
    for (int32_t i = 0; !status && i < output_count; i++) status = check_output(&program->outputs[i], &outputs[i], values, error);
    if (status) return status;
    if (!memory || bytes < memory_bytes(program, values))
        return fail(error, BURNISH_NO_RESOURCES, "these shapes need %" PRId64 " bytes of memory, not %" PRId64,
                    memory_bytes(program, values), memory ? bytes : 0);

    char *start = (char *)memory + (CACHE_LINE - (uintptr_t)memory % CACHE_LINE);
    int64_t *slot_offsets = (void *)start;
    void **pointers = (void *)(slot_offsets + program->slot_count);
    run_state run = {program, values, slot_offsets, pointers + output_count, pointers, start + table_bytes(program),
                     inputs, (const char *)weights, {call_here, NULL, NULL, NULL}, NULL};
    for (int32_t i = 0; i < output_count; i++) run.outputs[i] = outputs[i].data;
    if ((status = check_sharing(program, values, inputs, run.outputs, error))) return status;
    plan_arena(program, values, 1, slot_offsets);
    return run_steps(&run, program->steps, program->step_count, error);
}
