// The address tables of the in-place kernels.
#pragma once

#include "cpu/band.h"

namespace blocksparse::cpu {

// A short last tile of taps reads this far past the live ones.
constexpr int kSpareTaps = 8;

// Cuts the positions of all samples into chunks, phase by phase.
class Positions {
 public:
  Positions(const ImageGrid& image, int64_t batch);

  int64_t chunk_count() const { return first_chunks_.back(); }
  Taps taps() const { return order_.taps(); }

  // How many chunks of its phase come before this one, and how many there are.
  std::pair<int64_t, int64_t> place_in_phase(int64_t chunk) const;

  struct Rows {
    char* start;
    int64_t bytes;  // of a position
    char* spare;
  };
  // Fills the tables, and returns the chunk and the first of its taps.
  std::pair<Chunk, int32_t> map(int64_t chunk, const Rows& source, const Rows& result, const char** sources,
                                char** results) const;

 private:
  using Triple = std::array<int64_t, 3>;
  int64_t phase_number(int64_t chunk) const;
  Triple lengths_of(const std::array<int32_t, 3>& phase) const;
  std::array<int32_t, 3> phase_of(int64_t number) const;
  void map_row(const std::array<int32_t, 3>& phase, int64_t sample, const Triple& at, int64_t count, const Rows& source,
               const char** sources) const;

  const Bands order_;  // of the taps
  const int64_t batch_;
  std::vector<int64_t> first_chunks_{0};  // of each phase, and then the end
};

}  // namespace blocksparse::cpu
