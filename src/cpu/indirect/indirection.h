// Cuts the positions of all samples, phase by phase, into indirection buffers, and fills one in when it is needed.
#pragma once

#include "cpu/common/request.h"
#include "cpu/indirect/kernels.h"

namespace blocksparse::cpu {

class Indirection {
 public:
  // Buffers are nearly equal, and but for a phase's last a multiple of `granule` long.
  Indirection(const Request& request, int32_t granule, int32_t joined_taps);

  // With few channels, as in an RGB stem, a filter row's taps count as one: their pixels are one run of memory.
  int32_t joined_taps() const { return joined_taps_; }

  int64_t buffer_count() const { return first_buffers_.back(); }

  struct Images {
    const char *source, *zeros;
    char* result;
    int64_t source_bytes, result_bytes;  // of a pixel
    char* edges;                         // for copies of the joined pixels that reach into the padding
  };
  struct Filled {
    IndirectionBuffer buffer;
    int32_t first_tap;
    int64_t place, count;  // among the buffers of its phase
  };
  Filled fill(int64_t index, const Images& images, const char** sources, char** results) const;

 private:
  using Triple = std::array<int64_t, 3>;
  Triple lengths_of(const Phase& phase) const;
  Phase phase_of(int64_t number) const;
  void fill_row(const Phase& phase, int64_t sample, const Triple& at, int64_t count, const Images& images,
                const char** table, int64_t place) const;

  std::shared_ptr<const ImageTaps> taps_;
  int64_t batch_, granule_;
  int32_t joined_taps_;
  std::vector<int64_t> first_buffers_{0};  // of each phase, and then the end
};

}  // namespace blocksparse::cpu
