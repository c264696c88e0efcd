// The twin of src/cpu/int8/isa/intrinsics.h: the same names, from SIMDe's portable implementations.
#pragma once

#define SIMDE_NO_NATIVE

#ifdef BS_INT8_arm_dot
#include <simde/arm/neon/dot.h>
#define int32x4_t simde_int32x4_t
#define int8x16_t simde_int8x16_t
#define vdotq_s32 simde_vdotq_s32
#else
#include <simde/x86/avx2.h>
#include <simde/x86/avx512/dpbusd.h>
#define __m256i simde__m256i
#define __m512i simde__m512i
#define _mm256_madd_epi16 simde_mm256_madd_epi16
#define _mm256_maddubs_epi16 simde_mm256_maddubs_epi16
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#endif
