// Pooling of channels-last images. A task is a row of outputs, or some of its channels where rows are few.
#include "blocksparse_layers.h"
#include "core/error.h"
#include "cpu/common/isa.h"
#include "cpu/common/parallel.h"
#include "cpu/common/parts.h"
#include "cpu/pooling/kernels.h"

namespace blocksparse::cpu {
namespace {

constexpr int64_t kTaskChannels = 64;

void check(const bs_pooling& pooling) {
  require_range("the kind of pooling", pooling.kind, BS_MAXIMUM, BS_AVERAGE_WITH_PADDING);
  require(pooling.batch >= 0 && pooling.channels >= 0, "the batch and the channels must not be negative");
  const bs_window& window = pooling.window;
  require(!window.same_padding, "pooling needs its padding in numbers");
  for (int axis = 0; axis < 3; ++axis) {
    require_range("an input size", pooling.input_size[axis], 1, kMaxIndex);
    require_range("an output size", pooling.output_size[axis], 0, kMaxIndex);
    require_range("a window's size", window.filter_size[axis], 1, kMaxIndex);
    require_range("a stride", window.strides[axis], 1, kMaxIndex);
    require_range("a dilation", window.dilations[axis], 1, kMaxIndex);
    for (const int64_t padding : window.padding[axis]) require_range("a padding", padding, -kMaxIndex, kMaxIndex);
  }
  check_threads(pooling.threads);
}

int64_t bytes_of(const bs_pooling& pooling, const int64_t size[3]) {
  return checked_product("the images' size in bytes",
                         {size[0], size[1], size[2], pooling.channels, sizeof(float), pooling.batch});
}

std::vector<PoolSpan> spans_along(const bs_pooling& pooling, int axis, int64_t pixel_step) {
  const bs_window& window = pooling.window;
  const int64_t size = pooling.input_size[axis], dilation = window.dilations[axis];
  const auto [before, after] = window.padding[axis];
  std::vector<PoolSpan> spans(pooling.output_size[axis]);
  int64_t start = -before;
  for (PoolSpan& span : spans) {
    const auto taps_below = [&](int64_t end) {
      return std::clamp<int64_t>(ceil_div(end - start, dilation), 0, window.filter_size[axis]);
    };
    span.taps = taps_below(size) - taps_below(0);
    span.first = span.taps ? (start + taps_below(0) * dilation) * pixel_step : 0;
    span.counted = pooling.kind == BS_AVERAGE_WITH_PADDING ? taps_below(size + after) : span.taps;
    start += window.strides[axis];
  }
  return spans;
}

void pool(const bs_pooling& pooling) {
  const int64_t input_bytes = bytes_of(pooling, pooling.input_size);
  if (bytes_of(pooling, pooling.output_size) == 0) return;
  require(pooling.input && pooling.output, "the input or the output is null");

  PoolRow common{};
  std::vector<PoolSpan> spans[3];
  int64_t step = pooling.channels;
  for (int axis = 2; axis >= 0; step *= pooling.input_size[axis--]) {
    spans[axis] = spans_along(pooling, axis, step);
    common.tap_steps[axis] = std::min(pooling.window.dilations[axis], pooling.input_size[axis]) * step;
  }
  const auto [depth, height, width] = pooling.output_size;
  common.output_step = pooling.channels;
  common.columns = {spans[2].data(), width};

  const PoolingKernels& kernels = current_isa().kernels<PoolingKernels>(BS_FLOAT32);
  const int workers = workers_for_bytes(pooling.threads, input_bytes);
  const int64_t rows = pooling.batch * depth * height;
  const int64_t task_channels = round_up(ceil_div(pooling.channels, ceil_div(workers, rows)), kTaskChannels);
  const int64_t parts = ceil_div(pooling.channels, task_channels);
  run_tasks(&pooling.threads, workers, rows * parts, [&](int, int64_t task) {
    const int64_t index = task / parts, channel = task % parts * task_channels;
    PoolRow row = common;
    row.image = pooling.input + index / (depth * height) * step + channel;
    row.output = pooling.output + index * width * pooling.channels + channel;
    row.channels = std::min(task_channels, pooling.channels - channel);
    row.depth = spans[0][index / height % depth];
    row.height = spans[1][index % height];
    (pooling.kind == BS_MAXIMUM ? kernels.maximum : kernels.average)(row);
  });
}

}  // namespace
}  // namespace blocksparse::cpu

using namespace blocksparse;

bs_status bs_pool(const bs_pooling* pooling) {
  return guarded([&] {
    require(pooling, "the pooling is null");
    cpu::check(*pooling);
    cpu::pool(*pooling);
  });
}
