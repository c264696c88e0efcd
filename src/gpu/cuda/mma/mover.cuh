// Moves vectors of 8 channels between a tensor and rows of shared memory, a packet of 16 bytes to a thread at a time.
#pragma once

#include "gpu/cuda/common/elements.cuh"
#include "gpu/cuda/mma/kernels.h"

namespace blocksparse::cuda {

// Rows in shared memory, and where channel 0 of each lies in the tensor, or -1 for none.
struct Rows {
  char* start;
  int32_t count, bytes;
  const int64_t* offsets;
};

// One thread's part of the traffic: one packet of one vector, in every few rows. Neighbouring threads take neighbouring
// memory in either layout.
template <typename Element, int kThreads>
class Mover {
 public:
  static constexpr int kInPacket = 16 / sizeof(Element), kPacketsInVector = 8 / kInPacket;
  using Elements = Packet<Element, kInPacket>;

  // A row has room for `width` vectors, a power of two. Those with a bit in `wanted` move.
  BS_DEVICE Mover(const Tensor& tensor, const TiledBsr& matrix, const ChannelVector* vectors, int32_t width,
                  uint32_t wanted)
      : data_(static_cast<Element*>(tensor.data)), channel_stride_(tensor.channel_stride) {
    const int packets = width * kPacketsInVector, packet_bits = __ffs(packets) - 1;
    row_step_ = kThreads >> packet_bits;
    packet_ = tensor.channels_last ? threadIdx.x & (packets - 1) : (threadIdx.x << packet_bits) / kThreads;
    first_row_ = tensor.channels_last ? threadIdx.x >> packet_bits : threadIdx.x & (row_step_ - 1);
    is_wanted_ = wanted >> packet_ / kPacketsInVector & 1;
    const ChannelVector vector = is_wanted_ ? vectors[packet_ / kPacketsInVector] : ChannelVector{0, -1, 0, 0};
    const int first = packet_ % kPacketsInVector * kInPacket;
    channels_ = matrix.channels + vector.list + first;
    start_ = tensor.has_packets && vector.start >= 0 ? vector.start + first : -1;
    used_ = vector.used >> first & kAllUsed;
  }

  // The rows are ready after wait_for_copies, a barrier, and between them finish_reading if they are to be multiplied.
  BS_DEVICE void start_reading(const Rows& rows) const {
    if (!is_wanted_) return;
    if (start_ >= 0) {
      for (int row = first_row_; row < rows.count; row += row_step_) {
        const int64_t offset = rows.offsets[row];
        copy_async(place(rows, row), data_ + (offset >= 0 ? offset + start_ : 0), offset >= 0);
      }
      return;
    }
    const Packet<int32_t, kInPacket> channels = packet_at<int32_t, kInPacket>(channels_);
    for (int row = first_row_; row < rows.count; row += row_step_) {
      const int64_t offset = rows.offsets[row];
      Elements packet{};
      BS_UNROLL for (int i = 0; i < kInPacket; ++i) {
        if (offset >= 0 && (used_ >> i & 1)) packet.at[i] = data_[offset + channels.at[i] * channel_stride_];
      }
      packet_at<Element, kInPacket>(place(rows, row)) = packet;
    }
  }

  // Zeroes channels in no block, whose NaNs must reach nothing, and rounds floats, which the tensor cores would cut.
  BS_DEVICE void finish_reading(const Rows& rows) const {
    constexpr bool kIsFloat = std::is_same_v<Element, float>;
    if (!is_wanted_ || !(kIsFloat || (start_ >= 0 && used_ != kAllUsed))) return;
    for (int row = first_row_; row < rows.count; row += row_step_) {
      Packet<uint32_t, 4> words = packet_at<uint32_t, 4>(place(rows, row));
      BS_UNROLL for (int i = 0; i < 4; ++i) {
        if constexpr (kIsFloat) {
          words.at[i] = used_ >> i & 1 ? round_to_tf32(words.at[i]) : 0;
        } else {
          words.at[i] &= (used_ >> 2 * i & 1) * 0xFFFFu | (used_ >> 2 * i & 2) * 0x7FFF8000u;
        }
      }
      packet_at<uint32_t, 4>(place(rows, row)) = words;
    }
  }

  BS_DEVICE void write(const Rows& rows) const {
    if (used_ == 0) return;
    if (start_ >= 0 && used_ == kAllUsed) {
      for (int row = first_row_; row < rows.count; row += row_step_) {
        const int64_t offset = rows.offsets[row];
        if (offset >= 0) packet_at<uint32_t, 4>(data_ + offset + start_) = packet_at<uint32_t, 4>(place(rows, row));
      }
      return;
    }
    const Packet<int32_t, kInPacket> channels = packet_at<int32_t, kInPacket>(channels_);
    for (int row = first_row_; row < rows.count; row += row_step_) {
      const int64_t offset = rows.offsets[row];
      const Elements packet = packet_at<Element, kInPacket>(place(rows, row));
      BS_UNROLL for (int i = 0; i < kInPacket; ++i) {
        if (offset >= 0 && (used_ >> i & 1)) data_[offset + channels.at[i] * channel_stride_] = packet.at[i];
      }
    }
  }

 private:
  static constexpr uint32_t kAllUsed = (1 << kInPacket) - 1;

  BS_DEVICE char* place(const Rows& rows, int row) const { return rows.start + row * rows.bytes + packet_ * 16; }

  Element* data_;
  int64_t channel_stride_;
  const int32_t* channels_;
  int32_t packet_, first_row_, row_step_, start_;
  uint32_t used_;
  bool is_wanted_;
};

// In the fragments of mma, a lane's group picks a row of A and C and a column of B. Its member picks the other index.
struct Fragments {
  BS_DEVICE Fragments() : lane(threadIdx.x % kWarpSize), group(lane / 4), member(lane % 4) {}
  int lane, group, member;
};

}  // namespace blocksparse::cuda
