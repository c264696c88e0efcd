// Takes a schedule over a batch of images: cuts it into tiles and tasks, and gathers each chunk for a kernel.
#pragma once

#include <string>

#include "core/window.h"
#include "cpu/common/parts.h"
#include "cpu/int8/packing.h"

namespace blocksparse::cpu::int8 {

using Axes = std::array<AxisGeometry, kImageAxes>;

// It costs next to nothing to make, so nothing is kept for an image size.
class Sweep {
 public:
  Sweep(const Schedule& schedule, const Kernels& kernels, const Axes& axes, int64_t batch, int32_t threads);

  size_t scratch_bytes() const { return kCacheLine + workers_ * workspace_.bytes(); }
  std::string describe() const;
  // `tile` has what the kernel needs besides the rows, the visits and the sums. `padding` is a quad.
  void run(const uint32_t* source, uint32_t padding, Tile tile, void (*kernel)(const Tile&), void* scratch,
           const bs_threads& threads) const;

 private:
  enum Section { kRows, kSums, kRuns, kGathers };

  void list_runs(int64_t first_pixel, int32_t pixels, Run* runs, Gather* gathers) const;
  void run_task(int worker, int64_t task, const uint32_t* source, uint32_t padding, Tile tile,
                void (*kernel)(const Tile&), char* workspace) const;

  const Schedule& schedule_;
  const Kernels& kernels_;
  const Axes axes_;
  int64_t image_pixels_, pixels_, source_pixels_;  // of a result's image, of its plane, and of a source's plane
  int64_t vectors_, tiles_;
  int32_t splits_, workers_;  // a task is one split of the outputs on one tile
  int32_t most_segments_;     // parts of the result's rows, in a tile
  Sections workspace_;
};

}  // namespace blocksparse::cpu::int8
