/* Runs a DLL named "model" on two threads: windows_runner.exe DLL INPUTS OUTPUTS.
 * In both files a tensor is its type, rank, byte count and dimensions, as 64-bit words, and then its bytes. */
#include <stdio.h>
#include <stdlib.h>
#include <windows.h>

#include "burnish.h"

#define MODEL(name) ((int32_t(*)())(void (*)(void))GetProcAddress(library, "model_" name))

static const int64_t item_bytes[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};

int main(int argc, char **argv) {
    HMODULE library = argc == 4 ? LoadLibraryA(argv[1]) : NULL;
    if (!library) return 2;
    int32_t input_count = MODEL("input_count")(), output_count = MODEL("output_count")();
    burnish_tensor *inputs = calloc(input_count + 1, sizeof *inputs), *outputs = calloc(output_count, sizeof *outputs);
    FILE *file = fopen(argv[2], "rb");
    for (int i = 0; i < input_count; i++) {
        int64_t head[3];
        if (fread(head, 8, 3, file) != 3) return 3;
        inputs[i] = (burnish_tensor){malloc(head[2] + 1), head[0], head[1], malloc(8 * head[1] + 1)};
        fread((void *)inputs[i].shape, 8, head[1], file);
        fread(inputs[i].data, 1, head[2], file);
    }
    burnish_error error;
    burnish_session *session;
    int32_t status = MODEL("session_create")(2, &session, &error);
    for (int run = 0; !status && run < 2; run++) {
        Sleep(10); /* the workers fall asleep, and must be woken */
        status = MODEL("session_run")(session, inputs, input_count, outputs, output_count, &error);
    }
    if (status) return fprintf(stderr, "%s", error.message), 1;
    file = fopen(argv[3], "wb");
    for (int i = 0; i < output_count; i++) {
        int64_t head[3] = {outputs[i].dtype, outputs[i].rank, item_bytes[outputs[i].dtype]};
        for (int axis = 0; axis < outputs[i].rank; axis++) head[2] *= outputs[i].shape[axis];
        fwrite(head, 8, 3, file);
        fwrite(outputs[i].shape, 8, head[1], file);
        fwrite(outputs[i].data, 1, head[2], file);
    }
    MODEL("session_destroy")(session);
    return fclose(file) || !FreeLibrary(library);
}
