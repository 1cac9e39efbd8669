#include "library_api.h"

#include <stdbool.h>
#include <stdint.h>

int stoker_interface_version(void) { return 2; }

#if defined(__x86_64__)
#include <cpuid.h>

// Bits of XCR0: the registers that the operating system saves when it switches tasks.
enum { SAVES_YMM = 0x06, SAVES_ZMM = 0xe6 };

typedef struct {
    uint32_t ebx, ecx;
} Features;

static Features features(uint32_t leaf) {
    uint32_t eax = 0, ebx = 0, ecx = 0, edx = 0;
    __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx);
    return (Features){ebx, ecx};
}

static uint32_t saved_registers(void) {
    uint32_t low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool has_all(uint32_t found, uint32_t wanted) { return (found & wanted) == wanted; }

const char *stoker_best_isa(void) {
    const Features basic = features(1), extended = features(7), amd = features(0x80000001);
    const bool x86_64_v3 =
        has_all(basic.ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE | bit_POPCNT) &&
        has_all(extended.ebx, bit_AVX2 | bit_BMI | bit_BMI2) && has_all(amd.ecx, bit_LZCNT) &&
        has_all(saved_registers(), SAVES_YMM);
    if (!x86_64_v3)
        return "baseline";
    const bool x86_64_v4 = has_all(extended.ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512CD |
                                                     bit_AVX512DQ | bit_AVX512VL) &&
                           has_all(saved_registers(), SAVES_ZMM);
    return x86_64_v4 ? "avx512" : "avx2";
}

#elif defined(__aarch64__)
const char *stoker_best_isa(void) { return "neon"; }
#else
const char *stoker_best_isa(void) { return "baseline"; }
#endif
