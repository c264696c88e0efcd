// Moves images between tensors and planes.
#include "cpu/common/kernels/epilogue.h"
#include "cpu/direct/kernels.h"

namespace blocksparse::cpu {
namespace {

// One vector of pixels in a channels-last tensor. Padding is sent to a spare row, without a branch.
template <typename Element>
class Addresses {
 public:
  static constexpr int kCount = kLanes<RealOf<std::remove_const_t<Element>>>;

  BS_INLINE Addresses(Element* tensor, const int64_t* offsets, Element* spare) {
    for (int i = 0; i < kCount; ++i) {
      is_real_[i] = ~(offsets[i] >> 63);
      const uintptr_t pixel = reinterpret_cast<uintptr_t>(tensor) + offsets[i] * sizeof(Element);
      start_[i] = (pixel & is_real_[i]) | (reinterpret_cast<uintptr_t>(spare) & ~is_real_[i]);
    }
  }

  BS_INLINE Element* at(int i, int64_t channel) const {
    return reinterpret_cast<Element*>(start_[i] + (channel * sizeof(Element) & is_real_[i]));
  }

 private:
  uintptr_t start_[kCount], is_real_[kCount];
};

template <typename Element>
void pack_channels_last(const Pack& job) {
  using Real = RealOf<Element>;
  constexpr int kCount = kLanes<Real>;
  alignas(kVectorBytes) static constexpr Element kZeros[kCount] = {};
  const auto* tensor = static_cast<const Element*>(job.tensor);
  const int64_t plane_size = job.plane_size;
  const int64_t pixels = int64_t{job.pixels.vectors} * kCount, lead = (job.windows.size >= 4 ? 1 : 3) * kCount;
  for (int64_t pixel = 0; pixel < pixels; pixel += kCount) {
    const Addresses<const Element> addresses(tensor, job.pixels.offsets + pixel, kZeros);
    const int64_t* ahead = job.pixels.offsets + smaller(pixel + lead, pixels - kCount);
    Real* to = static_cast<Real*>(job.planes) + pixel;
    for (int64_t index = 0; index < job.windows.size; ++index) {
      const ChannelWindow window = job.windows.rows[index];
      Vector<Real> rows[kCount];
      if (window.mask == (1u << kCount) - 1) {
        BS_UNROLL for (int i = 0; i < kCount; ++i) {
          rows[i] = load(addresses.at(i, window.first_channel));
          prefetch<false>(tensor + window.first_channel, ahead[i]);
        }
        transpose<Real>(rows);
        BS_UNROLL for (int i = 0; i < kCount; ++i, to += plane_size) store(to, rows[i]);
        continue;
      }
      const int width = 32 - __builtin_clz(window.mask);
      BS_UNROLL for (int i = 0; i < kCount; ++i) {
        rows[i] = load_first(addresses.at(i, window.first_channel), width);
        prefetch<false>(tensor + window.first_channel, ahead[i]);
      }
      transpose<Real>(rows);
      BS_UNROLL for (int i = 0; i < kCount; ++i) {
        if (window.mask >> i & 1) store(to, rows[i]), to += plane_size;
      }
    }
  }
  Real* behind = static_cast<Real*>(job.planes) + pixels;
  for (int64_t index = 0; index < job.windows.size; ++index) {
    for (uint32_t mask = job.windows.rows[index].mask; mask; mask &= mask - 1, behind += plane_size)
      store(behind, Vector<Real>{});
  }
}

template <typename Element>
BS_INLINE VectorFor<Element> load_spaced(const Element* from, int64_t step, int count) {
  constexpr int kCount = kLanes<RealOf<Element>>;
  if (step == 1) return load_first(from, count);
  if (step == 2 && count > 0) {
    const int span = 2 * count - 1, low = smaller(span, kCount);
    return shuffle<Unzip<0>>(load_first(from, low), load_first(from + low, span - low));
  }
  Element gathered[kCount] = {};
  for (int i = 0; i < count; ++i) gathered[i] = from[i * step];
  return load(gathered);
}

// Each piece stores a whole vector: the next piece overwrites the excess, or else it is padding.
template <typename Element>
void pack_channels_first(const Pack& job) {
  const PixelMap pixels = job.pixels;
  auto* plane = static_cast<RealOf<Element>*>(job.planes);
  constexpr int kPiecesAhead = 32;
  const int64_t lead = (kPiecesAhead / (pixels.piece_count + 1) + 1) * pixels.channel_stride;  // in whole channels
  for (int64_t index = 0; index < job.windows.size; ++index) {
    const ChannelWindow window = job.windows.rows[index];
    for (uint32_t mask = window.mask; mask; mask &= mask - 1, plane += job.plane_size) {
      const int64_t channel = window.first_channel + __builtin_ctz(mask);
      const Element* image = static_cast<const Element*>(job.tensor) + channel * pixels.channel_stride;
      for (const Piece* piece = pixels.pieces; piece != pixels.pieces + pixels.piece_count; ++piece) {
        store(plane + piece->pixel, load_spaced(image + piece->offset, pixels.step, piece->count));
        prefetch<false>(image, piece->offset + lead);
      }
      store(plane + pixels.vectors * kLanes<RealOf<Element>>, VectorFor<Element>{});
    }
  }
}

template <typename Element>
void unpack_channels_last(const Unpack& job) {
  using Real = RealOf<Element>;
  constexpr int kCount = kLanes<Real>;
  alignas(kVectorBytes) Element spare[kCount];
  const int64_t plane_size = job.plane_size, end = job.first_channel + job.channel_count;
  for (int64_t pixel = 0; pixel < int64_t{job.pixels.vectors} * kCount; pixel += kCount) {
    const int64_t *offsets = job.pixels.offsets + pixel, *next_offsets = job.next_pixels.offsets + pixel;
    const Addresses<Element> addresses(static_cast<Element*>(job.tensor), offsets, spare);
    const Real* from = static_cast<const Real*>(job.planes) + pixel;
    for (int64_t channel = job.first_channel; channel < end; channel += kCount, from += kCount * plane_size) {
      const int width = smaller<int64_t>(kCount, end - channel);
      const int64_t next_channel = job.next_channel + (channel - job.first_channel);
      Vector<Real> rows[kCount];
      if (width == kCount) {
        BS_UNROLL for (int i = 0; i < kCount; ++i) rows[i] = load(from + i * plane_size);
      } else {
        BS_UNROLL for (int i = 0; i < kCount; ++i) rows[i] = load(from + smaller(i, width - 1) * plane_size);
      }
      transpose<Real>(rows);
      const auto finisher = Finisher<Element>::along_channels(job.epilogue, channel);
      finisher.template finish<kCount>(rows, [&](const Element* tensor, int i) BS_INLINE_LAMBDA {
        prefetch<false>(tensor + next_channel, next_offsets[i]);
        return load_first(tensor + channel + (offsets[i] < 0 ? 0 : offsets[i]), width);
      });
      if (width == kCount) {
        const Element* next = static_cast<Element*>(job.tensor) + next_channel;
        BS_UNROLL for (int i = 0; i < kCount; ++i) {
          store(addresses.at(i, channel), rows[i]);
          prefetch<true>(next, next_offsets[i]);
        }
      } else {
        BS_UNROLL for (int i = 0; i < kCount; ++i) store_first(addresses.at(i, channel), rows[i], width);
      }
    }
  }
}

template <typename Element, bool kIsSpaced>
void unpack_pieces(const Unpack& job) {
  using Real = RealOf<Element>;
  const PixelMap pixels = job.pixels, next = job.next_pixels;
  const int64_t step = kIsSpaced ? pixels.step : 1;
  const int64_t to_next = (job.next_channel - job.first_channel) * pixels.channel_stride;
  for (int64_t index = 0; index < job.channel_count; ++index) {
    const int64_t channel = job.first_channel + index, start = channel * pixels.channel_stride;
    const Real* plane = static_cast<const Real*>(job.planes) + index * job.plane_size;
    Element* image = static_cast<Element*>(job.tensor) + start;
    for (const Piece *piece = next.pieces, *end = piece + next.piece_count; piece != end; ++piece) {
      prefetch<true>(image, to_next + piece->offset);
    }
    const auto finisher = Finisher<Element>::along_positions(job.epilogue, channel);
    for (const Piece* piece = pixels.pieces; piece != pixels.pieces + pixels.piece_count; ++piece) {
      Vector<Real> values = load(plane + piece->pixel);
      finisher.template finish<1>(&values, [&](const Element* tensor, int) BS_INLINE_LAMBDA {
        prefetch<false>(tensor + start, piece->offset + pixels.vectors * kLanes<Real> * step);
        return load_spaced(tensor + start + piece->offset, step, piece->count);
      });
      Element* to = image + piece->offset;
      if constexpr (kIsSpaced) {
        Element rounded[kLanes<Real>];
        store(rounded, values);
        for (int i = 0, count = piece->count; i < count; ++i) to[i * step] = rounded[i];
      } else {
        store_first(to, values, piece->count);
      }
    }
  }
}

template <typename Element>
void unpack_channels_first(const Unpack& job) {
  job.pixels.step == 1 ? unpack_pieces<Element, false>(job) : unpack_pieces<Element, true>(job);
}

}  // namespace

template <>
const ImageKernels& compiled<ImageKernels, kThisIsa>(int32_t dtype) {
  return table_for(dtype, [](auto element) {
    using Element = decltype(element);
    return ImageKernels{{pack_channels_first<Element>, pack_channels_last<Element>},
                        {unpack_channels_first<Element>, unpack_channels_last<Element>}};
  });
}

}  // namespace blocksparse::cpu
