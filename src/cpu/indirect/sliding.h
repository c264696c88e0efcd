// A depthwise tile has one product for each load, so a table of addresses would cost as much as the arithmetic. Where a
// filter row's taps are neighbours, the tile slides along each row of results instead, and loads each source once.
#pragma once

#include "cpu/common/pass.h"
#include "cpu/indirect/kernels.h"
#include "cpu/indirect/tiling.h"

namespace blocksparse::cpu {

class Sliding {
 public:
  Sliding(const Request& request, const IndirectTiling& tiling);

  explicit operator bool() const { return kernel_; }
  // One of `splits` equal parts of the results. `rows` has room for a FilterRow for each live tap.
  void run(const Task& task, int64_t splits, Table<VectorTile> tiles, FilterRow* rows) const;

 private:
  std::shared_ptr<const ImageTaps> taps_;
  int64_t batch_, channels_;
  void (*kernel_)(const SlidingRow&) = nullptr;
};

}  // namespace blocksparse::cpu
