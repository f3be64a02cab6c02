/* The runtime is one translation unit, so that all but the entry points in program.h can be static.
 * It is built for the architecture's oldest CPU, so that it can report a CPU that lacks the kernels' features. */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include "program.h"

#include "errors.c"

#ifdef __linux__
#include "cores.c"
#endif
#include "cpu.c"
#include "pool.c"
#include "shapes.c"
#include "steps.c"
#include "variants.c"

#include "modules.c"
#include "pages.c"
#include "session.c"
