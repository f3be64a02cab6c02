/* What a DLL would otherwise take from MinGW's libraries, which zig needs two minutes to build. */
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

double sin(double), cos(double);
float sinf(float), cosf(float);
int __stdio_common_vsprintf(uint64_t options, char *text, size_t size, const char *format, void *locale, va_list list);

/* The entry point. There are no constructors, and the only destructor is for modules that a DLL cannot hold. */
int DllMainCRTStartup(void *module, uint32_t reason, void *reserved) { return 1; }
int _DllMainCRTStartup(void *, uint32_t, void *) __attribute__((alias("DllMainCRTStartup")));

/* MinGW's headers give vsnprintf this name in strict C. */
int __mingw_vsnprintf(char *text, size_t size, const char *format, va_list list) {
    enum { STANDARD_SNPRINTF_BEHAVIOR = 2 };
    return __stdio_common_vsprintf(STANDARD_SNPRINTF_BEHAVIOR, text, size, format, NULL, list);
}

/* LLVM joins a sine and a cosine of one angle into these, and must not do so here. */
__attribute__((no_builtin)) void sincos(double x, double *sine, double *cosine) { *sine = sin(x), *cosine = cos(x); }
__attribute__((no_builtin)) void sincosf(float x, float *sine, float *cosine) { *sine = sinf(x), *cosine = cosf(x); }

/* Windows grows a stack one page at a time. So a function whose frame has more, rax bytes, first has each page touched.
 * No register may change. */
__asm__(".text\n"
        ".globl ___chkstk_ms\n"
        "___chkstk_ms:\n"
        "    push %rax\n"
        "    push %rcx\n"
        "    lea 24(%rsp), %rcx\n" /* the caller's stack pointer */
        "1:  cmp $4096, %rax\n"
        "    jbe 2f\n"
        "    sub $4096, %rcx\n"
        "    sub $4096, %rax\n"
        "    test %al, (%rcx)\n"
        "    jmp 1b\n"
        "2:  sub %rax, %rcx\n"
        "    test %al, (%rcx)\n"
        "    pop %rcx\n"
        "    pop %rax\n"
        "    ret\n");
