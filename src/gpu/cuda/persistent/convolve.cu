// The forward pass and the input gradient. Persistent blocks walk the tiles. Each warp works through its own list of
// tasks, with sources from the ring and weights straight from the caches, and stores its results by itself.
#include "gpu/cuda/common/epilogue.cuh"
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/persistent/launch.h"
#include "gpu/cuda/persistent/loader.cuh"

namespace blocksparse::cuda::persistent {
namespace {

using Words = Packet<uint32_t, 4>;
using FragmentWords = Packet<uint32_t, 2>;

BS_DEVICE void load_boxes(const Walk& walk, const Assignment& own, int warp) {
  Loader loader(warp);
  RingCursor cursor;
  for (int32_t tile = own.first_tile; tile < walk.tiles.count; tile += own.tile_step) {
    int32_t first[kAxes];
    locate_tile(walk.tiles, tile, first);
    const BoxPlace place(walk.sources, first);
    BS_ROLLED for (int32_t box = 0; box < own.box_count; ++box, cursor.advance(walk.ring)) {
      const int32_t channels[] = {Loader::channel_in(walk, own.first_box + box)};
      cursor.wait_until_free(walk.ring);
      loader.copy_boxes(walk.ring, walk.sources, place, channels, 1, Layout::stage(walk.ring, cursor.stage));
      arrive_after_copies(Layout::full_barrier(cursor.stage));
    }
  }
  wait_for_copies();
}

// Word i of lane j changes places with word j of lane i, within each four lanes.
BS_DEVICE void transpose_among_four_lanes(Words& words) {
  BS_UNROLL for (int bit = 1; bit <= 2; ++bit) {
    const bool is_upper = lane_number() & bit;
    BS_UNROLL for (int pair = 0; pair < 2; ++pair) {
      uint32_t &low = words.at[pair * (3 - bit)], &high = words.at[pair * (3 - bit) + bit];
      const uint32_t received = __shfl_xor_sync(~0u, is_upper ? low : high, bit);
      low = is_upper ? received : low;
      high = is_upper ? high : received;
    }
  }
}

// The boxes of a panel that have arrived and that the warp has not yet released. A warp waits even for those that it
// does not read, or it could release a stage twice in one phase.
class BoxWindow {
 public:
  BS_DEVICE void wait_for(const Ring& ring, int32_t box) {
    for (; end_ <= box; ++end_, next_.advance(ring)) next_.wait_until_full(ring);
  }

  BS_DEVICE void release_before(const Ring& ring, int32_t box) {
    for (; first_ < box; ++first_) {
      wait_for(ring, first_);
      release_stage(stage_of(ring, first_));
    }
  }

  BS_DEVICE void release_arrived_before(const Ring& ring, int32_t box) { release_before(ring, min(box, end_)); }

  BS_DEVICE void end_panel(const Ring& ring, int32_t boxes) {
    release_before(ring, boxes);
    first_ = end_ = 0;
  }

  BS_DEVICE int32_t stage_of(const Ring& ring, int32_t box) const {
    const int32_t stage = next_.stage - (end_ - box);
    return stage < 0 ? stage + ring.stages : stage;
  }

 private:
  RingCursor next_;
  int32_t first_ = 0, end_ = 0;
};

// A warp's sums: 16 columns by kRows rows by kGroups groups of 8 results.
template <typename Element, int kRows, int kGroups, int kTallest>
class Strip {
 public:
  static constexpr int kMostFragments = kGroups * kTallest;
  using Weights = FragmentWords[kMostFragments];

  // `address` is that of the lane's half in the first row of its column.
  BS_DEVICE void multiply(const Convolution& job, const Step& step, uint32_t address, const Weights& weights) {
#define BS_STEP(height, first, groups, is_masked)            \
  case StepShape{height, first, groups, is_masked}.number(): \
    return multiply<height, first, groups, is_masked>(job, step, address, weights)
    if constexpr (kGroups == 2) {
      switch (step.shape) {
        BS_STEP(3, 0, 2, false);
        BS_STEP(3, 0, 1, false);
        BS_STEP(3, 1, 1, false);
        BS_STEP(2, 0, 2, false);
        BS_STEP(2, 0, 1, false);
        BS_STEP(2, 1, 1, false);
        BS_STEP(1, 0, 2, false);
        BS_STEP(1, 0, 1, false);
        BS_STEP(1, 1, 1, false);
      }
    } else if constexpr (kTallest > 1) {
      switch (step.shape) {
        BS_STEP(3, 0, kGroups, false);
        BS_STEP(2, 0, kGroups, false);
        BS_STEP(1, 0, kGroups, false);
      }
    } else {
      switch (step.shape) { BS_STEP(1, 0, kGroups, false); }
    }
#undef BS_STEP
    multiply<1, 0, kGroups, true>(job, step, address, weights);
  }

  // Shuffles give a lane the 16 bytes of one group of one column, so that two lanes fill a sector.
  BS_DEVICE void store(const Convolution& job, const bs_epilogue& epilogue, const Task& task, int32_t tile) {
    count_round();
    const Destination to(job, task, tile);
    BS_UNROLL for (int pair = 0; pair < kGroups / 2; ++pair) {
      const int32_t rows = to.channel + 16 * pair < job.result_channels ? to.rows : 0;
      const int64_t offset = to.offset + 16 * pair;
      scale_and_shift(job, epilogue, task.channel + 16 * pair, pair);
      if (epilogue.residual) {
        add_residual(static_cast<const Element*>(epilogue.residual) + offset, job.row_stride, rows, pair);
      }
      activate(epilogue, sums_[pair]);
      Element* result = static_cast<Element*>(job.result) + offset;
      BS_UNROLL for (int row = 0; row < kRows; ++row, result += job.row_stride) {
        Words words;
        BS_UNROLL for (int i = 0; i < 4; ++i) {
          words.at[i] = narrow_pair<Element>(sums_[pair][8 * row + 2 * i], sums_[pair][8 * row + 2 * i + 1]);
        }
        transpose_among_four_lanes(words);
        store_global(reinterpret_cast<Words*>(result), words, row < rows);
      }
    }
  }

 private:
  // Where a lane's packets go.
  struct Destination {
    BS_DEVICE Destination(const Convolution& job, const Task& task, int32_t tile)
        : channel(task.channel + lane_number() / 2 % 2 * 8), offset(0), rows(0) {
      const int lane = lane_number();
      const Column column = load_global(job.columns + task.column_group * kWarpColumns + lane % 2 * 8 + lane / 4);
      int32_t first[kAxes], room = 0;
      locate_tile(job.walk.tiles, tile, first);
      bool is_real = column.is_real;
      BS_UNROLL for (int axis = 0; axis < kAxes; ++axis) {
        const int32_t at = (first[axis] + column.at[axis]) * job.result_steps[axis] + task.phase[axis];
        is_real &= at < job.result_sizes[axis];
        offset = offset * job.result_sizes[axis] + at;
        if (axis == job.row_axis) room = job.result_sizes[axis] - at;
      }
      offset = offset * job.result_channels + channel;
      if (is_real) rows = job.by_row_step.divide(room - 1) + 1;
    }

    int32_t channel;
    int64_t offset;
    int32_t rows;  // that lie in the image
  };

  template <int kHeight, int kFirst, int kCount, bool kIsMasked>
  BS_DEVICE void multiply(const Convolution& job, const Step& step, uint32_t address, const Weights& weights) {
    uint32_t masks[2];
    BS_UNROLL for (int half = 0; half < 2; ++half) {
      const uint32_t bits = step.masks[half] >> lane_number() % 4 * 2;
      masks[half] = (bits & 1) * 0xFFFFu | (bits & 2) * 0x7FFF8000u;
    }
    constexpr int kSourceRows = kRows + kHeight - 1;
    uint32_t sources[2][4];
    load_matrices_at<false, 4>(sources[0], address);
    BS_UNROLL for (int row = 0; row < kSourceRows; ++row) {
      address += job.walk.row_bytes;
      if (row + 1 < kSourceRows) load_matrices_at<false, 4>(sources[(row + 1) % 2], address);
      BS_UNROLL for (int i = 0; i < 4 && kIsMasked; ++i) sources[row % 2][i] &= masks[i / 2];
      BS_UNROLL for (int tap = 0; tap < kHeight; ++tap) {
        if (row - tap < 0 || row - tap >= kRows) continue;
        BS_UNROLL for (int n = 0; n < kCount; ++n) {
          const FragmentWords& b = weights[tap * kCount + n];
          mma<Element>(accumulator(row - tap, kFirst + n), sources[row % 2], b.at[0], b.at[1]);
        }
      }
    }
  }

  BS_DEVICE float (&accumulator(int row, int group))[4] {
    return *reinterpret_cast<float (*)[4]>(&sums_[group / 2][8 * row + group % 2 * 4]);
  }

  BS_DEVICE void scale_and_shift(const Convolution& job, const bs_epilogue& epilogue, int32_t first_channel, int pair) {
    if (!epilogue.scale && !epilogue.bias) return;
    BS_UNROLL for (int i = 0; i < 4; ++i) {
      const int32_t channel = min(first_channel + i / 2 * 8 + lane_number() % 4 * 2 + i % 2, job.result_channels - 1);
      const ScaleAndBias<Element> affine(epilogue, channel);
      BS_UNROLL for (int eight = 0; eight < 2 * kRows; ++eight) {
        float& sum = sums_[pair][eight / 2 * 8 + i / 2 * 4 + eight % 2 * 2 + i % 2];
        sum = affine(sum);
      }
    }
  }

  BS_DEVICE void add_residual(const Element* residual, int64_t row_stride, int32_t rows, int pair) {
    constexpr int kInFlight = 4;
    BS_UNROLL for (int first = 0; first < kRows; first += kInFlight) {
      Words packets[kInFlight];
      BS_UNROLL for (int row = first; row < first + kInFlight && row < kRows; ++row) {
        packets[row - first] = load_global(reinterpret_cast<const Words*>(residual + row * row_stride), row < rows);
      }
      BS_UNROLL for (int row = first; row < first + kInFlight && row < kRows; ++row) {
        Words& words = packets[row - first];
        transpose_among_four_lanes(words);
        BS_UNROLL for (int i = 0; i < 8; ++i) {
          sums_[pair][8 * row + i] += widen(Element{static_cast<uint16_t>(words.at[i / 2] >> i % 2 * 16)});
        }
      }
    }
  }

  float sums_[kGroups / 2][8 * kRows] = {};  // [pair of groups][row][group][mma's four]
};

// A warp's place in its program.
struct Cursor {
  template <int kCount>
  BS_DEVICE Step fetch(int32_t fragments, FragmentWords (&weights)[kCount]) {
    BS_UNROLL for (int i = 0; i < kCount; ++i) {
      if (i < fragments) weights[i] = load_global(packed + i * kWarpSize);
    }
    packed += fragments * kWarpSize;
    return load_global(step++);
  }

  const Step* step;
  const FragmentWords* packed;
};

// Each step and its weights are fetched while the one before multiplies.
template <typename Warp>
BS_DEVICE void run_steps(const Convolution& job, const Task& task, BoxWindow& boxes, Warp& strip) {
  const int lane = lane_number();
  const Ring& ring = job.walk.ring;
  Cursor cursor{job.steps + task.first_step,
                static_cast<const FragmentWords*>(job.packed) + task.first_fragment * kWarpSize + lane};
  int32_t fragments = task.first_step_fragments;  // of the next step
  typename Warp::Weights next_weights = {};
  Step next = cursor.fetch(fragments, next_weights);
  const uint32_t column =
      load_global(job.columns + task.column_group * kWarpColumns + lane % 16).source_pixel * ring.pixel_bytes;
  const int32_t keeps_from = task.keeps_from;
  while (fragments > 0) {
    count_round();
    const Step step = next;
    typename Warp::Weights weights;
    BS_UNROLL for (int i = 0; i < Warp::kMostFragments; ++i) weights[i] = next_weights[i];
    fragments = step.next_fragments;
    next = cursor.fetch(fragments, next_weights);

    boxes.release_before(ring, min(int32_t(step.halves[0] >> 16), keeps_from));
    boxes.wait_for(ring, step.halves[1] >> 16);
    const uint32_t half = lane < 16 ? step.halves[0] : step.halves[1];
    const uint32_t box = Layout::stage(ring, boxes.stage_of(ring, half >> 16));
    strip.multiply(job, step, swizzled(ring, box + column + (half & 0xFFFF) * 16), weights);
  }
  boxes.release_arrived_before(ring, keeps_from);
}

template <typename Element, int kRows, int kGroups, int kTallest, int kMostWarps>
__global__ void __launch_bounds__((kMostWarps + kLoadingWarps) * kWarpSize, 1)
    convolve_kernel(const __grid_constant__ Convolution job, const bs_epilogue epilogue) {
  require_sm_80();
  const Walk& walk = job.walk;
  const Assignment own = load_global(walk.assignments + blockIdx.x);
  init_ring(walk.ring);
  const int warp = warp_number();
  if (warp >= multiplying_warps()) return load_boxes(walk, own, warp);

  BoxWindow boxes;
  int32_t tile = own.first_tile;
  for (int32_t next = (own.panel * multiplying_warps() + warp) * job.tasks_pitch; tile < walk.tiles.count;) {
    const Task task = load_global(job.tasks + next);
    if (task.channel < 0) {
      boxes.end_panel(walk.ring, task.keeps_from);
      next -= task.first_step, tile += task.first_fragment;
      continue;
    }
    Strip<Element, kRows, kGroups, kTallest> strip;
    run_steps(job, task, boxes, strip);
    strip.store(job, epilogue, load_global(job.tasks + next++), tile);  // loaded again, to spare registers
  }
}

template <typename Element, size_t... kShapes>
auto kernel_of(int shape, std::index_sequence<kShapes...>) {
  return std::array{
      convolve_kernel<Element, kConvolveShapes[kShapes].rows, kConvolveShapes[kShapes].groups,
                      kConvolveShapes[kShapes].tallest_stack, kConvolveShapes[kShapes].most_warps>...}[shape];
}

}  // namespace

void convolve(const Queue& queue, int32_t dtype, int shape, const Grid& grid, const Convolution& job,
              const bs_epilogue& epilogue) {
  constexpr std::make_index_sequence<std::size(kConvolveShapes)> kShapes;
  const auto kernel = dtype == BS_FLOAT16 ? kernel_of<Float16>(shape, kShapes) : kernel_of<BFloat16>(shape, kShapes);
  launch(queue, kernel, grid.blocks, 1, grid.threads(), grid.shared_bytes, job, epilogue);
}

}  // namespace blocksparse::cuda::persistent
