/* Whether this CPU has the features that the kernels use. The names are LLVM's, as in target/description.py. */
#include <stdbool.h>
#include <string.h>

#include "os.h"

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
enum { OSXSAVE_BIT = 27, AVX_STATE = 0x06, AVX512_STATE = 0xe6, AMX_STATE = 0x60000 };

static const struct {
    const char *name;
    unsigned leaf, subleaf, reg, bit, state; /* `state`: the registers that the operating system must save */
} cpu_features[] = {
    {"sse3", 1, 0, ECX, 0, 0},
    {"ssse3", 1, 0, ECX, 9, 0},
    {"sse4.1", 1, 0, ECX, 19, 0},
    {"sse4.2", 1, 0, ECX, 20, 0},
    {"popcnt", 1, 0, ECX, 23, 0},
    {"avx", 1, 0, ECX, 28, AVX_STATE},
    {"fma", 1, 0, ECX, 12, AVX_STATE},
    {"f16c", 1, 0, ECX, 29, AVX_STATE},
    {"avx2", 7, 0, EBX, 5, AVX_STATE},
    {"bmi", 7, 0, EBX, 3, 0},
    {"bmi2", 7, 0, EBX, 8, 0},
    {"avxvnni", 7, 1, EAX, 4, AVX_STATE},
    {"avx512f", 7, 0, EBX, 16, AVX512_STATE},
    {"avx512dq", 7, 0, EBX, 17, AVX512_STATE},
    {"avx512bw", 7, 0, EBX, 30, AVX512_STATE},
    {"avx512vl", 7, 0, EBX, 31, AVX512_STATE},
    {"avx512vnni", 7, 0, ECX, 11, AVX512_STATE},
    {"avx512bf16", 7, 1, EAX, 5, AVX512_STATE},
    {"amx-tile", 7, 0, EDX, 24, AMX_STATE},
    {"amx-int8", 7, 0, EDX, 25, AMX_STATE},
    {"amx-bf16", 7, 0, EDX, 22, AMX_STATE},
};

static bool cpuid_bit(unsigned leaf, unsigned subleaf, unsigned reg, unsigned bit) {
    unsigned r[4];
    return __get_cpuid_count(leaf, subleaf, &r[0], &r[1], &r[2], &r[3]) && (r[reg] >> bit & 1);
}

static bool cpu_has(const char *name) {
    for (size_t i = 0; i < sizeof cpu_features / sizeof *cpu_features; i++) {
        if (strcmp(cpu_features[i].name, name) != 0) continue;
        unsigned saved = 0, high;
        if (cpu_features[i].state && cpuid_bit(1, 0, ECX, OSXSAVE_BIT))
            __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
        return (saved & cpu_features[i].state) == cpu_features[i].state &&
               cpuid_bit(cpu_features[i].leaf, cpu_features[i].subleaf, cpu_features[i].reg, cpu_features[i].bit);
    }
    return false;
}

/* The other features of AMX all need "amx-tile", which stands for its registers. */
static bool has_feature(const char *name) {
    return cpu_has(name) && (strcmp(name, "amx-tile") != 0 || os_ask_for_amx());
}

#elif defined(__wasm__)

static bool has_feature(const char *name) { return name; } /* an engine refuses a module that it cannot run */

#else
#include <sys/auxv.h>

/* Linux's HWCAP bits. They are given by number, because older headers lack names for the later ones. */
static const struct {
    const char *name;
    unsigned long entry, bits;
} cpu_features[] = {
    {"neon", AT_HWCAP, 1 << 1},
    {"lse", AT_HWCAP, 1 << 8},
    {"fullfp16", AT_HWCAP, 1 << 9 | 1 << 10}, /* scalar and vector */
    {"dotprod", AT_HWCAP, 1 << 20},
    {"sve", AT_HWCAP, 1 << 22},
    {"sve2", AT_HWCAP2, 1 << 1},
    {"i8mm", AT_HWCAP2, 1 << 13},
    {"bf16", AT_HWCAP2, 1 << 14},
};

static bool has_feature(const char *name) {
    for (size_t i = 0; i < sizeof cpu_features / sizeof *cpu_features; i++)
        if (strcmp(cpu_features[i].name, name) == 0)
            return (getauxval(cpu_features[i].entry) & cpu_features[i].bits) == cpu_features[i].bits;
    return false;
}

#endif

/* Of features that cannot all be used: whether the CPU has them, and only the permission for AMX is lacking. */
static bool is_only_refused(const char *const *features) {
#ifdef __x86_64__
    while (*features && cpu_has(*features)) features++;
#endif
    return !*features;
}

static void append_missing(const char *const *features, burnish_error *error) {
    for (; error && *features; features++)
        if (!has_feature(*features)) append(error, " %s", *features);
}

int32_t brt_require_features(const char *const *features, burnish_error *error) {
    while (*features && has_feature(*features)) features++;
    if (!*features) return BURNISH_OK;
    if (is_only_refused(features)) {
        fail(error, 0, "the library needs AMX, which Linux refuses to this process, as it does if a thread's "
                       "sigaltstack is too small; give that 64 kB, or compile with --target native,-amx-tile");
        return BURNISH_WRONG_CPU;
    }
    fail(error, 0, "the library needs CPU features that this machine lacks:");
    append_missing(features, error);
    append(error, "; compile the model here, or with a --target that this machine has");
    return BURNISH_WRONG_CPU;
}
