/* Runs a compiled model with no Python, on inputs of all ones, and prints the start of each output.
 *
 *     burnish compile model.onnx -o model.so
 *     cc examples/run_model.c -I. ./model.so -o run_model && ./run_model
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

enum { MOST_TENSORS = 16, MOST_RANK = 8, FREE_DIMENSION = 4, SHOWN = 4 };

static int64_t element_count(const burnish_tensor *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
    return count;
}

static void die(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

static burnish_tensor ones(const burnish_tensor_info *info, int64_t *shape) {
    if (info->rank > MOST_RANK) die("this example feeds inputs of low rank only");
    for (int axis = 0; axis < info->rank; axis++) shape[axis] = info->shape[axis] < 0 ? FREE_DIMENSION : info->shape[axis];
    burnish_tensor tensor = {NULL, info->dtype, info->rank, shape};
    int64_t count = element_count(&tensor);
    if (!(tensor.data = malloc((size_t)count * sizeof(int64_t) + 1))) die("out of memory");
    for (int64_t i = 0; i < count; i++) {
        if (info->dtype == BURNISH_FLOAT32) ((float *)tensor.data)[i] = 1;
        else if (info->dtype == BURNISH_INT64) ((int64_t *)tensor.data)[i] = 1;
        else if (info->dtype == BURNISH_BOOL) ((uint8_t *)tensor.data)[i] = 1;
        else die("this example feeds float32, int64 and bool inputs only");
    }
    return tensor;
}

int main(void) {
    burnish_error error;
    burnish_session *session;
    if (model_session_create(0, &session, &error) != BURNISH_OK) die(error.message);

    int64_t shapes[MOST_TENSORS][MOST_RANK];
    burnish_tensor inputs[MOST_TENSORS];
    /* With no data, an output gets its memory from the session, and its shape too, which only the run may know. */
    burnish_tensor outputs[MOST_TENSORS] = {{0}};
    if (model_input_count() > MOST_TENSORS || model_output_count() > MOST_TENSORS) die("too many tensors");
    for (int i = 0; i < model_input_count(); i++) inputs[i] = ones(model_input_info(i), shapes[i]);

    if (model_session_run(session, inputs, model_input_count(), outputs, model_output_count(), &error) != BURNISH_OK)
        die(error.message);

    for (int i = 0; i < model_output_count(); i++) {
        int64_t count = element_count(&outputs[i]);
        printf("%s, %" PRId64 " elements:", model_output_info(i)->name, count);
        for (int j = 0; outputs[i].dtype == BURNISH_FLOAT32 && j < count && j < SHOWN; j++)
            printf(" %.7g", ((const float *)outputs[i].data)[j]);
        printf("\n");
    }

    model_session_destroy(session);
    for (int i = 0; i < model_input_count(); i++) free(inputs[i].data);
    return 0;
}
