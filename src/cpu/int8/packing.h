// A layer's blocks in the order in which one instruction set's kernels go through them.
#pragma once

#include "cpu/int8/tables.h"

namespace blocksparse::cpu::int8 {

// The chunks of a layer, and which outputs visit each.
struct Schedule {
  // With a visit for each quad, to its own rows alone.
  Schedule(int32_t quads, int32_t taps);

  int32_t chunk_count() const { return first_visits.size() - 1; }

  int32_t in_quads, out_quads, taps, chunk_quads;
  bool is_by_quad = true;
  bool has_partial_sums = false;
  bool shares_rows = false;           // see Kernels::share_rows
  std::vector<Visit> visits;          // chunk after chunk, in the order of their quads
  std::vector<int64_t> first_visits;  // of each chunk, and then their number
};

struct Packing : Schedule {
  Packing(const Tables& tables, const int8_t* blocks, const Kernels& kernels);

  std::vector<uint32_t> weights;
  std::vector<uint16_t> offsets;
  std::vector<int32_t> totals;   // of each output's weights
  std::vector<uint32_t> starts;  // of each output's sum, which make up for its centred groups
};

}  // namespace blocksparse::cpu::int8
