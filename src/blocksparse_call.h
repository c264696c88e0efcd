/* The way into the core: one call for every pass, front end and back end.
 *
 * A front end makes a bs_convolution of the planner's tables once. For each pass it fills a bs_call with its own
 * tensors, threads, stream and allocators. The core checks the call, finds the plan for its image size and runs it.
 * Any number of threads may use one convolution at once. */
#ifndef BLOCKSPARSE_CALL_H_
#define BLOCKSPARSE_CALL_H_

#include "blocksparse.h"
#include "blocksparse_cuda.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Convolutions. Image axes come in threes, slowest first; an unused axis has size 1. ---- */

typedef struct {
  const void* data;
  size_t size;
} bs_bytes;

/* Output i reads input i * stride + tap * dilation - (the padding before), or zero outside the image. */
typedef struct {
  int64_t filter_size[3], strides[3], dilations[3];
  int64_t padding[3][2]; /* before and after each axis; negative padding crops */
  int32_t same_padding;  /* pads by TensorFlow's rule "SAME" instead */
} bs_window;

typedef struct {
  bs_bytes channel_tables; /* or those of an int8 convolution, which needs only the window besides */
  bs_bytes image_tables;   /* for one image size, or empty to derive them for each size that comes */
  bs_bytes route_tables;   /* the blocks that go to cuDNN on a GPU, or empty for none */
  const bs_window* window; /* may be NULL where there are image tables */
} bs_convolution_spec;

typedef struct bs_convolution bs_convolution;

/* Validates and copies the tables. Convolutions with equal channel tables share one copy of them. */
BS_API bs_status bs_convolution_create(const bs_convolution_spec* spec, bs_convolution** convolution);
BS_API void bs_convolution_destroy(bs_convolution* convolution);

typedef struct {
  int64_t in_channels, out_channels;
  int64_t pairs; /* (input, output) pairs over all blocks; the filter has pairs x taps elements */
  int64_t filter_size[3], input_size[3], output_size[3];
  bs_bytes image_tables; /* the plan's own, valid until a call with another image size */
} bs_plan_info;

/* The plan for an image size, which may be NULL if the convolution has only one. */
BS_API bs_status bs_plan_describe(const bs_convolution* convolution, const int64_t input_size[3], bs_plan_info* info);

/* ---- Prepared weights ---- */

/* What calls have made of one layer's weights: the filter packed for each algorithm that ran, and the folded batch
 * norm. Pass it to every call for as long as the values of the filter, the vectors and epsilon stay the same: the core
 * does not look at them again.
 *
 * So a front end must know that they do, whatever wrote to them. An address or a version counter is no proof, since a
 * view of the memory bypasses both. Either it can tell that nobody else can reach the memory, as TensorFlow's does, or
 * it compares bs_hash_weights at each call, or it passes no prepared weights. */
typedef struct bs_prepared bs_prepared;

BS_API bs_status bs_prepared_create(bs_prepared** prepared);
BS_API void bs_prepared_destroy(bs_prepared* prepared);
/* How many times a call did not find there what it needed. */
BS_API int64_t bs_prepared_packings(const bs_prepared* prepared);

/* For tests, over the whole process: the passes with a filter that did not find all they needed in prepared weights,
 * and the bs_prepared objects that exist. */
BS_API int64_t bs_unprepared_calls(void);
BS_API int64_t bs_prepared_objects(void);

/* ---- Calls. All zeros is the default for every field. ---- */

#define BS_UNKNOWN (-1) /* a rank or a size, during shape inference */
#define BS_MAX_RANK 8   /* that a bs_tensor can describe; a call takes at most 5 */

/* Images must be dense, channels first or channels last in memory, and all in the same way. Others are dense vectors.
 */
typedef struct {
  int32_t given; /* 0 for a tensor that the call lacks */
  int32_t dtype; /* bs_dtype */
  int32_t rank;
  int32_t has_strides; /* 0 for row-major order */
  int64_t shape[BS_MAX_RANK];
  int64_t strides[BS_MAX_RANK]; /* in elements */
  void* data;                   /* aligned to the element size */
} bs_tensor;

/* The vectors of the epilogue. Each has an element for each channel of the result, and any dtype. */
typedef enum { BS_SCALE, BS_BIAS, BS_GAMMA, BS_BETA, BS_MEAN, BS_VARIANCE, BS_VECTOR_COUNT } bs_vector;

typedef enum { BS_CPU, BS_CUDA } bs_backend;

/* BS_DIRECT rules out Winograd's and Fourier's transforms, whose rounding errors spread to neighbouring results.
 * BS_ANY_ALGORITHM does too where the geometry or the weights call for it (docs/reference/numerics.md). */
typedef enum { BS_ANY_ALGORITHM, BS_DIRECT } bs_algorithm;

/* An 8-bit value q stands for scale * (q - zero_point). */
typedef struct {
  float scale;
  int32_t zero_point;
} bs_quantized;

/* For a convolution that was made of int8 tables. It runs forward on the CPU, on images and a residual in BS_QUADS. Its
 * filter is the blocks' BS_INT8 weights, whose scales are the vector BS_SCALE, and its vectors are float32. Sums are
 * exact, the epilogue is in float32, and each rounding is half to even and saturates. */
typedef struct {
  bs_quantized source;
  bs_quantized sums; /* with a scale, `scale * sum + bias` is first rounded to such 8 bits, as in an unfused model */
  bs_quantized residual;
  bs_quantized result; /* without a scale, the result is float32 and channels first */
} bs_quantization;

/*              source            operand           result
 *   BS_FPROP   input             filter            output
 *   BS_BPROP   output gradient   filter            input gradient (a transposed convolution)
 *   BS_UPDAT   input             output gradient   filter gradient
 *
 * The first two end with the epilogue, which is computed in the type of the sums and rounded once:
 *   result = activation(batch_norm(scale * sum + bias) + residual)
 *   batch_norm(x) = gamma * (x - mean) / sqrt(variance + epsilon) + beta
 * Sums are float32, or float64 for float64. */
typedef struct {
  size_t struct_size; /* sizeof(bs_call). Fields beyond it count as zero, so the struct can grow at its end */
  int32_t pass;       /* bs_pass */
  int32_t axes; /* bs_layout: where the images' shapes list the channels. Their strides give the order in memory */

  /* These and the residual have one dtype, except that a float32 filter is rounded to that of half-precision images. */
  bs_tensor source, operand;
  bs_tensor result; /* written in full. It overlaps no other, but on the CPU it may be the residual */

  bs_tensor vectors[BS_VECTOR_COUNT]; /* a batch norm needs both the mean and the variance */
  bs_tensor residual;                 /* of the result's shape */
  double epsilon;
  double slope;       /* of BS_LEAKY_RELU below zero */
  int32_t activation; /* bs_activation */

  int32_t backend;       /* bs_backend: where the tensors are */
  bs_prepared* prepared; /* or NULL, to pack the weights for this call alone */

  /* Of any alignment and contents. Where it is NULL, scratch comes from an allocator and goes back before the call
   * returns. */
  void* scratch;
  size_t scratch_bytes;
  /* May wait for memory. A GPU tries cuda.scratch first for work that it can do without, and this for the rest. All
   * NULL for the heap on the CPU, and for cuda.scratch on a GPU. */
  bs_allocator allocator;

  bs_threads threads;
  bs_cuda_context cuda;
  void (*warn)(bs_warning kind, const char* message); /* NULL for the standard error */
  int32_t algorithm;                                  /* bs_algorithm */
  bs_quantization quantization;
} bs_call;

/* Checks the shapes and dtypes, and fills in those of the result. Any rank or size may be BS_UNKNOWN, and what
 * call->result already says must agree. Several input sizes give one output size, so for BS_BPROP it must give the
 * image size, unless the convolution has only one. */
BS_API bs_status bs_infer_result(const bs_convolution* convolution, bs_call* call);
/* The same in constant time, for building graphs: it reads the window and the sizes in the channel tables alone. */
BS_API bs_status bs_infer_result_from_spec(const bs_convolution_spec* spec, bs_call* call);

/* What bs_run needs, on a GPU for the preferred cuDNN plans. Passing no scratch instead lets it fall back where memory
 * is short. This and the functions that explain a call read no address. */
BS_API bs_status bs_scratch_bytes(const bs_convolution* convolution, const bs_call* call, size_t* bytes);

/* Runs the pass, or on a GPU queues it. There the first call that needs a table or prepared weights waits for the
 * stream, as does the one that checks and times candidates; later calls neither copy nor wait. Results repeat bit for
 * bit on one kind of device, unless the choice is timed (see bs_cuda_context) or an allocation fails. */
BS_API bs_status bs_run(const bs_convolution* convolution, const bs_call* call);

/* A 64-bit hash of the filter and the vectors of a call on the CPU, for front ends that have no other way to tell
 * whether prepared weights still hold. */
BS_API bs_status bs_hash_weights(const bs_convolution* convolution, const bs_call* call, uint64_t* hash);

/* One line on the CPU's kernel and tiling, valid until the thread's next call of this function. */
BS_API bs_status bs_cpu_explain(const bs_convolution* convolution, const bs_call* call, const char** text);
/* The cycles that the CPU's cost model expects, of all threads together. Only their proportions mean much. */
BS_API bs_status bs_cpu_estimate(const bs_convolution* convolution, const bs_call* call, double* cycles);
/* The kernel that the call gets on the described device. Needs no device, driver or CUDA code. */
BS_API bs_status bs_cuda_explain(const bs_convolution* convolution, const bs_call* call, const bs_cuda_device* device,
                                 bs_cuda_choice* choice);
/* Has cuDNN build the call's plans for a device that `properties`, its own JSON, describes. Needs no GPU. */
BS_API bs_status bs_cudnn_explain(const bs_convolution* convolution, const bs_call* call, const bs_cuda_device* device,
                                  const char* properties);

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSPARSE_CALL_H_ */
