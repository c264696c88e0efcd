// The calls of blocksparse_int8.h.
#include "blocksparse_int8.h"
#include "cpu/common/parallel.h"
#include "cpu/int8/choice.h"
#include "cpu/int8/images.h"
#include "cpu/int8/sweep.h"

using namespace blocksparse;
using namespace blocksparse::cpu;
using namespace blocksparse::cpu::int8;

namespace {

constexpr int64_t kPixelsInTask = 1 << 14;

// Calls convert(the first channel's offset, the pitch, how many channels there are, the first quad's offset, a count).
template <typename Convert>
void for_each_piece(const bs_tensor* images, const bs_tensor* quads, const bs_threads* threads, Convert convert) {
  require(images && quads && threads, "images, quads or threads is null");
  check_threads(*threads);
  const QuadImages shape("the quads", *quads);
  const int64_t channels = images->shape[1], pixels = shape.size[0] * shape.size[1] * shape.size[2];
  bs_tensor wanted{
      true, images->dtype == BS_INT8 ? BS_INT8 : BS_UINT8, shape.rank + 2, false, {shape.batch, channels}, {}, nullptr};
  std::copy_n(quads->shape + 2, shape.rank, wanted.shape + 2);
  require_like("the images", *images, wanted);
  require(channels >= 0 && ceil_div(channels, kQuad) == shape.quads, channels, " channels do not make ", shape.quads,
          " quads");
  require_data("the images", *images, 1), require_data("the quads", *quads, kQuad);
  require(!overlap(*images, *quads), "the images must not overlap the quads");

  const int64_t total = shape.quads * shape.batch * pixels, tasks = ceil_div(total, kPixelsInTask);
  const int workers = std::clamp<int64_t>(std::min<int64_t>(tasks, threads->count), 1, kMostThreads);
  run_tasks(workers > 1 ? threads : nullptr, workers, tasks, [&](int, int64_t task) {
    const int64_t end = std::min(total, (task + 1) * kPixelsInTask);
    for (int64_t at = task * kPixelsInTask, count; at < end; at += count) {
      const int64_t place = at % pixels, sample = at / pixels % shape.batch,
                    channel = at / pixels / shape.batch * kQuad;
      count = std::min(end - at, pixels - place);
      convert((sample * channels + channel) * pixels + place, pixels, std::min<int64_t>(kQuad, channels - channel), at,
              count);
    }
  });
}

uint32_t flip_of(const bs_tensor* images) { return images->dtype == BS_INT8 ? 128 : 0; }

}  // namespace

bs_status bs_int8_to_quads(const bs_tensor* images, const bs_tensor* quads, const bs_threads* threads) {
  return guarded([&] {
    const Kernels& kernels = current_kernels();
    for_each_piece(images, quads, threads,
                   [&](int64_t first, int64_t pitch, int32_t present, int64_t at, int64_t count) {
                     kernels.interleave(static_cast<const uint8_t*>(images->data) + first, pitch, present,
                                        flip_of(images), static_cast<uint32_t*>(quads->data) + at, count);
                   });
  });
}

bs_status bs_int8_from_quads(const bs_tensor* quads, const bs_tensor* images, const bs_threads* threads) {
  return guarded([&] {
    const Kernels& kernels = current_kernels();
    for_each_piece(images, quads, threads,
                   [&](int64_t first, int64_t pitch, int32_t present, int64_t at, int64_t count) {
                     kernels.deinterleave(static_cast<const uint32_t*>(quads->data) + at, flip_of(images),
                                          static_cast<uint8_t*>(images->data) + first, pitch, present, count);
                   });
  });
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

const char* bs_int8_available_isas() { return available_names().c_str(); }

bs_status bs_int8_force_isa(const char* name) {
  return guarded([&] { force_kernels(name); });
}
