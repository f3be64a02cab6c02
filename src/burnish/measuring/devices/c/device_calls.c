/* Part of device.c: what can be called besides the harness. Each function takes words, and `put`s its answer. */

static int32_t refused(int32_t status, const burnish_error *error) {
    put(error->message, (int64_t)strlen(error->message));
    return status;
}

/* Takes a path. Answers what the file holds, or nothing. */
static int32_t read_file(words from) {
    char piece[4096];
    int file = open(take_address(&from), O_RDONLY);
    if (file < 0) return 0;
    for (ssize_t count; (count = read(file, piece, sizeof piece)) > 0;) put(piece, count);
    close(file);
    return 0;
}

/* Takes a feature's name. Returns 0 if this CPU has it. */
static int32_t lacks_feature(words from) {
    return brt_require_features((const char *[]){take_address(&from), NULL}, NULL);
}

static int32_t count_cores(words from) {
    (void)from;
    return usable_cores();
}

/* Answers the number of each CPU that the affinity allows. */
static int32_t list_allowed_cpus(words from) {
    (void)from;
    cpu_mask allowed = allowed_cpus();
    for (int cpu = 0; cpu < MOST_CPUS; cpu++)
        if (has_cpu(&allowed, cpu)) put(&(int64_t){cpu}, 8);
    return 0;
}

/* A library is run as any C program would run it, through the functions of exports.h.in. These all start with the
 * address of that function, and answer its error's message if it fails. */
typedef int32_t create_function(int32_t, burnish_session **, burnish_error *);
typedef int32_t threads_function(const burnish_session *);
typedef const char *variant_function(const burnish_session *);
typedef void destroy_function(burnish_session *);
typedef void profile_function(burnish_session *, int64_t *);
typedef int32_t run_function(burnish_session *, const burnish_tensor *, int32_t, burnish_tensor *, int32_t,
                             burnish_error *);

/* Takes `session_create`, `session_threads`, memory for the session and a thread count. Answers the count it has. */
static int32_t create_session(words from) {
    create_function *create = (create_function *)take_address(&from);
    threads_function *threads_of = (threads_function *)take_address(&from);
    burnish_session **session = take_address(&from);
    burnish_error error;
    int32_t status = create((int32_t)take(&from), session, &error);
    if (status) return refused(status, &error);
    put(&(int64_t){threads_of(*session)}, 8);
    return 0;
}

/* Takes `session_variant` and a session. Answers the name. */
static int32_t name_variant(words from) {
    variant_function *variant_of = (variant_function *)take_address(&from);
    const char *name = variant_of(*(burnish_session **)take_address(&from));
    put(name, (int64_t)strlen(name));
    return 0;
}

static int32_t destroy_session(words from) {
    destroy_function *destroy = (destroy_function *)take_address(&from);
    destroy(*(burnish_session **)take_address(&from));
    return 0;
}

typedef struct {
    run_function *function;
    profile_function *profile;
    burnish_session *session;
    burnish_tensor *inputs, *outputs;
    int32_t input_count, output_count;
    burnish_error error;
} model_run;

/* Takes `session_run`, `private_profile`, a session, a count of outputs, and a count of inputs with each one's data,
 * type and shape. */
static model_run take_run(words *from) {
    static burnish_tensor *tensors;
    model_run run = {.function = (run_function *)take_address(from)};
    run.profile = (profile_function *)take_address(from);
    run.session = *(burnish_session **)take_address(from);
    run.output_count = (int32_t)take(from);
    run.input_count = (int32_t)take(from);
    int64_t bytes = (run.input_count + run.output_count) * (int64_t)sizeof *tensors;
    run.inputs = tensors = memset(resized(tensors, bytes), 0, (size_t)bytes);
    run.outputs = tensors + run.input_count; /* with no data, so the session owns them */
    for (burnish_tensor *input = run.inputs; input < run.outputs; input++) {
        input->data = take_address(from);
        input->dtype = (int32_t)take(from);
        words shape = take_list(from);
        input->shape = shape.next;
        input->rank = (int32_t)(shape.end - shape.next);
    }
    return run;
}

static int32_t run_once(model_run *run) {
    return run->function(run->session, run->inputs, run->input_count, run->outputs, run->output_count, &run->error);
}

/* Takes a run, and the bytes of an element of each output. Answers each output's shape and data. */
static int32_t run_model(words from) {
    model_run run = take_run(&from);
    int32_t status = run_once(&run);
    if (status) return refused(status, &run.error);
    for (const burnish_tensor *output = run.outputs; output < run.outputs + run.output_count; output++) {
        int64_t bytes = take(&from);
        for (int32_t axis = 0; axis < output->rank; axis++) bytes *= output->shape[axis];
        put(output->shape, output->rank * 8);
        put(output->data, bytes);
    }
    return 0;
}

/* Takes a run and nanoseconds. After a run to warm the caches, runs for that long and answers each run's time. */
static int32_t time_model(words from) {
    model_run run = take_run(&from);
    int32_t status = run_once(&run);
    int64_t end = now_ns() + take(&from);
    for (int64_t runs = 0, start; !status && ((start = now_ns()) < end || runs < 2); runs++) {
        status = run_once(&run);
        put(&(int64_t){now_ns() - start}, 8);
    }
    if (status) answer.bytes = 0;
    return status ? refused(status, &run.error) : 0;
}

/* Takes a run and a count of steps. Answers each step's nanoseconds in the second of two runs. */
static int32_t profile_model(words from) {
    model_run run = take_run(&from);
    int64_t bytes = take(&from) * 8, *step_ns = memset(resized(NULL, bytes), 0, (size_t)bytes);
    int32_t status = run_once(&run);
    run.profile(run.session, step_ns);
    if (!status) status = run_once(&run);
    run.profile(run.session, NULL);
    if (!status) put(step_ns, bytes);
    free(step_ns);
    return status ? refused(status, &run.error) : 0;
}

static int32_t call_named(const char *name, const int64_t *given) {
#define OWN(function) {#function, function, NULL}
#define HARNESS(function) {#function, NULL, function}
    static const struct {
        const char *name;
        int32_t (*own)(words);
        int32_t (*of_harness)(const int64_t *, double *);
    } functions[] = {
        OWN(read_file),          OWN(lacks_feature),       OWN(count_cores),      OWN(create_session),
        OWN(destroy_session),    OWN(run_model),           OWN(time_model),       OWN(profile_model),
        HARNESS(harness_open),   HARNESS(harness_close),   HARNESS(harness_time), HARNESS(harness_time_ab),
        HARNESS(harness_expect), HARNESS(harness_compare), HARNESS(harness_is_emulated),
        OWN(list_allowed_cpus),  OWN(name_variant),
    };
    for (size_t i = 0; i < sizeof functions / sizeof *functions; i++) {
        if (strcmp(functions[i].name, name) != 0) continue;
        if (functions[i].own) return functions[i].own(list_at(given));
        double numbers[ANSWER_NUMBERS] = {0};
        int32_t status = functions[i].of_harness(given, numbers);
        put(numbers, sizeof numbers);
        return status;
    }
    abort();
}
