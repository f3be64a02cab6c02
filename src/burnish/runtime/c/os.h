/* What the runtime needs from an operating system. Each of the three files defines all of this:
 *
 *   os_mutex, os_condition   with the functions that POSIX has for them; a mutex may be set to OS_MUTEX_INITIALIZER
 *   os_thread                os_thread_start, which returns whether it could, os_thread_join and os_yield
 *   now_ns, coarse_now_ns    a monotonic clock, and one that may be milliseconds off but costs next to nothing
 *   os_process               a positive number that a forked child does not share
 *   os_around_fork           registers functions to be called before a fork, and on both sides after it
 *   os_map, os_unmap         zeroed pages, or NULL; os_prefer_huge_pages is a hint about them
 *   os_aligned, os_free      small blocks with an alignment
 *   os_memory_bytes          how much memory the machine has
 *   os_variable              an environment variable's value, or NULL
 */
#ifndef BURNISH_OS_H
#define BURNISH_OS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(_WIN32)
#include "os_windows.h"
#elif defined(__wasm__)
#include "os_wasm.h"
#else
#include "os_linux.h"
#endif

/* Linux lets a process use AMX's registers only once it has asked, since they enlarge the frames of its signals.
 * It refuses while any thread has an alternate signal stack that is too small for those, and afterwards it refuses
 * such a stack. Returns whether AMX is allowed. */
static inline bool os_ask_for_amx(void) {
#if defined(__linux__) && defined(__x86_64__)
    enum { ARCH_PRCTL = 158, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    long status;
    __asm__ volatile("syscall" : "=a"(status) : "a"(ARCH_PRCTL), "D"(REQUEST_PERMISSION), "S"(TILE_DATA)
                     : "rcx", "r11");
    return status == 0;
#else
    return true;
#endif
}

#endif
