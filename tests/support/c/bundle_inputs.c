/* Reads a bundle's inputs from inputs.bin, each into a buffer of its exact size. For each input, the file has its
 * dimensions and its size as int64, then its data. Include this after the model's header. */
#include <stdio.h>
#include <stdlib.h>

static void *read_from(FILE *file, int64_t bytes) {
    void *data = malloc((size_t)bytes);
    if (bytes && fread(data, (size_t)bytes, 1, file) != 1) exit(2);
    return data;
}

static int failed(const burnish_error *error) { return fprintf(stderr, "%s\n", error->message) > 0; }

static void read_inputs(burnish_tensor *inputs) {
    FILE *given = fopen("inputs.bin", "rb");
    if (!given) exit(2);
    for (int32_t i = 0; i < model_input_count(); i++) {
        const burnish_tensor_info *info = model_input_info(i);
        const int64_t *shape = read_from(given, 8 * (info->rank + 1));
        inputs[i] = (burnish_tensor){read_from(given, shape[info->rank]), info->dtype, info->rank, shape};
    }
    fclose(given);
}
