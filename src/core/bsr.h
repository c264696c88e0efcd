// One direction of a channel map as a block-sparse-row (BSR) matrix of 8x8 blocks: results are its rows, and sources
// its columns. This is the form that the tensor cores take. Only blocks that hold a weight are listed.
// lut/bsr_tables.py builds it. Its tables are validated when it is first asked for, which the CPU never does.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/tables.h"

namespace blocksparse {

struct ChannelPlan;

// Channels fill the block rows and columns as they lie in the tensor, which allows 16-byte copies. Or they are sorted
// by the map's blocks that they are in, which fills the blocks of a scattered map but must gather channels one by one.
enum class ChannelOrder { kNatural, kSorted };

class BsrMatrix {
 public:
  static constexpr int kEdge = 8, kBlockEntries = kEdge * kEdge;

  // Cached on the plan, which must outlive it.
  static std::shared_ptr<const BsrMatrix> of(const ChannelPlan& plan, bool forward, ChannelOrder order);
  BsrMatrix(const ChannelPlan& plan, bool forward, ChannelOrder order);

  int32_t row_count() const { return row_channels.size() / kEdge; }
  int32_t column_count() const { return column_channels.size() / kEdge; }
  int64_t block_count() const { return columns.size(); }
  Table<int32_t> columns_of(int32_t row) const {
    return {columns.data() + row_starts[row], row_starts[row + 1] - row_starts[row]};
  }

  // [block][source][result]: the pair in the filter, or -1. Not kept, since it is 64 times as large as the rest.
  std::vector<int32_t> pairs() const;

  // Eight for each block row or block column, -1 standing for none. Every result channel is in one row.
  std::vector<int32_t> row_channels, column_channels;
  // A bit for each channel of the column that the map connects. The others may hold NaNs, which must reach no result.
  std::vector<uint8_t> column_masks;
  std::vector<int32_t> row_starts;  // each row's first block, and then the end
  // Of each block, ascending within a row. Where the map's blocks hold the same pair, the column comes again, so that
  // a kernel need not add weights before it multiplies them.
  std::vector<int32_t> columns;
  // Of each row. Neighbouring rows with the same columns form a group, and groups should run in order of their numbers.
  std::vector<int32_t> row_groups;

 private:
  template <typename Visit>
  void for_each_need(Visit visit) const;
  void read_rows(const ChannelPlan& plan, const std::string& name, int number);
  void derive_rows();
  void add_row(Table<int32_t> list);

  const ChannelGrid& grid_;
};

}  // namespace blocksparse
