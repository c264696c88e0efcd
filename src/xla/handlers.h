// The XLA custom call that runs one pass. It needs no framework: only XLA's FFI headers, which are header-only.
//
// Its operands are the source, the operand, any residual, and then the vectors in the order of bs_vector. All are in
// row-major order. Its attributes hold no address, so they mean the same in any process, unless
// channel_tables is a token (lent_tables.h):
//   channel_tables, image_tables, route_tables    strings, as in bs_convolution_spec
//   filter_size, strides, dilations, padding      arrays of i64, as in bs_window; no padding stands for "SAME"
//   pass, axes, activation, algorithm             i32, as in bs_call
//   cudnn_prefer                                  i32
//   epsilon, slope                                f64
//   workspace_byte_limit                          i64
//   vectors                                       i32, with bit n set if there is a vector n
//   allow_tf32, deterministic                     bool, unless the framework decides for the whole process
//   prepare                                       bool: whether the weights are likely to come again
#pragma once

#include <string>

#include "blocksparse_cuda.h"

struct XLA_FFI_Api;

namespace blocksparse::xla_ffi {

inline constexpr char kTarget[] = "blocksparse_convolution";

// What a framework decides for the whole process. Each is asked at every call on a GPU.
struct Framework {
  bool (*allows_tf32)();
  bool (*requires_determinism)();
  void (*warn)(bs_warning kind, const char* message);
};

// Call it once. Returns XLA's complaint, or nothing.
std::string register_handlers(const XLA_FFI_Api* api, const Framework& framework);

}  // namespace blocksparse::xla_ffi

// For a framework that registers them itself, as JAX does: the addresses of the type id and the type info of a call's
// state, and then of the handlers that instantiate and execute it.
extern "C" BS_API void bs_xla_handlers(int32_t on_gpu, void* addresses[4]);
