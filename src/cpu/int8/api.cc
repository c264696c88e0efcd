// The calls of blocksparse_int8.h.
#include <cstring>

#include "blocksparse_int8.h"
#include "cpu/common/parallel.h"
#include "cpu/int8/choice.h"
#include "cpu/int8/images.h"
#include "cpu/int8/sweep.h"

using namespace blocksparse;
using namespace blocksparse::cpu;
using namespace blocksparse::cpu::int8;

namespace {

constexpr int64_t kQuadsInTask = 1 << 14;
constexpr int64_t kPixelsInLine = kCacheLine / kQuad;

// Copies images into quads, or back.
template <bool kToQuads>
class Conversion {
 public:
  Conversion(const bs_tensor* images, int32_t axes, const bs_tensor* quads, const bs_threads* threads) {
    require(images && quads && threads, "images, quads or threads is null");
    require(axes == BS_CHANNELS_FIRST || axes == BS_CHANNELS_LAST, "the images must be channels first or last");
    check_threads(*threads);
    const QuadImages shape("the quads", *quads);
    const bool is_last = axes == BS_CHANNELS_LAST;
    bs_tensor wanted{true, images->dtype == BS_INT8 ? BS_INT8 : BS_UINT8, shape.rank + 2, false, {shape.batch}, {}, {}};
    std::copy_n(quads->shape + 2, shape.rank, wanted.shape + (is_last ? 1 : 2));
    const int channel_axis = is_last ? shape.rank + 1 : 1;
    channels_ = wanted.shape[channel_axis] = images->shape[channel_axis];
    require_like("the images", *images, wanted);
    require(channels_ >= 0 && ceil_div(channels_, kQuad) == shape.quads, channels_, " channels do not make ",
            shape.quads, " quads");
    require_data("the images", *images, 1), require_data("the quads", *quads, kQuad);
    require(!overlap(*images, *quads), "the images must not overlap the quads");
    images_ = static_cast<uint8_t*>(images->data), quads_ = static_cast<uint32_t*>(quads->data);
    batch_ = shape.batch, pixels_ = shape.size[0] * shape.size[1] * shape.size[2];
    flip_ = images->dtype == BS_INT8 ? 128 : 0;

    const int64_t tasks = ceil_div(shape.quads * batch_ * pixels_, kQuadsInTask);
    const int64_t parts = is_last ? ceil_div(batch_ * pixels_, kPixelsInLine) : shape.quads * batch_ * pixels_;
    const int workers = std::clamp<int64_t>(std::min<int64_t>(tasks, threads->count), 1, kMostThreads);
    run_tasks(workers > 1 ? threads : nullptr, workers, tasks, [&](int, int64_t task) {
      const int64_t first = part_start(parts, tasks, task), end = part_start(parts, tasks, task + 1);
      is_last ? transpose(first, end) : interleave(first, end);
    });
  }

 private:
  // Some of the quads, in their own order.
  void interleave(int64_t first, int64_t end) const {
    for (int64_t at = first, count; at < end; at += count) {
      const int64_t place = at % pixels_, sample = at / pixels_ % batch_, channel = at / pixels_ / batch_ * kQuad;
      const int32_t present = std::min<int64_t>(kQuad, channels_ - channel);
      uint8_t* planes = images_ + (sample * channels_ + channel) * pixels_ + place;
      count = std::min(end - at, pixels_ - place);
      kToQuads ? kernels_.interleave(planes, pixels_, present, flip_, quads_ + at, count)
               : kernels_.deinterleave(quads_ + at, flip_, planes, pixels_, present, count);
    }
  }

  // All the channels of some pixels, a cache line of each plane at a time.
  void transpose(int64_t first_line, int64_t end_line) const {
    const int64_t plane = batch_ * pixels_, channels = channels_;
    const uint32_t flip = flip_ * 0x01010101u;
    const auto move = [&](int64_t line, int64_t channel, auto bytes) {
      const int64_t first = line * kPixelsInLine, count = std::min(kPixelsInLine, plane - first);
      uint32_t* quad = quads_ + channel / kQuad * plane + first;
      uint8_t* pixel = images_ + first * channels + channel;
      for (int64_t i = 0; i < count; ++i, pixel += channels) {
        uint32_t word = kToQuads ? 0 : quad[i] ^ flip;
        kToQuads ? std::memcpy(&word, pixel, bytes) : std::memcpy(pixel, &word, bytes);
        if (kToQuads) quad[i] = word ^ flip;
      }
    };
    for (int64_t line = first_line; line < end_line; ++line) {
      int64_t channel = 0;
      for (; channel + kQuad <= channels; channel += kQuad) move(line, channel, std::integral_constant<int, kQuad>());
      if (channel < channels) move(line, channel, channels - channel);
    }
  }

  const Kernels& kernels_ = current_kernels();
  uint8_t* images_;
  uint32_t* quads_;
  int64_t batch_, channels_, pixels_;
  uint32_t flip_;
};

}  // namespace

bs_status bs_int8_to_quads(const bs_tensor* images, int32_t axes, const bs_tensor* quads, const bs_threads* threads) {
  return guarded([&] { Conversion<true>(images, axes, quads, threads); });
}

bs_status bs_int8_from_quads(const bs_tensor* quads, const bs_tensor* images, int32_t axes, const bs_threads* threads) {
  return guarded([&] { Conversion<false>(images, axes, quads, threads); });
}

bs_status bs_int8_max_pool(const bs_window* given, const bs_tensor* source, bs_tensor* result,
                           const bs_threads* threads) {
  return guarded([&] {
    require(given && source && result && threads, "window, source, result or threads is null");
    check_threads(*threads);
    const Window window(*given);
    const QuadImages images("the input", *source);
    require_range("the taps of an int8 pool", window.taps(), 1, kMostTaps);
    require_range("the quads of an int8 pool", images.quads, 1, 1 << 16);
    const bs_tensor wanted = images.after(window, images.quads);
    if (!result->data) {
      *result = wanted;
      return;
    }
    require_like("the result", *result, wanted);
    require_data("the input", *source, kQuad), require_data("the result", *result, kQuad);
    require(!overlap(*source, *result), "the result must not overlap the input");
    const Kernels& kernels = current_kernels();
    const Schedule schedule(images.quads, window.taps());
    const Sweep sweep(schedule, kernels, window.axes(images.size), images.batch, threads->count);
    const std::unique_ptr<char[]> scratch(new char[sweep.scratch_bytes()]);
    Tile tile{};
    tile.result = static_cast<uint32_t*>(result->data);
    sweep.run(static_cast<const uint32_t*>(source->data), 0, tile, kernels.take_largest, scratch.get(), *threads);
  });
}

bs_status bs_int8_look_up(const uint8_t* table, const bs_tensor* source, const bs_tensor* result,
                          const bs_threads* threads) {
  return guarded([&] {
    require(table && source && result && threads, "table, source, result or threads is null");
    check_threads(*threads);
    const QuadImages images("the input", *source);
    require_like("the result", *result, *source);
    require_data("the input", *source, kQuad), require_data("the result", *result, kQuad);
    require(source->data == result->data || !overlap(*source, *result),
            "the result must not overlap the input in part");
    const Kernels& kernels = current_kernels();
    const int workers = workers_for_bytes(*threads, element_count(*source));
    // Each thread takes the pixels that it has in a convolution.
    const int64_t pixels = images.batch * images.size[0] * images.size[1] * images.size[2];
    run_tasks(workers > 1 ? threads : nullptr, workers, workers, [&](int, int64_t task) {
      const int64_t first = part_start(pixels, workers, task), count = part_start(pixels, workers, task + 1) - first;
      for (int64_t at = kQuad * first, quad = 0; quad < images.quads; ++quad, at += kQuad * pixels) {
        kernels.look_up(table, static_cast<const uint8_t*>(source->data) + at, static_cast<uint8_t*>(result->data) + at,
                        kQuad * count);
      }
    });
  });
}

const char* bs_int8_available_isas() { return available_names().c_str(); }

bs_status bs_int8_force_isa(const char* name) {
  return guarded([&] { force_kernels(name); });
}
