/* Runs a library `count`, whose loop counts to its input, and so has an output of a late size. */
#include <inttypes.h>
#include <stdio.h>

#include "count.h"

static int32_t on_third_call(void *calls) { return ++*(int *)calls == 3; }

int main(void) {
    burnish_error error = {""};
    burnish_session *session;
    if (count_session_create(2, &session, &error)) return 1;
    int64_t limit = 3, dimensions[2], own[3], shape[] = {3};
    const burnish_tensor input = {&limit, BURNISH_INT64, 0, NULL};
    count_output_shapes(&input, 1, dimensions, &error);
    printf("shape: %" PRId64 "\n", dimensions[0]);

    burnish_tensor output = {own, BURNISH_INT64, 1, shape};
    int32_t status = count_session_run(session, &input, 1, &output, 1, &error);
    printf("own: %d %" PRId64 "\n", status, own[2]);
    limit = 4;
    status = count_session_run(session, &input, 1, &output, 1, &error);
    printf("too small: %d %s\n", status, error.message);

    int calls = 0;
    limit = -1;
    output.data = NULL;
    status = count_session_run_until(session, &input, 1, &output, 1, on_third_call, &calls, &error);
    printf("endless: %d %d %s\n", status == BURNISH_CANCELLED, calls, error.message);

    limit = 5000;
    status = count_session_run(session, &input, 1, &output, 1, &error);
    printf("supplied: %d %" PRId64 " %" PRId64 "\n", status, output.shape[0], ((int64_t *)output.data)[4999]);
    count_session_destroy(session);
    return 0;
}
