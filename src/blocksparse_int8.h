/* What int8 inference needs besides the one call (blocksparse_call.h), which takes its convolutions.
 *
 * Four neighbouring channels of one position are a *quad*. Between int8 layers, images lie in the layout BS_QUADS: as
 * uint8 of shape (ceil(channels / 4), batch, *image size, 4), in row-major order. Spare channels hold any value. */
#ifndef BLOCKSPARSE_INT8_H_
#define BLOCKSPARSE_INT8_H_

#include "blocksparse_call.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Between BS_QUADS and images in BS_UINT8 or BS_INT8, whose `axes` are BS_CHANNELS_FIRST or BS_CHANNELS_LAST. A signed
 * value is 128 more as a quad, and so is its zero point. Both tensors must be given in full. */
BS_API bs_status bs_int8_to_quads(const bs_tensor* images, int32_t axes, const bs_tensor* quads,
                                  const bs_threads* threads);
BS_API bs_status bs_int8_from_quads(const bs_tensor* quads, const bs_tensor* images, int32_t axes,
                                    const bs_threads* threads);

/* The largest value in each window, in BS_QUADS. With a result whose data is NULL, it only fills in its shape. */
BS_API bs_status bs_int8_max_pool(const bs_window* window, const bs_tensor* source, bs_tensor* result,
                                  const bs_threads* threads);

/* result[i] = table[source[i]], with a table of 256 bytes. The result is the source, or does not overlap it. */
BS_API bs_status bs_int8_look_up(const uint8_t* table, const bs_tensor* source, const bs_tensor* result,
                                 const bs_threads* threads);

/* The int8 kernels are "avx512-vnni", "avx-vnni", "avx2", "arm-dot" and "portable". All give the same sums. The default
 * is the environment's BLOCKSPARSE_INT8_ISA, or else the best that the processor has. */
BS_API const char* bs_int8_available_isas(void);      /* separated by spaces, best first */
BS_API bs_status bs_int8_force_isa(const char* name); /* for the whole process; NULL restores the default */

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSPARSE_INT8_H_ */
