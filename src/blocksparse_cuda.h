/* The C API's CUDA calls. Every build has them; without the CUDA code, those that need a device give BS_UNAVAILABLE. */
#ifndef BLOCKSPARSE_CUDA_H_
#define BLOCKSPARSE_CUDA_H_

#include "blocksparse.h"

#ifdef __cplusplus
extern "C" {
#endif

#define BS_CURRENT_DEVICE (-1)

/* All that the choice of a kernel knows of a GPU. */
typedef struct {
  int32_t architecture; /* 90 for sm_90: the newest that both the device and this build have */
  int32_t multiprocessors;
  int32_t shared_bytes; /* the most that one block may have */
} bs_cuda_device;

typedef enum { BS_FASTEST, BS_AUTOTUNE, BS_LIMITED_WORKSPACE, BS_NO_WORKSPACE } bs_cudnn_preference;

/* A fallback is slower than the call could be. A dropped candidate has failed its check, which is a fault to report. */
typedef enum { BS_FALLBACK, BS_DROPPED_CANDIDATE } bs_warning;

typedef struct {
  void* stream;
  bs_allocator tables; /* kept as long as the plan or the prepared weights; all NULL for cudaMalloc */
  int32_t device;      /* an ordinal, or BS_CURRENT_DEVICE */
  int32_t allow_tf32;  /* whether float32 operands may be rounded to 10 bits for the tensor cores */

  /* Serves a call that has no scratch, or too little, and the tensors that candidates are checked on. It is released
   * before the call returns. All NULL for cudaMallocAsync. */
  bs_allocator scratch;
  int64_t workspace_byte_limit; /* on all the scratch of the cuDNN path; 0 leaves every block to our kernels */
  int32_t cudnn_prefer;         /* bs_cudnn_preference */
  int32_t deterministic;        /* times nothing: the cost model picks our kernel, and BS_AUTOTUNE is BS_FASTEST */
} bs_cuda_context;

/* What the kernels were compiled for, such as "sm_80 sm_90 compute_90"; empty in a build without them. */
BS_API const char* bs_cuda_architectures(void);
/* BS_UNAVAILABLE, with the cause, where there is no CUDA code, no usable driver or no device. */
BS_API bs_status bs_cuda_device_count(int32_t* count);
BS_API bs_status bs_cuda_describe_device(int32_t device, bs_cuda_device* description);

/* What became of a call's routes. The strings are valid until the thread's next call that fills a report. */
typedef struct {
  int32_t cudnn_calls;     /* 0 where our kernels ran every block */
  int64_t scratch_bytes;   /* of the cuDNN path, in all */
  int64_t workspace_bytes; /* cuDNN's own part of that */
  const char* text;        /* the engines, or why there are none */
  const char* warning;     /* the first time that a plan falls back for lack of memory or of cuDNN; else NULL */
} bs_cudnn_report;

/* Of the calling thread's last bs_run on a GPU. */
BS_API const bs_cudnn_report* bs_cudnn_last_report(void);
/* Where to look if the process has not loaded cuDNN 9, before the dynamic linker's own places. The environment's
 * BLOCKSPARSE_CUDNN_LIBRARY overrides all of them. */
BS_API bs_status bs_cudnn_suggest_library(const char* path);
/* Loads cuDNN. BS_UNAVAILABLE, with the cause, where that fails. */
BS_API bs_status bs_cudnn_version(int64_t* version);

typedef struct {
  const char* kernel; /* one of bs_cuda_kernels() */
  const char* text;   /* one line; valid until the thread's next call of bs_cuda_explain */
  double flops;       /* issued, zeros included */
  double bytes;       /* that the blocks read and write; caches serve what repeats */
} bs_cuda_choice;

/* The default is the environment's BLOCKSPARSE_CUDA_KERNEL, or else a choice for each call. A call that the forced
 * kernel cannot run gives BS_UNAVAILABLE. */
BS_API const char* bs_cuda_kernels(void);                /* separated by spaces */
BS_API bs_status bs_cuda_force_kernel(const char* name); /* for the whole process; NULL restores the default */

/* The line of the candidate that ran the calling thread's last call, which timing may have chosen over
 * the one that bs_cuda_explain gives. Valid until the thread's next call. */
BS_API const char* bs_cuda_last_choice(void);
/* A line for each candidate that the calling thread's last call checked, with three fields between tabs: the
 * candidate, its nanoseconds if it was timed, and its fault if it was dropped. Valid until the thread's next call. */
BS_API const char* bs_cuda_last_trials(void);
/* For tests that hold a kernel to an answer of their own, which a check would hide behind the plain kernel's: what is
 * chosen without timing then runs unchecked, in the whole process. */
BS_API void bs_cuda_skip_checks(int32_t is_skipping);

/* For callers that have no CUDA runtime of their own. Memory is ordered on its stream. */
BS_API bs_status bs_cuda_allocate(const bs_cuda_context* context, size_t bytes, void** memory);
BS_API bs_status bs_cuda_free(const bs_cuda_context* context, void* memory);
BS_API bs_status bs_cuda_copy(const bs_cuda_context* context, void* to, const void* from, size_t bytes); /* waits */
BS_API bs_status bs_cuda_synchronize(const bs_cuda_context* context);
/* Has the later stream's next work wait for the earlier one's so far. The host does not wait. Does nothing while the
 * context's stream is being captured: a graph cannot depend on work outside it, so whoever launches it must order it.
 */
BS_API bs_status bs_cuda_order(const bs_cuda_context* context, void* earlier_stream, void* later_stream);
BS_API bs_status bs_cuda_device_of(const void* memory, int32_t* device); /* an error for host memory */

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSPARSE_CUDA_H_ */
