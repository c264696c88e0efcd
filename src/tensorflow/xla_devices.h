// The devices that XLA's kernels are registered for. Its own registry turns its entries into kernels only once, which
// may have been before this library was loaded, so ours go straight into TensorFlow's.
#pragma once

namespace blocksparse {

inline constexpr char kCpuJit[] = "XLA_CPU_JIT", kGpuJit[] = "XLA_GPU_JIT";

}  // namespace blocksparse
