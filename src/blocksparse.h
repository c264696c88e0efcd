/* The C API of the core library: block-sparse convolution with no framework in sight.
 *
 * A caller turns the planner's tables into a bs_plan once, then runs any of the three passes on it, from any number
 * of threads. Memory and threads belong to the caller. No function aborts or throws: each failure is a status, with
 * its cause in bs_last_error(). The API joins the parts of one build and is not stable between releases; the tables
 * are (docs/plan.md). */
#ifndef BLOCKSPARSE_H_
#define BLOCKSPARSE_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define BS_API __attribute__((visibility("default")))

typedef enum { BS_OK, BS_INVALID_ARGUMENT, BS_OUT_OF_MEMORY, BS_UNAVAILABLE, BS_INTERNAL } bs_status;

/* Why the calling thread's last failed call failed. */
BS_API const char* bs_last_error(void);

/* ---- Plans. Image axes always come in threes, slowest first; an unused axis has size 1. ---- */

typedef struct bs_plan bs_plan;

typedef struct {
  int64_t in_channels, out_channels;
  int64_t pairs; /* (input, output) pairs over all blocks; the filter has pairs x taps elements */
} bs_channel_info;

typedef struct {
  bs_channel_info channels;
  int64_t filter_size[3], input_size[3], output_size[3];
} bs_plan_info;

/* Output i reads input i * stride + tap * dilation - pad_before, or zero outside the image. */
typedef struct {
  int64_t input_size, output_size, filter_size, stride, dilation, pad_before;
} bs_axis;

/* Validates and copies the tables. Plans with equal channel tables share one copy of them. */
BS_API bs_status bs_plan_create(const void* channel_tables, size_t channel_bytes, const void* image_tables,
                                size_t image_bytes, bs_plan** plan);
/* The same for an image size that the planner never saw: the core derives the image tables. */
BS_API bs_status bs_plan_derive(const void* channel_tables, size_t channel_bytes, const bs_axis axes[3],
                                bs_plan** plan);
/* Names the blocks that go to cuDNN on a GPU; no bytes stand for none. Once, before the plan is shared or run. */
BS_API bs_status bs_plan_set_routes(bs_plan* plan, const void* route_tables, size_t route_bytes);
BS_API void bs_plan_destroy(bs_plan* plan);
BS_API bs_status bs_plan_describe(const bs_plan* plan, bs_plan_info* info);
/* The plan's own copy of its image tables, valid while the plan lives. */
BS_API bs_status bs_plan_image_tables(const bs_plan* plan, const void** tables, size_t* bytes);
/* Reads the sizes alone, in constant time, for shape inference. */
BS_API bs_status bs_channel_tables_describe(const void* channel_tables, size_t channel_bytes, bs_channel_info* info);

/* ---- Calls ---- */

typedef enum { BS_FPROP, BS_BPROP, BS_UPDAT } bs_pass;
typedef enum { BS_FLOAT32, BS_FLOAT16, BS_BFLOAT16, BS_FLOAT64 } bs_dtype;
typedef enum { BS_CHANNELS_FIRST, BS_CHANNELS_LAST } bs_layout;
typedef enum { BS_LINEAR, BS_RELU, BS_RELU6, BS_LEAKY_RELU, BS_SILU, BS_HARD_SILU, BS_GELU } bs_activation;

/* activation(scale * sum + bias + residual), in the type of the sums, rounded once. A NaN stays a NaN. */
typedef struct {
  const void* scale;    /* one for each result channel, or NULL */
  const void* bias;     /* likewise */
  const void* residual; /* laid out as the result, or NULL */
  int32_t vector_dtype; /* of scale and bias: the call's dtype, or that of its sums */
  int32_t activation;   /* bs_activation. BS_GELU is the exact one, by the error function */
  double slope;         /* of BS_LEAKY_RELU below zero */
} bs_epilogue;

typedef struct {
  int32_t pass;       /* bs_pass */
  int32_t dtype;      /* bs_dtype, of every tensor; sums are float32, or float64 for float64 */
  int32_t layout;     /* bs_layout */
  int32_t activation; /* bs_activation, applied after the bias; BS_LINEAR for BS_UPDAT */
  int64_t batch;
} bs_call;

/* What calls have made of one filter: pass it to every call for as long as the filter's values stay the same. */
typedef struct bs_prepared bs_prepared;

BS_API bs_status bs_prepared_create(bs_prepared** prepared);
BS_API void bs_prepared_destroy(bs_prepared* prepared);
/* How many times a call did not find what it needed there. */
BS_API int64_t bs_prepared_packings(const bs_prepared* prepared);

/* Dense tensors, aligned to their element size. The result overlaps no other and is written in full.
 *
 *              source            operand           result
 *   BS_FPROP   input             filter            output
 *   BS_BPROP   output gradient   filter            input gradient (a transposed convolution)
 *   BS_UPDAT   input             output gradient   filter gradient */
typedef struct {
  const void* source;
  const void* operand;
  const void* bias; /* one per result channel, or NULL; NULL for BS_UPDAT */
  void* result;
  void* scratch; /* any alignment and contents */
  size_t scratch_bytes;
  const void* scale;
  const void* residual;
  double slope;
  int32_t wide_vectors;  /* whether scale and bias have the type of the sums */
  bs_prepared* prepared; /* or NULL */
} bs_tensors;

/* ---- The CPU ---- */

/* The caller's thread pool. A pass works on the calling thread and submits up to count - 1 helpers. It never waits
 * for a helper that has not started, so a busy pool cannot block it; a late helper returns at once. The pool must
 * run each submitted task exactly once. Results do not depend on count. */
typedef struct {
  int32_t count;
  void* pool;
  void (*submit)(void* pool, void (*task)(void* argument), void* argument);
} bs_threads;

BS_API bs_status bs_cpu_scratch_bytes(const bs_plan* plan, const bs_call* call, int32_t thread_count, size_t* bytes);
/* threads may be NULL: the calling thread then does all the work. */
BS_API bs_status bs_cpu_run(const bs_plan* plan, const bs_call* call, const bs_tensors* tensors,
                            const bs_threads* threads);
/* One line on the kernel and tiling that bs_cpu_run would use, valid until the thread's next call of this function. */
BS_API bs_status bs_cpu_explain(const bs_plan* plan, const bs_call* call, int32_t thread_count, const char** text);

/* Instruction sets are "avx512", "avx2" and "baseline". The default is the environment's BLOCKSPARSE_CPU_ISA, or else
 * the best that the processor has. */
BS_API const char* bs_cpu_available_isas(void); /* separated by spaces, best first */
BS_API bs_status bs_cpu_isa(const char** name);
BS_API bs_status bs_cpu_force_isa(const char* name); /* for the whole process; NULL restores the default */

/* The default is the environment's BLOCKSPARSE_CPU_ALGORITHM, or else the fastest. "direct" is the fastest but for
 * Winograd's two, "winograd" and "patches". "planes" takes any call, and also those that one of these or "in-place"
 * cannot when it is forced. */
BS_API bs_status bs_cpu_force_algorithm(const char* name); /* for the whole process; NULL restores the default */

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSPARSE_H_ */
