/* The modules of external back ends: each is initialised once, and its regions are called with their tensors. */
#include <stdatomic.h>
#include <stdlib.h>

static os_mutex modules_lock = OS_MUTEX_INITIALIZER;
static atomic_int open_sessions;

static void lock_modules(void) { os_mutex_lock(&modules_lock); }
static void unlock_modules(void) { os_mutex_unlock(&modules_lock); }

/* Turns the status and message (`own`) of a module's function into those for the library's caller. */
static int32_t module_status(const brt_module *module, int32_t status, burnish_error *own, burnish_error *error) {
    if (!status) return BURNISH_OK;
    own->message[sizeof own->message - 1] = '\0';
    fail(error, 0, "%s: %s", module->kind, *own->message ? own->message : "the back end failed");
    return status == BURNISH_BAD_VALUE || status == BURNISH_NO_RESOURCES ? status : BURNISH_BACKEND_FAILED;
}

/* Initialises every module that is not ready yet. One that fails is tried again by the next call. */
int32_t brt_init(const brt_program *program, burnish_error *error) {
    static atomic_bool guards_against_fork;
    if (!program->module_count) return BURNISH_OK;
    if (!atomic_exchange(&guards_against_fork, true)) os_around_fork(lock_modules, unlock_modules);
    lock_modules();
    int32_t status = BURNISH_OK;
    for (brt_module *module = program->modules; !status && module < program->modules + program->module_count; module++) {
        burnish_error own = {""};
        if (!module->is_ready && module->init) status = module_status(module, module->init(&module->shared, &own), &own, error);
        module->is_ready = !status;
    }
    unlock_modules();
    return status;
}

/* Releases the modules when the library is unloaded, unless a session is still open, as one may be at exit. */
void brt_release(const brt_program *program) {
    for (int32_t i = program->module_count; !atomic_load(&open_sessions) && i-- > 0;) {
        brt_module *module = &program->modules[i];
        if (module->is_ready && module->release && module->shared.state) module->release(module->shared.state);
        module->is_ready = 0;
    }
}

/* A module's own way of running work in parallel, to use instead of starting threads; or NULL. */
static burnish_parallel *lent_threads(const brt_program *program) {
    for (int32_t i = 0; i < program->module_count; i++)
        if (program->modules[i].shared.parallel) return program->modules[i].shared.parallel;
    return NULL;
}

/* What a session keeps for one region. */
typedef struct {
    burnish_call call; /* first, so that `workspace` can find the rest */
    burnish_session *session;
    burnish_tensor *tensors;
    int64_t *sizes;
} region_state;

static int32_t call_region(const run_state *run, const brt_step *step, region_state *state, burnish_error *error) {
    const brt_region *region = step->region;
    const brt_module *module = &run->program->modules[region->module];
    for (int32_t i = 0; i < region->size_count; i++) state->sizes[i] = run->values[region->sizes[i]];
    for (int32_t i = 0; i < region->tensor_count; i++) {
        const brt_form *form = &region->forms[i];
        state->tensors[i] = (burnish_tensor){run->arguments[step->first_place + i], form->dtype, form->rank,
                                             state->sizes + form->first_size};
    }
    state->call.module = &module->shared;
    state->call.inputs = state->tensors;
    state->call.outputs = state->tensors + region->input_count;
    state->call.sizes = state->sizes;
    burnish_error own;
    own.message[0] = '\0';
    return module_status(module, region->run(&state->call, &own), &own, error);
}
