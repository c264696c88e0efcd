/* The layers that lie between a network's convolutions, for a host that has none for channels-last images. They run on
 * the CPU, on dense float32 tensors. Results do not depend on the number of threads. */
#ifndef BLOCKSPARSE_LAYERS_H_
#define BLOCKSPARSE_LAYERS_H_

#include "blocksparse_call.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The maximum of a window that holds a NaN is NaN. The last kind counts the padding as zeros, and the others skip it.
 */
typedef enum { BS_MAXIMUM, BS_AVERAGE, BS_AVERAGE_WITH_PADDING } bs_pooling_kind;

/* Images are channels last. The last windows may reach beyond the padding, and what lies there never counts. */
typedef struct {
  int32_t kind; /* bs_pooling_kind */
  int64_t batch, channels, input_size[3], output_size[3];
  bs_window window; /* with its padding in numbers */
  const float* input;
  float* output;
  bs_threads threads;
} bs_pooling;

BS_API bs_status bs_pool(const bs_pooling* pooling);

/* Transposes each of `batch` matrices, which turns channels first into channels last, or back. */
BS_API bs_status bs_transpose(const float* input, int64_t batch, int64_t rows, int64_t columns, float* output,
                              const bs_threads* threads);

/* Applies a bs_activation in place, with the bits that an epilogue gives. */
BS_API bs_status bs_activate(float* values, int64_t count, int32_t activation, double slope);

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSPARSE_LAYERS_H_ */
