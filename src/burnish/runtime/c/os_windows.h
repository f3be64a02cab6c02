/* os.h for Windows. */
#define WIN32_LEAN_AND_MEAN
#include <malloc.h>
#include <process.h>
#include <windows.h>

typedef SRWLOCK os_mutex;
typedef CONDITION_VARIABLE os_condition;
#define OS_MUTEX_INITIALIZER SRWLOCK_INIT

typedef struct {
    HANDLE handle;
    void *(*main)(void *);
    void *argument;
} os_thread;

static inline int64_t now_ns(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * 1000000000 + ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

static inline int64_t coarse_now_ns(void) { return (int64_t)GetTickCount64() * 1000000; }

static inline void os_mutex_init(os_mutex *mutex) { InitializeSRWLock(mutex); }
static inline void os_mutex_destroy(os_mutex *mutex) { (void)mutex; }
static inline void os_mutex_lock(os_mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static inline void os_mutex_unlock(os_mutex *mutex) { ReleaseSRWLockExclusive(mutex); }

/* These locks have no timeout, so this polls. */
static inline bool os_mutex_lock_within(os_mutex *mutex, int64_t ns) {
    for (int64_t until = coarse_now_ns() + ns; !TryAcquireSRWLockExclusive(mutex); Sleep(1))
        if (coarse_now_ns() >= until) return false;
    return true;
}

static inline void os_condition_init(os_condition *condition) { InitializeConditionVariable(condition); }
static inline void os_condition_destroy(os_condition *condition) { (void)condition; }
static inline void os_condition_broadcast(os_condition *condition) { WakeAllConditionVariable(condition); }

static inline void os_condition_wait(os_condition *condition, os_mutex *mutex) {
    SleepConditionVariableSRW(condition, mutex, INFINITE, 0);
}

static inline unsigned __stdcall enter_thread(void *argument) {
    os_thread *thread = argument;
    thread->main(thread->argument);
    return 0;
}

static inline bool os_thread_start(os_thread *thread, void *(*main)(void *), void *argument) {
    *thread = (os_thread){NULL, main, argument};
    thread->handle = (HANDLE)_beginthreadex(NULL, 0, enter_thread, thread, 0, NULL);
    return thread->handle != NULL;
}

static inline void os_thread_join(os_thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
}

static inline void os_yield(void) { SwitchToThread(); }

static inline const char *os_variable(const char *name) { return getenv(name); }
static inline int os_process(void) { return 1; } /* there is no fork */
static inline void os_around_fork(void (*before)(void), void (*after)(void)) { (void)before, (void)after; }

static inline void *os_map(size_t bytes) { return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }
static inline void os_unmap(void *mapping, size_t bytes) { (void)bytes, VirtualFree(mapping, 0, MEM_RELEASE); }
static inline void os_prefer_huge_pages(void *start, size_t bytes) { (void)start, (void)bytes; } /* they need a privilege */
static inline void *os_aligned(size_t alignment, size_t bytes) { return _aligned_malloc(bytes, alignment); }
static inline void os_free(void *memory) { _aligned_free(memory); }

static inline int64_t os_memory_bytes(void) {
    MEMORYSTATUSEX status = {.dwLength = sizeof status};
    return GlobalMemoryStatusEx(&status) ? (int64_t)status.ullTotalPhys : INT64_MAX;
}

/* The physical cores that the process's affinity allows, within its processor group. */
static inline int usable_cores(void) {
    DWORD_PTR allowed, all;
    if (!GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all) || !allowed) allowed = ~(DWORD_PTR)0;
    SYSTEM_LOGICAL_PROCESSOR_INFORMATION parts[512]; /* a group has at most 64 CPUs, each with a few caches */
    DWORD bytes = sizeof parts;
    int cores = 0;
    if (GetLogicalProcessorInformation(parts, &bytes))
        for (size_t i = 0; i < bytes / sizeof *parts; i++)
            cores += parts[i].Relationship == RelationProcessorCore && (parts[i].ProcessorMask & allowed);
    return cores ? cores : 1;
}
