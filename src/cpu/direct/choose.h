// Chooses the bands and groups of direct convolution: a pure function of the layer, the cache's size and the threads.
#pragma once

#include <cmath>

#include "cpu/common/pass.h"
#include "cpu/direct/band.h"
#include "cpu/direct/channel_ranges.h"

namespace blocksparse::cpu {

// Another algorithm may run this one on planes that it transforms along the height. A position then stands for
// `results` rows of the image, and is multiplied at `points` points.
struct HeightTransform {
  explicit operator bool() const { return points > 1; }

  int32_t results = 1, points = 1;
};

struct BandChoice {
  std::shared_ptr<const RangeTiling> tiling;
  const Grouping* grouping;
  HeightTransform transform;
  Bands bands;
  TaskGrid tasks;  // a split is one band, or for the filter gradient a run of them
  bool has_private_weights;
};

// The filter gradient sums along this many vectors at a time, so that a tile's results stay in the first-level cache.
int64_t correlated_vectors(const CommonKernels& kernels);

// Whether a task goes through its results once, so that it can be cut into slices, and can prefetch for the next task.
inline bool is_one_sweep(const Request& request) {
  return request.call.pass != BS_UPDAT && request.image.phase_count() == 1;
}

class BandSearch {
 public:
  // `image` is the request's axes as the transform leaves them.
  BandSearch(const Request& request, ImageAxes image, HeightTransform transform = {});
  BandSearch(const BandSearch&) = delete;  // candidates point into it

  // For the best bands on kNominalThreads. None are found if the smallest needs over 2^31 elements of scratch.
  bool is_found() const { return nominal_.grouping; }
  double elapsed_cycles() const { return nominal_.cycles; }
  double total_cycles() const { return nominal_.work; }

  BandChoice choose() const;  // for the request's threads

 private:
  struct Candidate {
    std::array<const BandAxis*, 3> axes{};
    int64_t samples = 0;
    const Grouping* grouping = nullptr;
    int64_t splits = 0, slices = 1;
    int32_t workers = 0;
    bool has_private_weights = false;
    double cycles = INFINITY, work = 0;  // until the last task ends, and of all tasks together
  };

  Candidate best(int32_t threads) const;
  void consider(const std::array<const BandAxis*, 3>& axes, int64_t samples, int32_t threads, Candidate& best) const;
  double runs_in_a_channel(const std::array<const BandAxis*, 3>& axes, int64_t samples) const;
  double gradient_splits(double bands, double vectors) const;
  double plane_bytes(const BandShape& shape, const Grouping& grouping) const;
  std::pair<double, bool> weight_traffic(const BandShape& shape, const Grouping& grouping, double bands,
                                         double splits) const;
  double source_cycles(const BandShape& shape, const Grouping& grouping) const;
  double product_vectors(const BandShape& shape, double vectors) const;
  double band_cycles(const BandShape& shape, double vectors, double runs, double packing,
                     const Grouping& grouping) const;

  const Request& request_;
  const Problem& call_;
  const CommonKernels& kernels_;
  const std::shared_ptr<const RangeTiling> tiling_;
  const ImageAxes image_;
  const HeightTransform transform_;
  const double weights_, results_;  // for one tap, and channels
  std::array<std::vector<BandAxis>, 3> options_;
  double taps_ = 1, phases_ = 1, filter_weights_ = 1, weight_cycles_;
  Candidate nominal_;
};

}  // namespace blocksparse::cpu
