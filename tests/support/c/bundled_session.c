/* Like bundled.c, but in a session, whose buffers lie against guard pages. It prints each output's shape and then its
 * bytes. It includes the bundle's source, in order to reach into the session. */
#define BURNISH_SESSIONS
#include "model.c"

#include "guarded_room.c"

#include "bundle_inputs.c"

int main(void) {
    static burnish_tensor inputs[64], outputs[64];
    static burnish_session *session;
    read_inputs(inputs);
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
