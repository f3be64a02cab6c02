/* The tables in which the compiler describes a model to the runtime, and the runtime's entry points. */
#ifndef BURNISH_PROGRAM_H
#define BURNISH_PROGRAM_H

#include <stddef.h>

#include "burnish_module.h"

#ifndef BRT_API
#define BRT_API
#endif

/* Runs tasks [begin, end). Returns 0, or the number of a fault plus one, with {index, extent} in `detail`. */
typedef int32_t burnish_kernel(void *const *arguments, const int64_t *dims, int64_t begin, int64_t end, void *scratch,
                               int64_t *detail);

/* A run keeps every size that it needs in one array, `values`, which starts with the free dimensions. A brt_value is an
 * index into that array. A *late* value is known only during the run: it follows from data, or from a loop's counter. */
typedef int32_t brt_value;

/* The values that follow the free dimensions. A session sets them. */
enum { BRT_RUN_NUMBER, BRT_SESSION_SEED, BRT_MEMORY_BYTES };

typedef struct {
    const char *name;
    int64_t low, high;
} brt_dimension;

/* An input or output of the model. */
typedef struct {
    burnish_tensor_info info;
    const brt_value *extents;
    brt_value bytes;
    const char *description;
    uint32_t late_axes; /* one bit for each axis whose extent is late */
    int32_t shared_input; /* for an output, the input whose memory it may have; else -1 */
} brt_port;

typedef struct {
    brt_value margin; /* must not be negative */
    const char *message;
} brt_check;

/* Where one argument of a step lies. Intermediate tensors take turns in slots, which are parts of the arena, or if
 * their sizes are late, in buffers, which grow as the run needs them to. */
typedef struct {
    enum { BRT_INPUT, BRT_OUTPUT, BRT_SLOT, BRT_BUFFER, BRT_CONSTANT } space;
    brt_value late_bytes; /* how much room to make in a buffer or an output; else -1 */
    int64_t at;           /* the number of the input, output, slot or buffer; or a constant's offset in bytes */
} brt_place;

typedef struct {
    burnish_module shared;
    const char *kind;
    burnish_init *init;
    burnish_free *release;
    int32_t is_ready;
} brt_module;

/* The type and shape of a region's tensor. Its extents start at `first_size` in the region's `sizes`. */
typedef struct {
    int32_t dtype, rank, first_size;
} brt_form;

/* A region: the nodes that an external back end runs in one call. */
typedef struct {
    int32_t module, input_count, tensor_count, size_count;
    const brt_form *forms;  /* of the inputs, then the outputs */
    const brt_value *sizes; /* the module's, then the tensors' extents */
    burnish_run *run;
    burnish_free *close;
} brt_region;

typedef struct {
    enum {
        BRT_CALL,   /* run `value` tasks of `kernel`, whose arguments start at `first_place` */
        BRT_MODULE, /* run `region`, whose arguments start at `first_place` */
        BRT_REPEAT, /* run the next `length` steps `value` times, counting in `symbol`; if it has a place, only while
                       the bool there is true */
        BRT_IF,     /* the same with no counter, for a `value` of 0 or 1 */
        BRT_CHECK,  /* fail with the message `first_fault` if `value` is negative. If that is late, the dimensions are
                       the values to show, and the next faults their names */
        BRT_BIND,   /* give `symbol` the int64 at `first_place`, or fail if that is not between the two dimensions */
        BRT_SWAP    /* exchange the memory of two slots, or of two buffers */
    } kind;
    brt_value value, symbol;
    brt_value late_scratch_bytes; /* for each thread; -1 if the program's `scratch_bytes` will do */
    int32_t length, first_fault;
    int32_t first_place, place_count;
    int32_t first_dimension, dimension_count; /* in `step_dimensions`: the values that the kernel gets as `dims` */
    int32_t sole_output; /* a call is left out if the run does not want this output; or -1 */
    int32_t in_place;    /* a call is left out if its result has the memory of this input; or -1 */
    burnish_kernel *kernel;
    const brt_region *region;
} brt_step;

/* One variant of the model. A library's variants form a list, the best first. They share the constants and modules. */
typedef struct brt_program {
    const char *variant;
    const struct brt_program *next;
    const char *const *features; /* the CPU features that the kernels need; ends with NULL */
    int32_t threads;
    const char *constants;
    /* Computes the values that depend on the late symbol `bound`; or for -1, those that are not late. */
    void (*derive)(int64_t *values, brt_value bound);
    brt_value scratch_bytes;     /* for each thread */
    brt_value kernel_dimensions; /* room at the end of `values`, where a call gathers its kernel's `dims` */
    int32_t value_count, dimension_count, input_count, output_count, check_count, slot_count, place_count, step_count;
    int32_t buffer_count, module_count, region_count;
    int32_t needs_session; /* it allocates during the run, or draws random numbers */
    const brt_dimension *dimensions;
    const brt_port *inputs, *outputs;
    const brt_check *checks;
    const brt_value *slot_bytes;
    const brt_place *places;
    const brt_step *steps;
    const brt_value *step_dimensions;
    const char *const *faults;
    brt_module *modules; /* each after those that it imports */
    const brt_region *regions;
} brt_program;

/* Sizes saturate: an absurd shape asks for more memory than there is, instead of wrapping around. */
#define BRT_HUGE ((int64_t)1 << 61)

static inline int64_t brt_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t brt_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t brt_bound(int64_t a) { return brt_max(brt_min(a, BRT_HUGE), -BRT_HUGE); }
static inline int64_t brt_add(int64_t a, int64_t b) { return brt_bound(a + b); }
static inline int64_t brt_div(int64_t a, int64_t b) { return b < 1 ? 0 : a == BRT_HUGE ? a : a / b - (a % b < 0); }

static inline int64_t brt_mul(int64_t a, int64_t b) {
    const double rough = (double)a * (double)b; /* tells whether the product fits */
    return rough > 0x1p62 ? BRT_HUGE : rough < -0x1p62 ? -BRT_HUGE : brt_bound(a * b);
}

#ifndef BRT_NO_SESSIONS
/* GOMP_parallel and omp_get_thread_num, which the OpenMP runtimes of GCC, LLVM and Intel all export. */
typedef struct {
    void (*parallel)(void (*work)(void *argument), void *argument, unsigned threads, unsigned flags);
    int (*thread_number)(void);
} brt_openmp;

BRT_API int32_t brt_require_features(const char *const *features, burnish_error *error);
BRT_API int32_t brt_check_cpu(const brt_program *program, burnish_error *error);
BRT_API int32_t brt_init(const brt_program *program, burnish_error *error);
BRT_API void brt_release(const brt_program *program);
BRT_API int32_t brt_infer(const brt_program *program, const burnish_tensor *inputs, int32_t input_count,
                          int64_t *dimensions, burnish_error *error);
/* Whether each input fits its declaration. An operator may still refuse the sizes. */
BRT_API int32_t brt_inputs_fit(const brt_program *program, const burnish_tensor *inputs, int32_t count);
BRT_API int32_t brt_open(const brt_program *program, int32_t threads, burnish_session **session, burnish_error *error);
BRT_API int32_t brt_threads(const burnish_session *session);
BRT_API const char *brt_variant(const burnish_session *session);
BRT_API int32_t brt_run(burnish_session *session, const burnish_tensor *inputs, int32_t input_count,
                        burnish_tensor *outputs, int32_t output_count, int32_t (*should_stop)(void *), void *context,
                        burnish_error *error);
/* Makes later runs add each step's time to `step_ns`. NULL stops that. */
BRT_API void brt_profile(burnish_session *session, int64_t *step_ns);
/* Sets the number of the next run, on which its random numbers depend. */
BRT_API void brt_number_runs(burnish_session *session, int64_t first);
/* Ends the threads of a session that has not run yet. Its runs use the calling thread's OpenMP team instead. */
BRT_API void brt_use_openmp(burnish_session *session, const brt_openmp *openmp);
BRT_API void brt_close(burnish_session *session);
#endif

#endif
