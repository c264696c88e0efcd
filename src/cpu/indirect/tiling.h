// The tiles of indirect convolution: diagonal ones if the whole map suits them, or else wide ones.
#pragma once

#include "cpu/common/request.h"
#include "cpu/common/vector_tiles.h"

namespace blocksparse::cpu {

struct IndirectTiling : VectorTiling {
  explicit IndirectTiling(const Request& request);

  // A last diagonal tile that would be short overlaps the one before, and computes the same values again.
  bool has_overlap() const { return is_diagonal && tiles.back().first_channel % lanes; }
  std::string describe() const;

  bool is_diagonal = false, has_dot_products = false;
  int32_t run = 0;             // the length, if the forward pass and the input gradient can take RunKernels
  int32_t fold = 1;            // of the wide tiles in the forward pass and the input gradient
  std::vector<int32_t> pairs;  // the (input, output) pair behind each weight of the diagonal tiles

 private:
  bool add_diagonal_tiles(const ChannelGrid& grid);
};

}  // namespace blocksparse::cpu
