/* Checks the tensors of a run against the model, and works out every size that follows from them.
 *
 * `values` is the run's table of sizes. It starts with the free dimensions, and `program->derive` computes the rest. */
#include <inttypes.h>
#include <stdbool.h>

enum { MOST_DIMENSIONS_SHOWN = 64 };

static const struct {
    const char *name;
    unsigned bytes;
} dtypes[] = {
    [BURNISH_FLOAT32] = {"float32", 4}, [BURNISH_UINT8] = {"uint8", 1},   [BURNISH_INT8] = {"int8", 1},
    [BURNISH_UINT16] = {"uint16", 2},   [BURNISH_INT16] = {"int16", 2},   [BURNISH_INT32] = {"int32", 4},
    [BURNISH_INT64] = {"int64", 8},     [BURNISH_BOOL] = {"bool", 1},     [BURNISH_FLOAT64] = {"float64", 8},
    [BURNISH_UINT32] = {"uint32", 4},   [BURNISH_UINT64] = {"uint64", 8}, [BURNISH_FLOAT16] = {"float16", 2},
    [BURNISH_BFLOAT16] = {"bfloat16", 2},
};

/* Reports that a tensor does not fit its port. `side` is "input" or "output". */
static int32_t mismatch(burnish_error *error, const char *side, const brt_port *port, const burnish_tensor *got) {
    bool named = got->dtype > 0 && (size_t)got->dtype < sizeof dtypes / sizeof *dtypes && dtypes[got->dtype].name;
    fail(error, 0, "%s '%s': expected %s, got %s[", side, port->info.name, port->description,
         named ? dtypes[got->dtype].name : "unknown");
    for (int axis = 0; got->shape && axis < brt_min(got->rank, MOST_DIMENSIONS_SHOWN); axis++)
        append(error, "%s%" PRId64, axis ? ", " : "", got->shape[axis]);
    append(error, "]");
    return BURNISH_BAD_ARGUMENT;
}

static bool has_type_and_rank(const brt_port *port, const burnish_tensor *got) {
    return got->dtype == port->info.dtype && got->rank == port->info.rank && (got->shape || !got->rank);
}

static const char *first_input_with(const brt_program *program, brt_value dimension) {
    for (const brt_port *port = program->inputs;; port++)
        for (int axis = 0; axis < port->info.rank; axis++)
            if (port->extents[axis] == dimension) return port->info.name;
}

/* Checks one input, and records the sizes of its free dimensions in `values`, where -1 marks one not seen yet. */
static int32_t bind_input(const brt_program *program, const brt_port *port, const burnish_tensor *got, int64_t *values,
                          burnish_error *error) {
    if (!has_type_and_rank(port, got)) return mismatch(error, "input", port, got);
    for (int axis = 0; axis < got->rank; axis++) {
        int64_t size = got->shape[axis];
        brt_value at = port->extents[axis];
        if (at >= program->dimension_count) {
            if (size != port->info.shape[axis]) return mismatch(error, "input", port, got);
            continue;
        }
        const brt_dimension *dimension = &program->dimensions[at];
        if (size < dimension->low || size > dimension->high) {
            mismatch(error, "input", port, got);
            append(error, "; %s must be from %" PRId64 " to %" PRId64, dimension->name, dimension->low, dimension->high);
            return BURNISH_BAD_ARGUMENT;
        }
        if (values[at] >= 0 && values[at] != size) {
            mismatch(error, "input", port, got);
            append(error, "; %s is %" PRId64 " in input '%s'", dimension->name, values[at], first_input_with(program, at));
            return BURNISH_BAD_ARGUMENT;
        }
        values[at] = size;
    }
    return BURNISH_OK;
}

/* Reports inputs that fit their declarations, but have sizes that some operator cannot take. */
static int32_t unsuitable(const brt_program *program, const int64_t *values, const char *cause, burnish_error *error) {
    fail(error, 0, "the inputs' shapes do not suit the model: with");
    for (int i = 0; i < program->dimension_count; i++)
        append(error, " %s = %" PRId64 ",", program->dimensions[i].name, values[i]);
    append(error, " %s", cause);
    return BURNISH_BAD_ARGUMENT;
}

/* Checks each input against its declaration, and fills in the free dimensions' values. */
static int32_t bind_inputs(const brt_program *program, const burnish_tensor *inputs, int32_t count, int64_t *values,
                           burnish_error *error) {
    if (count != program->input_count || (count && !inputs))
        return fail(error, BURNISH_BAD_ARGUMENT, "expected %" PRId32 " inputs, got %" PRId32, program->input_count,
                    inputs ? count : 0);
    for (int i = 0; i < program->dimension_count; i++) values[i] = -1;
    for (int i = 0; i < count; i++) {
        int32_t status = bind_input(program, &program->inputs[i], &inputs[i], values, error);
        if (status) return status;
    }
    return BURNISH_OK;
}

#ifndef BRT_NO_SESSIONS
int32_t brt_inputs_fit(const brt_program *program, const burnish_tensor *inputs, int32_t count) {
    int64_t dimensions[program->dimension_count + 1];
    return bind_inputs(program, inputs, count, dimensions, NULL) == BURNISH_OK;
}
#endif

/* Fills in all of `values`, and tests the conditions on sizes that the compiler could not prove. */
static int32_t derive_values(const brt_program *program, const burnish_tensor *inputs, int32_t count, int64_t *values,
                             burnish_error *error) {
    int32_t status = bind_inputs(program, inputs, count, values, error);
    if (status) return status;
    values[program->dimension_count + BRT_MEMORY_BYTES] = BRT_HUGE; /* until a session knows better */
    program->derive(values, -1);
    for (const brt_check *check = program->checks; check < program->checks + program->check_count; check++)
        if (values[check->margin] < 0) return unsuitable(program, values, check->message, error);
    return BURNISH_OK;
}

static int32_t check_data(const char *side, const brt_port *port, const void *data, const int64_t *values,
                          burnish_error *error) {
    if (values[port->bytes] && (!data || (uintptr_t)data % dtypes[port->info.dtype].bytes))
        return fail(error, BURNISH_BAD_ARGUMENT, "%s '%s': its data is NULL or misaligned", side, port->info.name);
    return BURNISH_OK;
}

static int32_t check_inputs(const brt_program *program, const burnish_tensor *inputs, int32_t count, int64_t *values,
                            burnish_error *error) {
    int32_t status = derive_values(program, inputs, count, values, error);
    for (int i = 0; !status && i < count; i++)
        status = check_data("input", &program->inputs[i], inputs[i].data, values, error);
    return status;
}

static int32_t check_output_count(const brt_program *program, const burnish_tensor *outputs, int32_t count,
                                  burnish_error *error) {
    if (outputs && count == program->output_count) return BURNISH_OK;
    return fail(error, BURNISH_BAD_ARGUMENT, "expected %" PRId32 " outputs, got %" PRId32, program->output_count,
                outputs ? count : 0);
}

/* Checks an output that the caller has allocated. */
static int32_t check_output(const brt_port *port, const burnish_tensor *got, const int64_t *values, burnish_error *error) {
    if (!has_type_and_rank(port, got)) return mismatch(error, "output", port, got);
    for (int axis = 0; axis < got->rank; axis++) {
        if (got->shape[axis] == values[port->extents[axis]]) continue;
        mismatch(error, "output", port, got);
        append(error, "; dimension %d must be %" PRId64, axis, values[port->extents[axis]]);
        return BURNISH_BAD_ARGUMENT;
    }
    return check_data("output", port, got->data, values, error);
}

/* Whether `data` is the memory of an input. An empty input has none, wherever it points. */
static bool is_shared(const brt_program *program, const int64_t *values, const burnish_tensor *inputs, int32_t input,
                      const void *data) {
    return input >= 0 && inputs[input].data == data && values[program->inputs[input].bytes];
}

/* An output that is updated in place must have its input's shape. */
static int32_t check_sharing(const brt_program *program, const int64_t *values, const burnish_tensor *inputs,
                             void *const *outputs, burnish_error *error) {
    for (int32_t i = 0; i < program->output_count; i++) {
        const brt_port *port = &program->outputs[i];
        if (!is_shared(program, values, inputs, port->shared_input, outputs[i])) continue;
        for (int axis = 0; axis < port->info.rank; axis++)
            if (inputs[port->shared_input].shape[axis] != values[port->extents[axis]])
                return fail(error, BURNISH_BAD_ARGUMENT,
                            "output '%s' has the memory of input '%s', but its dimension %d is %" PRId64 ", not %" PRId64,
                            port->info.name, program->inputs[port->shared_input].info.name, axis,
                            values[port->extents[axis]], inputs[port->shared_input].shape[axis]);
    }
    return BURNISH_OK;
}

static int32_t infer_shapes(const brt_program *program, const burnish_tensor *inputs, int32_t input_count,
                            int64_t *values, int64_t *dimensions, burnish_error *error) {
    if (!dimensions) return fail(error, BURNISH_BAD_ARGUMENT, "`dimensions` is NULL");
    int32_t status = derive_values(program, inputs, input_count, values, error);
    for (const brt_port *port = program->outputs; !status && port < program->outputs + program->output_count; port++)
        for (int axis = 0; axis < port->info.rank; axis++)
            *dimensions++ = port->late_axes >> axis & 1 ? -1 : values[port->extents[axis]];
    return status;
}
