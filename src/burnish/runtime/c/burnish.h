/* Types that all burnish libraries share. Any number of their headers can be included together. */
#ifndef BURNISH_TYPES_H
#define BURNISH_TYPES_H

#include <stdint.h>

#define BURNISH_ABI_VERSION 1

/* What every function that can fail returns. None of them aborts. */
enum {
    BURNISH_OK = 0,
    BURNISH_BAD_ARGUMENT = 1, /* a wrong count, type, shape or pointer */
    BURNISH_BAD_VALUE = 2,    /* an index or a size from data is out of range, or an integer is divided by zero */
    BURNISH_NO_RESOURCES = 3, /* memory or threads ran out */
    BURNISH_WRONG_CPU = 4,    /* the library, or the variant asked of it, cannot run on this CPU */
    BURNISH_BACKEND_FAILED = 5, /* an external back end failed, or a library that it needs is missing */
    BURNISH_CANCELLED = 6       /* the caller's `should_stop` ended the run */
};

/* Element types, numbered as in ONNX. A bool takes one byte. */
enum {
    BURNISH_FLOAT32 = 1,
    BURNISH_UINT8 = 2,
    BURNISH_INT8 = 3,
    BURNISH_UINT16 = 4,
    BURNISH_INT16 = 5,
    BURNISH_INT32 = 6,
    BURNISH_INT64 = 7,
    BURNISH_BOOL = 9,
    BURNISH_FLOAT16 = 10,
    BURNISH_FLOAT64 = 11,
    BURNISH_UINT32 = 12,
    BURNISH_UINT64 = 13,
    BURNISH_BFLOAT16 = 16
};

/* A dense row-major array, aligned for its element type. */
typedef struct burnish_tensor {
    void *data;
    int32_t dtype;
    int32_t rank;
    const int64_t *shape;
} burnish_tensor;

/* An input or output of the model. A dimension that is known only at run time is -1. */
typedef struct burnish_tensor_info {
    const char *name;
    int32_t dtype;
    int32_t rank;
    const int64_t *shape;
} burnish_tensor_info;

/* Filled in on failure. Pass NULL to do without. */
typedef struct burnish_error {
    char message[1024];
} burnish_error;

/* Working memory and threads. Use a session only with the library that made it. */
typedef struct burnish_session burnish_session;

#endif

/* As an output's `data`, it tells a session's run to leave out the work that only this output needs. It stands outside
 * the guard, which the header of an older library may have defined. */
#ifndef BURNISH_UNWANTED
#define BURNISH_UNWANTED ((void *)(intptr_t)-1)
#endif
