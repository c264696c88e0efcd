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

/* Device memory for a plan's tables, which stay until the plan is destroyed. `allocate` gives memory aligned to 16
 * bytes, or NULL. `release` may come while kernels that read the memory are still queued on the stream. */
typedef struct {
  void* pool;
  void* (*allocate)(void* pool, size_t bytes);
  void (*release)(void* pool, void* memory);
} bs_allocator;

typedef struct {
  void* stream;
  bs_allocator tables; /* all NULL for cudaMalloc */
  int32_t device;      /* an ordinal, or BS_CURRENT_DEVICE */
  int32_t allow_tf32;  /* whether float32 operands may be rounded to 10 bits for the tensor cores */
} bs_cuda_context;

/* What the kernels were compiled for, such as "sm_80 sm_90 compute_90"; empty in a build without them. */
BS_API const char* bs_cuda_architectures(void);
/* BS_UNAVAILABLE, with the cause, where there is no CUDA code, no usable driver or no device. */
BS_API bs_status bs_cuda_device_count(int32_t* count);
BS_API bs_status bs_cuda_describe_device(int32_t device, bs_cuda_device* description);

BS_API bs_status bs_cuda_scratch_bytes(const bs_plan* plan, const bs_call* call, const bs_cuda_context* context,
                                       size_t* bytes);
/* Queues a pass on the stream. The first call that needs a table uploads it and waits for the stream; later calls
 * neither copy nor wait. Results repeat bit for bit on one kind of device. */
BS_API bs_status bs_cuda_run(const bs_plan* plan, const bs_call* call, const bs_tensors* tensors,
                             const bs_cuda_context* context);

typedef struct {
  const char* kernel; /* one of bs_cuda_kernels() */
  const char* text;   /* one line; valid until the thread's next call of bs_cuda_explain */
  double flops;       /* issued, zeros included */
  double bytes;       /* that the blocks read and write; caches serve what repeats */
} bs_cuda_choice;

/* The kernel that a call gets on the described device. Needs no device, driver or CUDA code. */
BS_API bs_status bs_cuda_explain(const bs_plan* plan, const bs_call* call, const bs_cuda_device* device,
                                 int32_t allow_tf32, bs_cuda_choice* choice);

/* The default is the environment's BLOCKSPARSE_CUDA_KERNEL, or else a choice for each call. A call that the forced
 * kernel cannot run gives BS_UNAVAILABLE. */
BS_API const char* bs_cuda_kernels(void);                /* separated by spaces */
BS_API bs_status bs_cuda_force_kernel(const char* name); /* for the whole process; NULL restores the default */

/* For callers that have no CUDA runtime of their own. Memory is ordered on its stream. */
BS_API bs_status bs_cuda_allocate(const bs_cuda_context* context, size_t bytes, void** memory);
BS_API bs_status bs_cuda_free(const bs_cuda_context* context, void* memory);
BS_API bs_status bs_cuda_copy(const bs_cuda_context* context, void* to, const void* from, size_t bytes); /* waits */
BS_API bs_status bs_cuda_synchronize(const bs_cuda_context* context);
BS_API bs_status bs_cuda_device_of(const void* memory, int32_t* device); /* an error for host memory */

#ifdef __cplusplus
}
#endif

#endif /* BLOCKSPARSE_CUDA_H_ */
