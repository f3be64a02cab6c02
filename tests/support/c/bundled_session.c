/* Like bundled.c, but in a session, whose buffers lie against guard pages. It prints each output's shape and then its
 * bytes. It includes the bundle's source, in order to reach into the session. */
#define BURNISH_SESSIONS
#include "model.c"

#include "guarded_room.c"

static void *read_from(FILE *file, int64_t bytes) {
    void *data = malloc((size_t)bytes);
    if (bytes && fread(data, (size_t)bytes, 1, file) != 1) exit(2);
    return data;
}

static int failed(const burnish_error *error) { return fprintf(stderr, "%s\n", error->message) > 0; }

int main(void) {
    static burnish_tensor inputs[64], outputs[64];
    static burnish_session *session;
    FILE *given = fopen("inputs.bin", "rb");
    if (!given) return 2;
    for (int32_t i = 0; i < model_input_count(); i++) {
        const burnish_tensor_info *info = model_input_info(i);
        const int64_t *shape = read_from(given, 8 * (info->rank + 1));
        inputs[i] = (burnish_tensor){read_from(given, shape[info->rank]), info->dtype, info->rank, shape};
    }
    burnish_error error;
    if (model_session_create(2, &session, &error)) return failed(&error);
    session->run.hooks.make_room = guarded_room;
    for (int run = 0; run < 2; run++)
        if (model_session_run(session, inputs, model_input_count(), outputs, model_output_count(), &error))
            return failed(&error);
    for (const burnish_tensor *output = outputs; output < outputs + model_output_count(); output++) {
        size_t bytes = dtypes[output->dtype].bytes;
        for (int32_t axis = 0; axis < output->rank; axis++) bytes *= (size_t)output->shape[axis];
        fwrite(output->shape, 8, (size_t)output->rank, stdout);
        fwrite(output->data, 1, bytes, stdout);
    }
    model_session_destroy(session);
    return 0;
}
