// The few AVX-512 operations that the kernels name, lane by lane, for CPUs that lack them.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef float lanes16 __attribute__((vector_size(64)));
typedef uint32_t bits16 __attribute__((vector_size(64)));

#define EACH_LANE(expression)                          \
    lanes16 result;                                    \
    for (int i = 0; i < 16; i++) result[i] = expression; \
    return result;
#define EMULATED static __attribute__((noinline, unused))

EMULATED lanes16 emulated_set1(float x) { EACH_LANE(x) }
EMULATED lanes16 emulated_max(lanes16 a, lanes16 b) { EACH_LANE(a[i] > b[i] ? a[i] : b[i]) }
EMULATED lanes16 emulated_fmadd(lanes16 a, lanes16 b, lanes16 c) { EACH_LANE(fmaf(a[i], b[i], c[i])) }
EMULATED lanes16 emulated_cvtph(__m256i x) { EACH_LANE(_cvtsh_ss(((__v16hi)x)[i])) }

EMULATED __m256i emulated_cvtneps(lanes16 x) {
    bits16 bits = (bits16)x;
    return (__m256i)__builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, __v16hu);
}

EMULATED lanes16 emulated_vfmadd231ps(lanes16 sum, lanes16 a, lanes16 b) {
    return emulated_fmadd(a, b, sum);
}

EMULATED lanes16 emulated_vdpbf16ps(lanes16 sum, lanes16 a, lanes16 b) {
    sum = emulated_fmadd((lanes16)((bits16)a & 0xffff0000), (lanes16)((bits16)b & 0xffff0000), sum);
    return emulated_fmadd((lanes16)((bits16)a << 16), (lanes16)((bits16)b << 16), sum);
}

#define _mm512_set1_ps emulated_set1
#define _mm512_max_ps emulated_max
#define _mm512_fmadd_ps emulated_fmadd
#define _mm512_cvtph_ps emulated_cvtph
#define _mm512_cvtneps_pbh emulated_cvtneps
#define ACCUMULATE(instruction, sum, a, b) sum = emulated_##instruction(sum, a, b)
// Unrolled, these take minutes to compile.
#define UNROLLED
