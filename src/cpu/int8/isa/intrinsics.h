// The processor's own intrinsics. The tests have a twin of this file, which emulates those of other processors.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
