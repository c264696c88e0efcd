// Copies boxes into the ring with cp.async, padding included. A table says where each pixel comes from, so the host is
// free to lay a box out without bank conflicts, and a copy costs a shuffle and a handful of integer instructions.
#pragma once

#include "gpu/cuda/persistent/ring.cuh"

namespace blocksparse::cuda::persistent {

// One tile's part of a tensor.
class BoxPlace {
 public:
  BS_DEVICE BoxPlace(const BoxedImage& image, const int32_t (&first)[kAxes])
      : from_first_(image.spare_bits), to_last_(image.spare_bits) {
    int64_t position = 0;
    BS_UNROLL for (int axis = 0; axis < kAxes; ++axis) {
      const int32_t corner = first[axis] * image.steps[axis] + image.starts[axis];
      const auto in_box = [&](int32_t at) { return uint32_t(min(max(at - corner, 0), image.spans[axis])); };
      from_first_ -= in_box(0) << image.field_shifts[axis];
      to_last_ += (in_box(image.sizes[axis]) - 1) << image.field_shifts[axis];
      position = position * image.sizes[axis] + corner;
    }
    corner_ = reinterpret_cast<uintptr_t>(image.data) + position * image.channels * 2;
  }

  BS_DEVICE uintptr_t corner() const { return corner_; }  // which may lie outside the tensor

  // All axes are tested at once: a field keeps its spare bit unless its difference is negative.
  BS_DEVICE int32_t offset_of(const BoxedImage& image, const Pixel& pixel) const {
    const bool is_inside = (~((from_first_ + pixel.place) & (to_last_ - pixel.place)) & image.spare_bits) == 0;
    return is_inside ? pixel.offset : min(pixel.offset, Pixel::kZeros);
  }

 private:
  uintptr_t corner_;
  uint32_t from_first_, to_last_;
};

// The loading warps take turns at 32 pixels each, and the turns run on from one box into the next.
class Loader {
 public:
  BS_DEVICE explicit Loader(int warp) : next_pixel_((warp - multiplying_warps()) * kWarpSize) {}

  // The first of the 8 channels that this lane copies in a box.
  BS_DEVICE static int32_t channel_in(const Walk& walk, int32_t box) {
    const int32_t packets = walk.ring.pixel_bytes / 16;
    return load_global(walk.box_channels + box * packets + (lane_number() & (packets - 1)));
  }

  // The first `count` of some boxes, which lie one after another.
  template <int kBoxes>
  BS_DEVICE void copy_boxes(const Ring& ring, const BoxedImage& image, const BoxPlace& place,
                            const int32_t (&channels)[kBoxes], int32_t count, uint32_t to) {
    if (ring.pixel_bytes == 128) return copy_packets<8>(ring, image, place, channels, count, to);
    if (ring.pixel_bytes == 64) return copy_packets<4>(ring, image, place, channels, count, to);
    copy_packets<2>(ring, image, place, channels, count, to);
  }

 private:
  static constexpr int kPixelsInRound = kLoadingWarps * kWarpSize;

  // Neighbouring lanes take a pixel's kPackets packets of 16 bytes.
  template <int kPackets, int kBoxes>
  BS_DEVICE void copy_packets(const Ring& ring, const BoxedImage& image, const BoxPlace& place,
                              const int32_t (&channels)[kBoxes], int32_t count, uint32_t to) {
    const int lane = lane_number();
    const uint32_t position_bytes = 2 * image.channels;
    to += next_pixel_ * kPackets * 16 + lane * 16;
    uint32_t targets[kBoxes][2];
    BS_UNROLL for (int i = 0; i < 2 * kBoxes; ++i) targets[i / 2][i % 2] =
        swizzled(ring, to + i / 2 * image.box_bytes + i % 2 * 512);
    Pixel pixel = load_global(image.pixels + next_pixel_ + lane);
    BS_ROLLED for (; next_pixel_ < image.pixel_count; next_pixel_ += kPixelsInRound) {
      count_round();
      const int32_t own_offset = place.offset_of(image, pixel);
      pixel = load_global(image.pixels + next_pixel_ + kPixelsInRound + lane);
      int32_t offsets[kPackets];
      BS_UNROLL for (int i = 0; i < kPackets; ++i) offsets[i] =
          __shfl_sync(~0u, own_offset, (i * kWarpSize + lane) / kPackets);
      BS_UNROLL for (int box = 0; box < kBoxes; ++box) {
        if (box > 0 && box >= count) break;
        const uintptr_t from = place.corner() + 2 * channels[box];
        const int32_t unwanted = channels[box] < 0 ? INT32_MAX : Pixel::kUnused;
        BS_UNROLL for (int i = 0; i < kPackets; ++i) {
          copy_async_to(targets[box][i % 2] + i / 2 * kSwizzleBytes,
                        from + uint64_t{uint32_t(offsets[i])} * position_bytes, offsets[i] >= 0, offsets[i] > unwanted);
        }
        BS_UNROLL for (uint32_t& target : targets[box]) target += kPixelsInRound * kPackets * 16;
      }
    }
    next_pixel_ -= image.pixel_count;
  }

  int32_t next_pixel_;
};

}  // namespace blocksparse::cuda::persistent
