/* Runs a source bundle on the inputs in a file, and prints its outputs' bytes. Every buffer is exactly as large as it
 * must be, for AddressSanitizer. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

#include "bundle_inputs.c"

int main(void) {
    static const int item_bytes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};
    static burnish_tensor inputs[64], outputs[64];
    static int64_t dimensions[1024], sizes[64];
    FILE *stored = fopen("model.weights", "rb");
    if (!stored) return 2;
    static void *weights, *memory;
    weights = read_from(stored, model_WEIGHT_BYTES);
    if (fgetc(stored) != EOF) return 2;
    read_inputs(inputs);
    burnish_error error;
    int64_t bytes, *next = dimensions;
    if (model_output_shapes(inputs, model_input_count(), dimensions, &error)) return failed(&error);
    for (int32_t i = 0; i < model_output_count(); i++) {
        const burnish_tensor_info *info = model_output_info(i);
        outputs[i] = (burnish_tensor){NULL, info->dtype, info->rank, next};
        sizes[i] = item_bytes[info->dtype];
        for (int32_t axis = 0; axis < info->rank; axis++) sizes[i] *= *next++;
        outputs[i].data = malloc((size_t)sizes[i]);
    }
    if (model_memory_size(inputs, model_input_count(), &bytes, &error)) return failed(&error);
#ifdef model_MEMORY_BYTES
    if (bytes != model_MEMORY_BYTES) return 3;
#endif
    memory = malloc((size_t)bytes);
    if (model_run_in(weights, memory, bytes - 1, inputs, model_input_count(), outputs, model_output_count(), NULL) !=
        BURNISH_NO_RESOURCES)
        return 4;
    if (model_run_in(weights, memory, bytes, inputs, model_input_count(), outputs, model_output_count(), &error))
        return failed(&error);
    for (int32_t i = 0; i < model_output_count(); i++) fwrite(outputs[i].data, 1, (size_t)sizes[i], stdout);
    return 0;
}
