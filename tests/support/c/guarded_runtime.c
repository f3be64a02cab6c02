/* The runtime, with sessions that keep their buffers against guard pages. */
#define brt_open open_unguarded
#include "runtime.c"
#undef brt_open

#include "guarded_room.c"

int32_t brt_open(const brt_program *program, int32_t threads, burnish_session **session, burnish_error *error) {
    int32_t status = open_unguarded(program, threads, session, error);
    if (!status) (*session)->run.hooks.make_room = guarded_room;
    return status;
}
