// A direction's work items as tiles whose vectors run along the channels, for channels-last tensors.
#pragma once

#include <memory>

#include "core/arithmetic.h"
#include "cpu/common/census.h"
#include "cpu/common/row_tiles.h"

namespace blocksparse::cpu {

// Whether a tile's feeds come in runs of so many neighbouring channels, each from a multiple of that length.
bool has_runs_of_feeds(const VectorTile& tile, int32_t length);

// Has no tiles where the map does not suit the algorithm that derives from it.
struct VectorTiling {
  int64_t vectors_of(const VectorTile& tile) const { return ceil_div(tile.channel_count, lanes); }
  int64_t weights_of(const VectorTile& tile) const { return tile.feeds * vectors_of(tile) * lanes; }

  const int32_t lanes;
  std::vector<VectorTile> tiles;
  int64_t weight_count = 0;  // for one tap

 protected:
  VectorTiling(std::shared_ptr<const RowTiling> rows, int32_t vector_lanes)
      : lanes(vector_lanes), rows_(std::move(rows)) {}

  void add(VectorTile tile);
  // Joins an item's neighbouring row tiles. Adds none unless the results of every row tile lie side by side.
  void add_wide_tiles(int32_t most_vectors);
  Census census(const char* noun) const;

 private:
  const std::shared_ptr<const RowTiling> rows_;  // tiles point into it
};

}  // namespace blocksparse::cpu
