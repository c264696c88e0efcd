// Where a thread's column lies, and its way down a tensor.
#pragma once

#include "gpu/cuda/common/elements.cuh"
#include "gpu/cuda/depthwise/kernels.h"

namespace blocksparse::cuda::depthwise {

// A thread's place in its block.
template <int kChannels>
struct Seat {
  BS_DEVICE Seat(const Columns& columns, int32_t slab) : column(threadIdx.x) {
    channel = (slab * columns.by_slab_packets.divisor + peel(column, columns.by_slab_packets)) * kChannels;
    is_taken = channel < columns.channels && column < columns.block_columns;
    if (!is_taken) channel = 0;
  }

  int32_t column, channel;
  bool is_taken;
};

// The top of a column in one tensor.
struct Top {
  BS_DEVICE Top(const Columns& columns, const TensorAxis (&axes)[kAxes], int32_t column, int32_t channel)
      : offset(channel) {
    BS_UNROLL for (int axis = kAxes - 1; axis >= 0; --axis) {
      int32_t position = axis > 0 ? peel(column, columns.by_count[axis]) : column;
      if (axis == kRowAxis) {
        position += columns.by_row_spacing.divide(position) * columns.by_row_spacing.divisor * (kRows - 1);
      }
      at[axis] = position * axes[axis].step;
      offset += at[axis] * axes[axis].stride;
    }
  }

  int32_t at[kAxes];
  int64_t offset;
};

// The rows of a column that a stack or a phase has shifted.
class Rows {
 public:
  template <typename Shifted>
  BS_DEVICE Rows(const Columns& columns, const TensorAxis (&axes)[kAxes], const Top& top, const Shifted& by,
                 bool is_wanted)
      : row_(top.at[kRowAxis] + by.shifts[kRowAxis]),
        step_(columns.by_row_spacing.divisor * axes[kRowAxis].step),
        offset_(top.offset + by.offset),
        stride_(step_ * axes[kRowAxis].stride) {
    BS_UNROLL for (int axis = 1; axis < kAxes; ++axis) {
      if (axis != kRowAxis) is_wanted &= uint32_t(top.at[axis] + by.shifts[axis]) < uint32_t(axes[axis].size);
    }
    size_ = is_wanted ? axes[kRowAxis].size : 0;
  }

  // With zeros outside the image.
  template <typename Element, int kChannels, int kCount>
  BS_DEVICE void load(const void* tensor, Packet<Element, kChannels> (&packets)[kCount]) const {
    uintptr_t address = reinterpret_cast<uintptr_t>(tensor) + offset_ * sizeof(Element);
    BS_UNROLL for (int row = 0; row < kCount; ++row, address += stride_ * sizeof(Element)) {
      packets[row] = load_global(reinterpret_cast<const Packet<Element, kChannels>*>(address), has(row));
    }
  }

  template <typename Element, typename Words>
  BS_DEVICE void store(Element* tensor, int row, const Words& words) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(tensor) + (offset_ + row * stride_) * sizeof(Element);
    store_global(reinterpret_cast<Words*>(address), words, has(row));
  }

 private:
  BS_DEVICE bool has(int row) const { return row_ + row * step_ < size_; }

  uint32_t row_, step_, size_;  // a row above the image wraps around to one past it
  int64_t offset_, stride_;
};

}  // namespace blocksparse::cuda::depthwise
