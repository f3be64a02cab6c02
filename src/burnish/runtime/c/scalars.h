/* The scalar operations that generated C kernels call. All of it is C99, and no input leads to undefined behaviour. */
#ifndef BURNISH_SCALARS_H
#define BURNISH_SCALARS_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* GCC's loop vectoriser would vectorise a matrix product along K, and then add the lanes one by one. With it off, GCC
 * vectorises across the register tile, which is 5 times as fast. */
#if defined __GNUC__ && !defined __clang__ && !defined __INTEL_COMPILER
#define REGISTER_TILES __attribute__((optimize("no-tree-loop-vectorize")))
#else
#define REGISTER_TILES
#endif

/* Sums and products wrap around, so they are computed in the unsigned type U. Kernels check for a zero divisor
 * before they divide. */
#define BRT_INTEGER(N, T, U)                                                                                           \
    static inline T add_##N(T a, T b) { return (T)((U)a + (U)b); }                                                     \
    static inline T sub_##N(T a, T b) { return (T)((U)a - (U)b); }                                                     \
    static inline T mul_##N(T a, T b) { return (T)((U)a * (U)b); }                                                     \
    static inline T fma_##N(T a, T b, T c) { return add_##N(mul_##N(a, b), c); }                                       \
    static inline T neg_##N(T a) { return sub_##N(0, a); }                                                             \
    static inline T and_##N(T a, T b) { return (T)(a & b); }                                                           \
    static inline T or_##N(T a, T b) { return (T)(a | b); }                                                            \
    static inline T xor_##N(T a, T b) { return (T)(a ^ b); }                                                           \
    static inline T not_##N(T a) { return (T)~a; }                                                                     \
    static inline T shl_##N(T a, T b) { return (T)((U)b < 8 * sizeof a ? (U)a << b : 0); }                             \
    static inline T shr_##N(T a, T b) {                                                                                \
        return (T)((U)b < 8 * sizeof a ? ((U)a & (U)-1 >> 8 * (sizeof(U) - sizeof a)) >> b : 0);                       \
    }                                                                                                                  \
    static inline T min_##N(T a, T b) { return a < b ? a : b; }                                                        \
    static inline T max_##N(T a, T b) { return a > b ? a : b; }                                                        \
    static inline T larger_##N(T a, T b) { return max_##N(a, b); }                                                     \
    static inline bool lt_##N(T a, T b) { return a < b; }                                                              \
    static inline bool le_##N(T a, T b) { return a <= b; }                                                             \
    static inline bool eq_##N(T a, T b) { return a == b; }

#define BRT_SIGNED(N, T, U)                                                                                            \
    BRT_INTEGER(N, T, U)                                                                                               \
    static inline T abs_##N(T a) { return max_##N(a, neg_##N(a)); }                                                    \
    static inline T div_##N(T a, T b) { return (T)(b == -1 ? neg_##N(a) : b ? a / b : a); }                            \
    static inline T rem_##N(T a, T b) { return (T)(b == -1 || !b ? 0 : a % b); }

#define BRT_UNSIGNED(N, T, U)                                                                                          \
    BRT_INTEGER(N, T, U)                                                                                               \
    static inline T abs_##N(T a) { return a; }                                                                         \
    static inline T div_##N(T a, T b) { return (T)(b ? a / b : a); }                                                   \
    static inline T rem_##N(T a, T b) { return (T)(b ? a % b : 0); }

BRT_SIGNED(i8, int8_t, uint32_t)
BRT_SIGNED(i16, int16_t, uint32_t)
BRT_SIGNED(i32, int32_t, uint32_t)
BRT_SIGNED(i64, int64_t, uint64_t)
BRT_UNSIGNED(u8, uint8_t, uint32_t)
BRT_UNSIGNED(u16, uint16_t, uint32_t)
BRT_UNSIGNED(u32, uint32_t, uint32_t)
BRT_UNSIGNED(u64, uint64_t, uint64_t)

/* Four bytes in an int32; and a total plus the dot product of four unsigned bytes with four signed ones. */
static inline int32_t pack_i32(int32_t a, int32_t b, int32_t c, int32_t d) {
    return (int32_t)((uint32_t)(a & 255) | (uint32_t)(b & 255) << 8 | (uint32_t)(c & 255) << 16 | (uint32_t)d << 24);
}

static inline int32_t dot_u8_i32(int32_t a, int32_t b, int32_t total) {
    for (int shift = 0; shift < 32; shift += 8) total += (uint8_t)((uint32_t)a >> shift) * (int8_t)((uint32_t)b >> shift);
    return total;
}

/* `min` and `max` keep a NaN from either side; `larger` is cheaper, and may lose one. */
#define BRT_REAL(N, T, U)                                                                                              \
    static inline T min_##N(T a, T b) { return a < b || a != a ? a : b; }                                              \
    static inline T max_##N(T a, T b) { return a > b || a != a ? a : b; }                                              \
    static inline T larger_##N(T a, T b) { return a > b ? a : b; }                                                     \
    static inline U bits_of_##N(T a) {                                                                                 \
        U bits;                                                                                                        \
        memcpy(&bits, &a, sizeof bits);                                                                                \
        return bits;                                                                                                   \
    }                                                                                                                  \
    static inline T N##_of_bits(U bits) {                                                                              \
        T a;                                                                                                           \
        memcpy(&a, &bits, sizeof a);                                                                                   \
        return a;                                                                                                      \
    }

BRT_REAL(f32, float, uint32_t)
BRT_REAL(f64, double, uint64_t)

/* Truncate towards zero. For a value out of range, ONNX allows any result, but a plain cast is undefined in C. */
static inline int64_t whole_i64(double a) { return a >= -0x1p63 && a < 0x1p63 ? (int64_t)a : INT64_MIN; }
static inline uint64_t whole_u64(double a) { return a >= 0x1p63 && a < 0x1p64 ? (uint64_t)a : (uint64_t)whole_i64(a); }

/* The half types are held as their bits, and rounded to the nearest even. */
static inline float f32_of_bf16(uint16_t a) { return f32_of_bits((uint32_t)a << 16); }

static inline uint16_t bf16_of_f32(float a) {
    const uint32_t bits = bits_of_f32(a);
    return (uint16_t)((a != a ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float f32_of_f16(uint16_t a) {
    const uint32_t size = a & 0x7fffu, sign = (uint32_t)(a & 0x8000u) << 16;
    if (size < 0x400) return f32_of_bits(sign | bits_of_f32((float)size * 0x1p-24f)); /* subnormal */
    return f32_of_bits(sign | ((size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000)));
}

static inline uint16_t f16_of_f32(float a) {
    const uint32_t size = bits_of_f32(a) & 0x7fffffff, sign = bits_of_f32(a) >> 16 & 0x8000;
    if (size >= 0x47800000) return (uint16_t)(sign | (a != a ? 0x7e00 : 0x7c00));
    if (size < 0x38800000) return (uint16_t)(sign | (uint32_t)rint(fabs(a) * 0x1p24)); /* subnormal */
    return (uint16_t)(sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13);
}

static inline bool inside(int64_t index, int64_t extent) { return (uint64_t)index < (uint64_t)extent; }
static inline int64_t floor_div(int64_t a, int64_t b) { return a / b - (a % b < 0); }

/* Records an index out of range or, with an extent of -1, a zero divisor. The kernel returns the result. */
static inline int32_t fault(int32_t number, int64_t index, int64_t extent, int64_t *detail) {
    detail[0] = index;
    detail[1] = extent;
    return number;
}

#endif
