/* os.h for WebAssembly. There is one thread, so locks do nothing. */
typedef char os_mutex, os_condition, os_thread;
#define OS_MUTEX_INITIALIZER 0

__attribute__((import_module("host"), import_name("milliseconds"))) double host_milliseconds(void);

static inline int64_t now_ns(void) { return (int64_t)(host_milliseconds() * 1e6); }
static inline int64_t coarse_now_ns(void) { return now_ns(); }

#define os_mutex_init(mutex) (void)(mutex)
#define os_mutex_destroy(mutex) (void)(mutex)
#define os_mutex_lock(mutex) (void)(mutex)
#define os_mutex_unlock(mutex) (void)(mutex)
#define os_mutex_lock_within(mutex, ns) true
#define os_condition_init(condition) (void)(condition)
#define os_condition_destroy(condition) (void)(condition)
#define os_condition_wait(condition, mutex) (void)(condition)
#define os_condition_broadcast(condition) (void)(condition)
#define os_thread_start(thread, main, argument) ((void)(main), false)
#define os_thread_join(thread) (void)(thread)
#define os_yield() (void)0
#define os_variable(name) NULL
#define os_process() 1
#define os_around_fork(before, after) (void)0

/* Mappings are whole pages of the module's memory. zig's malloc rounds sizes up to a power of two, which would waste
 * up to half of the 4 GB. The memory cannot shrink, so pages that are unmapped are kept for later mappings. */
enum { WASM_PAGE = 1 << 16 };
static bool is_spare_page[1 << 16];

static inline size_t pages_for(size_t bytes) { return bytes / WASM_PAGE + (bytes % WASM_PAGE != 0); }

/* Takes the first run of spare pages that is long enough, or else grows the memory, by less if it ends in spare ones. */
static inline void *os_map(size_t bytes) {
    size_t wanted = pages_for(bytes), end = __builtin_wasm_memory_size(0), first = 0, spare = 0;
    while (spare < wanted && first + spare < end) {
        if (is_spare_page[first + spare]) spare++;
        else first += spare + 1, spare = 0;
    }
    if (spare < wanted && __builtin_wasm_memory_grow(0, wanted - spare) == SIZE_MAX) return NULL;
    memset(is_spare_page + first, false, spare);
    void *mapping = (void *)(first * WASM_PAGE);
    return memset(mapping, 0, spare * WASM_PAGE);
}

static inline void os_unmap(void *mapping, size_t bytes) {
    memset(is_spare_page + (uintptr_t)mapping / WASM_PAGE, true, pages_for(bytes));
}

static inline void os_prefer_huge_pages(void *start, size_t bytes) { (void)start, (void)bytes; }
static inline void *os_aligned(size_t alignment, size_t bytes) { return aligned_alloc(alignment, bytes); }
static inline void os_free(void *memory) { free(memory); }
static inline int64_t os_memory_bytes(void) { return SIZE_MAX; }
static inline int usable_cores(void) { return 1; }
