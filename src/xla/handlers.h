// The XLA custom call that runs one pass. It needs no framework: only XLA's FFI headers, which are header-only.
//
// Its operands are the source, the operand, any residual, and then the vectors in the order of bs_vector. All are in
// row-major order. Its attributes hold no address, so they mean the same in any process:
//   channel_tables, image_tables, route_tables    strings, as in bs_convolution_spec
//   filter_size, strides, dilations, padding      arrays of i64, as in bs_window; no padding stands for "SAME"
//   pass, axes, activation, cudnn_prefer          i32, as in bs_call
//   epsilon, slope                                f64
//   workspace_byte_limit                          i64
//   vectors                                       i32, with bit n set if there is a vector n
//   prepare                                       bool: whether the weights are likely to come again
#pragma once

#include <string>

struct XLA_FFI_Api;

namespace blocksparse::xla_ffi {

inline constexpr char kTarget[] = "blocksparse_convolution";

// What a framework decides for the whole process. Each is asked at every call on a GPU.
struct Framework {
  bool (*allows_tf32)();
  bool (*requires_determinism)();
  void (*warn)(const char* message);
};

// Call it once. Returns XLA's complaint, or nothing.
std::string register_handlers(const XLA_FFI_Api* api, const Framework& framework);

}  // namespace blocksparse::xla_ffi
