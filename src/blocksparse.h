/* The C API of the core library: block-sparse convolution with no framework in sight. This header has the words that
 * its parts share, blocksparse_call.h the call itself, and blocksparse_cuda.h what only a GPU needs.
 *
 * Memory and threads belong to the caller. No function aborts or throws: each failure is a status, with its cause in
 * bs_last_error(). The API joins the parts of one build and is not stable between releases; the tables are
 * (docs/internals/plan.md). */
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

typedef enum { BS_FPROP, BS_BPROP, BS_UPDAT } bs_pass;
typedef enum { BS_FLOAT32, BS_FLOAT16, BS_BFLOAT16, BS_FLOAT64, BS_UINT8, BS_INT8 } bs_dtype;
typedef enum { BS_CHANNELS_FIRST, BS_CHANNELS_LAST, BS_QUADS /* see blocksparse_int8.h */ } bs_layout;
typedef enum {
  BS_LINEAR,
  BS_RELU,
  BS_RELU6,
  BS_LEAKY_RELU,
  BS_SILU,
  BS_HARD_SILU,
  BS_GELU,
  BS_ACTIVATION_COUNT
} bs_activation;

/* What a back end does to each sum as it stores it, once the core has folded any batch norm:
 * activation(scale * sum + bias + residual), in the type of the sums, rounded once. A NaN stays a NaN. */
typedef struct {
  const void* scale;    /* one for each result channel, or NULL */
  const void* bias;     /* likewise */
  const void* residual; /* laid out as the result, or NULL */
  int32_t vector_dtype; /* of scale and bias: the call's dtype, or that of its sums */
  int32_t activation;   /* bs_activation. BS_GELU is the exact one, by the error function */
  double slope;         /* of BS_LEAKY_RELU below zero */
} bs_epilogue;

/* `allocate` gives memory aligned to 16 bytes, or NULL. On a GPU, `release` may come while kernels that read the memory
 * are still queued on the stream. */
typedef struct {
  void* pool;
  void* (*allocate)(void* pool, size_t bytes);
  void (*release)(void* pool, void* memory);
} bs_allocator;

/* ---- The CPU ---- */

/* The caller's thread pool. A pass works on the calling thread and submits up to count - 1 helpers. It never waits
 * for a helper that has not started, so a busy pool cannot block it; a late helper finds no work. A helper waits
 * some 60 us after a pass, and joins the same thread's next one if that comes by then. The pool must run each submitted
 * task exactly once. Results do not depend on count. */
typedef struct {
  int32_t count; /* 0 or 1 leaves all the work to the calling thread */
  void* pool;
  void (*submit)(void* pool, void (*task)(void* argument), void* argument);
  /* In place of `submit`, for an OpenMP runtime, whose GOMP_parallel this is: runs the task on `count` threads, the
   * calling one among them, and waits for all. */
  void (*fork_join)(void (*task)(void* argument), void* argument, unsigned count, unsigned flags);
} bs_threads;

/* A `submit` for callers that have no pool. It starts a thread for each task. */
BS_API void bs_cpu_start_thread(void* pool, void (*task)(void* argument), void* argument);

/* Instruction sets are "avx512", "avx2" and "baseline". The default is the environment's BLOCKSPARSE_CPU_ISA, or else
 * the best that the processor has. */
BS_API const char* bs_cpu_available_isas(void); /* separated by spaces, best first */
BS_API bs_status bs_cpu_isa(const char** name);
BS_API bs_status bs_cpu_force_isa(const char* name); /* for the whole process; NULL restores the default */

/* The default is the environment's BLOCKSPARSE_CPU_ALGORITHM, or else the fastest. Names: docs/internals/cpu.md. */
BS_API bs_status bs_cpu_force_algorithm(const char* name); /* for the whole process; NULL restores the default */

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSPARSE_H_ */
