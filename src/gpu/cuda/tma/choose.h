// The kernels on the copy engine of sm_90 (TMA), for channels-last tensors of 16-bit elements. There are many ways to
// cut a call into tiles and panels. A cost model ranks them, and the best few of each kind are offered for timing.
#pragma once

#include <cmath>
#include <map>
#include <utility>

#include "gpu/cuda/common/candidate.h"
#include "gpu/cuda/common/memory.h"
#include "gpu/cuda/tma/steps.h"

namespace blocksparse::cuda {

std::vector<Kernel> tma_kernels();

namespace tma {

// Cycles of one multiprocessor of an H100.
constexpr double kMmaCycles = 1.6;              // one mma.sync, with all four tensor cores at work
constexpr double kMatrixLoadCycles = 4;         // 512 bytes from shared memory
constexpr double kCacheByteCycles = 1.0 / 28;   // from the second-level cache
constexpr double kMemoryByteCycles = 1.0 / 12;  // from memory, with all multiprocessors at work
constexpr double kLaunchCycles = 4000;

// Of two things that overlap, though less well the closer they are.
inline double soft_max(double a, double b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

constexpr int32_t kBoxChannels[] = {64, 32, 16};

// What the candidates of both kinds have in common.
class TmaCandidate : public Candidate {
 public:
  TmaCandidate(const Request& asked, std::shared_ptr<const Stencil> image, std::shared_ptr<const StepList> step_list,
               const Tile& image_tile, int32_t channels_in_box);

  int32_t pixel_bytes() const { return 2 * box_channels; }
  Ring ring() const { return {stages, stage_bytes, uint32_t(pixel_bytes() - 16)}; }

  Request request;
  std::shared_ptr<const Stencil> stencil;
  std::shared_ptr<const StepList> steps;
  Tile tile;
  int32_t box_channels, panels = 0, stages = 0, stage_bytes = 0;
  Grid grid{};

 protected:
  // Takes up to `wanted` stages. False if fewer than `needed` fit.
  bool make_ring(int64_t bytes_in_stage, int64_t needed, int64_t wanted);
  // What each tensor's one trip through memory takes.
  double memory_cycles() const;
  std::string explain_with(const std::string& details) const;
};

// A list of fragments on the device.
class DeviceFragments {
 public:
  DeviceFragments(const TmaCandidate& candidate, const bs_cuda_context& context, const std::vector<Fragment>& list);

  const Fragments& table() const { return table_; }

 private:
  Upload fragments_;
  std::shared_ptr<const Upload> pairs_;
  Fragments table_;
};

// Keeps the cheapest few candidates of each kind.
class Shortlist {
 public:
  template <typename Own>
  void consider(const Own& candidate, int64_t kind) {
    if (admits(candidate.cycles, kind)) add(std::make_shared<const Own>(candidate), kind);
  }
  Candidates all() const;

 private:
  bool admits(double cycles, int64_t kind);
  void add(std::shared_ptr<const Candidate> candidate, int64_t kind);

  std::map<int64_t, Candidates> by_kind_;
};

// Pads lists to one length with `end`, which also follows the longest, so that a kernel finds each without a table.
template <typename Row>
std::vector<Row> side_by_side(const std::vector<std::vector<Row>>& lists, const Row& end, int32_t& pitch) {
  pitch = 1;
  for (const auto& list : lists) pitch = std::max<int32_t>(pitch, list.size() + 1);
  std::vector<Row> rows(lists.size() * pitch, end);
  for (size_t index = 0; index < lists.size(); ++index) {
    std::copy(lists[index].begin(), lists[index].end(), rows.begin() + index * pitch);
  }
  return rows;
}

Candidates convolve_candidates(const Request& request, const std::shared_ptr<const Stencil>& stencil);
Candidates correlate_candidates(const Request& request, const std::shared_ptr<const Stencil>& stencil);

}  // namespace tma
}  // namespace blocksparse::cuda
