// Finds the pointers among a kernel's arguments. On the host, one to host memory would otherwise work.
#pragma once

#include <type_traits>
#include <vector>

#include "gpu/cuda/common/comparison.h"
#include "gpu/cuda/common/spreading.h"
#include "gpu/cuda/depthwise/kernels.h"
#include "gpu/cuda/mma/kernels.h"
#include "gpu/cuda/persistent/arguments.h"
#include "gpu/cudnn/copies.h"

namespace shim {

using Pointers = std::vector<const void*>;

template <typename T>
void find_pointers(Pointers& found, const T& value) {
  using namespace blocksparse::cuda;
  const auto within = [&](const auto&... members) { (find_pointers(found, members), ...); };
  if constexpr (std::is_pointer_v<T>) {
    if (value) found.push_back(value);
  } else if constexpr (std::is_same_v<T, Image>) {
    within(value.runs, value.phases[0], value.phases[1], value.phases[2], value.tiles);
  } else if constexpr (std::is_same_v<T, Tensor>) {
    within(value.data);
  } else if constexpr (std::is_same_v<T, bs_epilogue>) {
    within(value.scale, value.bias, value.residual);
  } else if constexpr (std::is_same_v<T, Convolution>) {
    within(value.image, value.source, value.result, value.residual, value.epilogue);
  } else if constexpr (std::is_same_v<T, Correlation>) {
    within(value.image, value.source, value.result, value.partial_sums);
  } else if constexpr (std::is_same_v<T, persistent::BoxedImage>) {
    within(value.data, value.pixels);
  } else if constexpr (std::is_same_v<T, persistent::Walk>) {
    within(value.assignments, value.box_channels, value.sources, value.ring.stall_flag);
  } else if constexpr (std::is_same_v<T, persistent::Convolution>) {
    within(value.walk, value.tasks, value.steps, value.columns, value.packed, value.result);
  } else if constexpr (std::is_same_v<T, persistent::Correlation>) {
    within(value.walk, value.gradients, value.jobs, value.columns, value.partial_sums);
  } else if constexpr (std::is_same_v<T, persistent::Fragments>) {
    within(value.fragments, value.pairs);
  } else if constexpr (std::is_same_v<T, depthwise::Convolution>) {
    within(value.phases, value.stacks, value.source, value.weights, value.result);
  } else if constexpr (std::is_same_v<T, depthwise::Correlation>) {
    within(value.stacks, value.source, value.gradient, value.partial_sums, value.pairs);
  } else if constexpr (std::is_same_v<T, Comparison>) {
    within(value.got, value.want, value.allowed, value.findings);
  } else if constexpr (std::is_same_v<T, Spreading>) {
    within(value.first_pairs, value.next_pairs);
  } else if constexpr (std::is_same_v<T, Combination>) {
    within(value.result, value.scratch, value.first_terms, value.terms, value.epilogue);
  } else if constexpr (std::is_same_v<T, blocksparse::Table<WeightMove>>) {
    within(value.rows);
  } else if constexpr (std::is_same_v<T, TiledBsr>) {
    within(value.channels, value.sources, value.results, value.row_tiles, value.first_blocks, value.pairs);
  } else if constexpr (std::is_same_v<T, blocksparse::ChannelGrid>) {
    within(value.blocks.rows, value.channels.rows, value.items.rows, value.results.rows, value.links.rows,
           value.places.rows);
  }
}

}  // namespace shim
