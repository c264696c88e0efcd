// The planner's tables for an int8 convolution (lut/quad_tables.py), validated.
#pragma once

#include <string_view>
#include <vector>

#include "core/arithmetic.h"
#include "cpu/int8/kernels.h"

namespace blocksparse::cpu::int8 {

constexpr int32_t kMostTaps = 1024;

struct Tables {
  static bool are_in(std::string_view bytes);
  explicit Tables(std::string_view bytes);

  int32_t out_channels() const { return rows.size(); }
  int32_t in_quads() const { return ceil_div(in_channels, kQuad); }
  int32_t out_quads() const { return ceil_div(out_channels(), kQuad); }

  struct Row {
    int32_t first_block, block_count;
  };
  struct Feed {
    uint16_t quad, tap;
  };

  int32_t in_channels, taps;
  std::vector<Row> rows;    // for each output
  std::vector<Feed> feeds;  // for each block. Those of one output are in the order of their quads
};

}  // namespace blocksparse::cpu::int8
