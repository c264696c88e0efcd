// Moves images between tensors and planes.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/elements.h"

namespace blocksparse::cpu {
namespace {

// One vector of slots in a channels-last tensor. Padding is sent to a spare row, without a branch.
template <typename Element>
class Pixels {
 public:
  static constexpr int kCount = kLanes<RealOf<std::remove_const_t<Element>>>;

  BS_INLINE Pixels(Element* tensor, const int64_t* offsets, Element* spare) {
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

// Padding's negative offset lands somewhere harmless, since a prefetch cannot fault.
template <bool kForWriting, typename Element>
BS_INLINE void prefetch(const Element* channel, int64_t offset) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(channel) + offset * sizeof(Element);
  __builtin_prefetch(reinterpret_cast<const void*>(address), kForWriting, 2);
}

template <typename Element>
void pack_channels_last(const Pack& job) {
  using Real = RealOf<Element>;
  constexpr int kCount = kLanes<Real>;
  alignas(kVectorBytes) static constexpr Element kZeros[kCount] = {};
  const auto* tensor = static_cast<const Element*>(job.tensor);
  const int64_t plane_size = job.plane_size;
  const int64_t slots = int64_t{job.slots.vectors} * kCount, lead = (job.windows.size >= 4 ? 1 : 3) * kCount;
  for (int64_t slot = 0; slot < slots; slot += kCount) {
    const Pixels<const Element> pixels(tensor, job.slots.offsets + slot, kZeros);
    const int64_t* ahead = job.slots.offsets + smaller(slot + lead, slots - kCount);
    Real* to = static_cast<Real*>(job.planes) + slot;
    for (int64_t index = 0; index < job.windows.size; ++index) {
      const ChannelWindow window = job.windows.rows[index];
      Vector<Real> rows[kCount];
      if (window.mask == (1u << kCount) - 1) {
        BS_UNROLL for (int i = 0; i < kCount; ++i) {
          rows[i] = load(pixels.at(i, window.first_channel));
          prefetch<false>(tensor + window.first_channel, ahead[i]);
        }
        transpose<Real>(rows);
        BS_UNROLL for (int i = 0; i < kCount; ++i, to += plane_size) store(to, rows[i]);
        continue;
      }
      const int width = 32 - __builtin_clz(window.mask);
      BS_UNROLL for (int i = 0; i < kCount; ++i) {
        rows[i] = load_first(pixels.at(i, window.first_channel), width);
        prefetch<false>(tensor + window.first_channel, ahead[i]);
      }
      transpose<Real>(rows);
      BS_UNROLL for (int i = 0; i < kCount; ++i) {
        if (window.mask >> i & 1) store(to, rows[i]), to += plane_size;
      }
    }
  }
  Real* behind = static_cast<Real*>(job.planes) + slots;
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
  const SlotMap slots = job.slots;
  auto* plane = static_cast<RealOf<Element>*>(job.planes);
  constexpr int kPiecesAhead = 32;
  const int64_t lead = (kPiecesAhead / (slots.piece_count + 1) + 1) * slots.channel_stride;  // in whole channels
  for (int64_t index = 0; index < job.windows.size; ++index) {
    const ChannelWindow window = job.windows.rows[index];
    for (uint32_t mask = window.mask; mask; mask &= mask - 1, plane += job.plane_size) {
      const int64_t channel = window.first_channel + __builtin_ctz(mask);
      const Element* image = static_cast<const Element*>(job.tensor) + channel * slots.channel_stride;
      for (const Piece* piece = slots.pieces; piece != slots.pieces + slots.piece_count; ++piece) {
        store(plane + piece->slot, load_spaced(image + piece->offset, slots.step, piece->count));
        prefetch<false>(image, piece->offset + lead);
      }
      store(plane + slots.vectors * kLanes<RealOf<Element>>, VectorFor<Element>{});
    }
  }
}

// The floor is zero for a ReLU and minus infinity otherwise. A NaN passes through.
template <typename V>
BS_INLINE V activate(V values, V floor) {
  return values < floor ? floor : values;
}

template <typename Real>
BS_INLINE Vector<Real> activation_floor(bool relu) {
  return Vector<Real>{} + static_cast<Real>(relu ? 0 : -__builtin_inf());
}

template <typename Element>
void unpack_channels_last(const Unpack& job) {
  using Real = RealOf<Element>;
  constexpr int kCount = kLanes<Real>;
  alignas(kVectorBytes) Element spare[kCount];
  const auto* biases = static_cast<const Element*>(job.bias);
  const Vector<Real> floor = activation_floor<Real>(job.relu);
  const int64_t plane_size = job.plane_size, end = job.first_channel + job.channel_count;
  for (int64_t slot = 0; slot < int64_t{job.slots.vectors} * kCount; slot += kCount) {
    const Pixels<Element> pixels(static_cast<Element*>(job.tensor), job.slots.offsets + slot, spare);
    const Real* from = static_cast<const Real*>(job.planes) + slot;
    for (int64_t channel = job.first_channel; channel < end; channel += kCount, from += kCount * plane_size) {
      const int width = smaller<int64_t>(kCount, end - channel);
      const Vector<Real> bias = biases ? load_first(biases + channel, width) : Vector<Real>{};
      Vector<Real> rows[kCount];
      if (width == kCount) {
        BS_UNROLL for (int i = 0; i < kCount; ++i) rows[i] = load(from + i * plane_size);
        transpose<Real>(rows);
        const Element* next = static_cast<Element*>(job.tensor) + job.next_channel + (channel - job.first_channel);
        BS_UNROLL for (int i = 0; i < kCount; ++i) {
          store(pixels.at(i, channel), activate(rows[i] + bias, floor));
          prefetch<true>(next, job.next_slots.offsets[slot + i]);
        }
        continue;
      }
      BS_UNROLL for (int i = 0; i < kCount; ++i) rows[i] = load(from + smaller(i, width - 1) * plane_size);
      transpose<Real>(rows);
      BS_UNROLL for (int i = 0; i < kCount; ++i) {
        store_first(pixels.at(i, channel), activate(rows[i] + bias, floor), width);
      }
    }
  }
}

template <typename Element>
void unpack_channels_first(const Unpack& job) {
  using Real = RealOf<Element>;
  const SlotMap slots = job.slots, next = job.next_slots;
  const Vector<Real> floor = activation_floor<Real>(job.relu);
  for (int64_t index = 0; index < job.channel_count; ++index) {
    const int64_t channel = job.first_channel + index;
    const Real* plane = static_cast<const Real*>(job.planes) + index * job.plane_size;
    Element* image = static_cast<Element*>(job.tensor) + channel * slots.channel_stride;
    const Real bias = job.bias ? load_one(static_cast<const Element*>(job.bias) + channel) : 0;
    for (const Piece *piece = next.pieces, *end = piece + next.piece_count; piece != end; ++piece) {
      prefetch<true>(image, (job.next_channel - job.first_channel) * slots.channel_stride + piece->offset);
    }
    for (const Piece* piece = slots.pieces; piece != slots.pieces + slots.piece_count; ++piece) {
      const Vector<Real> values = activate(load(plane + piece->slot) + bias, floor);
      Element* to = image + piece->offset;
      if (slots.step == 1) {
        store_first(to, values, piece->count);
        continue;
      }
      Element rounded[kLanes<Real>];
      store(rounded, values);
      for (int i = 0, count = piece->count; i < count; ++i) to[i * slots.step] = rounded[i];
    }
  }
}

}  // namespace
}  // namespace blocksparse::cpu
