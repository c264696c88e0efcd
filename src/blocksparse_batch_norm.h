/* A batch norm in training, with the residual and the activation that follow it. It needs the whole batch's sums first,
 * so it cannot be part of a convolution's epilogue. It runs on the CPU, in float32, with channels last:
 *
 *   output = activation(gamma * (sums - mean) / sqrt(variance + epsilon) + beta + residual)
 *
 * Results do not depend on the number of threads. */
#ifndef BLOCKSPARSE_BATCH_NORM_H_
#define BLOCKSPARSE_BATCH_NORM_H_

#include "blocksparse.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Images are dense, with a row of channels for each position of each sample. Vectors have one element for a channel. */
typedef struct {
  int64_t rows, channels;
  const float *sums, *gamma, *beta;
  const float* residual;  /* or NULL */
  float* output;          /* may be the residual */
  float *mean, *variance; /* of the sums. The variance is the biased one */
  double epsilon;
  int32_t activation; /* BS_LINEAR, BS_RELU or BS_RELU6 */
  bs_threads threads;
} bs_batch_norm;

/* Writes the output, the mean and the variance. */
BS_API bs_status bs_batch_norm_forward(const bs_batch_norm* norm);

/* The gradient of each tensor. The residual's may lie over the output's, and so may that of the sums if there is none.
 */
typedef struct {
  const float* output;
  float *sums, *gamma, *beta;
  float* residual; /* NULL if the forward pass had none */
} bs_batch_norm_gradients;

/* Writes all the gradients but the output's. It never reads norm->residual, and norm->output only if there was one. */
BS_API bs_status bs_batch_norm_backward(const bs_batch_norm* norm, const bs_batch_norm_gradients* gradients);

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSPARSE_BATCH_NORM_H_ */
