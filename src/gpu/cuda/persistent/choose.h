// The persistent kernels, for channels-last tensors of 16-bit elements from sm_80. There are many ways to cut a call
// into tiles and panels. A cost model ranks them, and the best few of each kind are offered for timing.
#pragma once

#include <cmath>
#include <map>
#include <utility>

#include "gpu/cuda/common/rates.h"
#include "gpu/cuda/persistent/launch.h"
#include "gpu/cuda/persistent/panels.h"
#include "gpu/cuda/persistent/steps.h"
#include "gpu/cuda/persistent/tiles.h"

namespace blocksparse::cuda {

std::vector<Kernel> persistent_kernels();

namespace persistent {

// Of two things that overlap, though less well the closer they are.
inline double soft_max(double a, double b) { return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b)); }

constexpr int32_t kBoxChannels[] = {64, 32, 16};

// What the candidates of both kinds have in common.
class PersistentCandidate : public Candidate {
 public:
  PersistentCandidate(const Request& asked, std::shared_ptr<const Stencil> image,
                      std::shared_ptr<const StepList> step_list, const Tile& image_tile, int32_t channels_in_box);

  int32_t pixel_bytes() const { return 2 * box_channels; }
  int32_t sectors_in_box() const { return box_channels / kSectorChannels; }

  Request request;
  std::shared_ptr<const Stencil> stencil;
  std::shared_ptr<const StepList> steps;
  Tile tile;
  int32_t box_channels, stages = 0, stage_bytes = 0;
  std::vector<int32_t> blocks_of_panels;
  Grid grid{};

 protected:
  // What copying some sectors of a tile takes of shared memory, and of each loading warp.
  struct Copying {
    double shared_cycles, warp_cycles;
  };
  Copying copying(double sectors, double pixels, double copied_pixels, int together) const;
  // Of traffic with the second-level cache. Narrow boxes use only a part of each line.
  double cache_cycles(double moved) const { return moved * kCacheByteCycles * (1 + 2.0 / box_channels); }
  // Takes up to `wanted` stages. False if fewer than `needed` fit.
  bool make_ring(int64_t bytes_in_stage, int64_t needed, int64_t wanted);
  // Returns the cycles of the whole grid.
  double share_blocks(const std::vector<double>& cycles_of_tile);
  std::string explain_with(const std::string& details) const;
};

// Keeps the cheapest few candidates on each shelf, which holds those that differ little.
class Shortlist {
 public:
  // False for cycles that are far from the best so far, which spares most candidates their full estimate.
  bool admits(double cycles, int64_t shelf);
  template <typename Own>
  void consider(const Own& candidate, int64_t shelf) {
    if (admits(candidate.cycles, shelf)) add(std::make_shared<const Own>(candidate), shelf);
  }
  Candidates all() const;

 private:
  void add(std::shared_ptr<const Candidate> candidate, int64_t shelf);

  std::map<int64_t, Candidates> shelves_;
  double least_ = INFINITY;
};

// Past it, a cut into panels is not worth estimating.
inline size_t most_panels(const Request& request) { return std::max(4 * request.device.multiprocessors, 64); }

Candidates convolve_candidates(const Request& request, const std::shared_ptr<const Stencil>& stencil);
Candidates correlate_candidates(const Request& request, const std::shared_ptr<const Stencil>& stencil);

}  // namespace persistent
}  // namespace blocksparse::cuda
