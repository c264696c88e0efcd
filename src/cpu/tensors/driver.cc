// Transposing a tensor, and applying an activation to one.
#include "blocksparse_layers.h"
#include "core/error.h"
#include "cpu/common/isa.h"
#include "cpu/common/parallel.h"
#include "cpu/common/parts.h"
#include "cpu/tensors/kernels.h"

using namespace blocksparse;
using namespace blocksparse::cpu;

namespace {

// A tile and its transpose fit the first-level cache.
constexpr int64_t kTileSide = 64, kTileElements = kTileSide * kTileSide;

}  // namespace

bs_status bs_transpose(const float* input, int64_t batch, int64_t rows, int64_t columns, float* output,
                       const bs_threads* threads) {
  return guarded([&] {
    require(batch >= 0 && rows >= 0 && columns >= 0, "the sizes must not be negative");
    const int64_t bytes = checked_product("the tensor's size in bytes", {batch, rows, columns, sizeof(float)});
    if (bytes == 0) return;
    require(input && output && threads, "the input, the output or threads is null");
    check_threads(*threads);
    const auto side = [](int64_t other) { return round_up(kTileElements / std::min(other, kTileSide), kLineFloats); };
    const int64_t height = side(columns), width = side(rows);
    const int64_t down = ceil_div(rows, height), across = ceil_div(columns, width);
    const TensorKernels& kernels = current_isa().kernels<TensorKernels>(BS_FLOAT32);
    run_tasks(threads, workers_for_bytes(*threads, bytes), batch * across * down, [&](int, int64_t task) {
      const int64_t start = task / (across * down) * rows * columns;
      const int64_t row = task % down * height, column = task / down % across * width;
      kernels.transpose({input + start + row * columns + column, output + start + column * rows + row,
                         std::min(height, rows - row), std::min(width, columns - column), columns, rows});
    });
  });
}

bs_status bs_activate(float* values, int64_t count, int32_t activation, double slope) {
  return guarded([&] {
    require(count >= 0 && (values || count == 0), "the values are null, or their count is negative");
    require_range("activation", activation, BS_LINEAR, BS_ACTIVATION_COUNT - 1);
    const Isa& isa = current_isa();
    float vectors[2 * (1 + kLineFloats)];
    const Epilogue epilogue =
        isa.kernels<CommonKernels>(BS_FLOAT32)
            .prepare_epilogue({nullptr, nullptr, nullptr, BS_FLOAT32, activation, slope}, 1, vectors);
    isa.kernels<TensorKernels>(BS_FLOAT32).activate(epilogue, values, count);
  });
}
