// The forward pass and the input gradient. Persistent blocks walk the tiles. Each warp works through its own list of
// tasks, with sources from the ring and weights straight from the caches, and stores its results by itself.
#include "gpu/cuda/common/epilogue.cuh"
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/tma/launch.h"
#include "gpu/cuda/tma/ring.cuh"

namespace blocksparse::cuda::tma {
namespace {

using Words = Packet<uint32_t, 4>;
using FragmentWords = Packet<uint32_t, 2>;

BS_DEVICE void load_boxes(const Convolution& job, const TensorMap& sources) {
  RingCursor cursor;
  for (int32_t unit = blockIdx.x; unit < job.units.count; unit += gridDim.x) {
    int32_t first[kAxes];
    locate_tile(job.units, unit, first);
    const int32_t* box = job.boxes + panel_of(job.units, unit) * job.boxes_pitch;
    for (int32_t channel; (channel = *box) >= 0; ++box, cursor.advance(job.ring)) {
      cursor.wait_until_free();
      if (lane_number() != 0) continue;
      const uint32_t barrier = Layout::full_barrier(cursor.stage);
      arrive_expecting(barrier, job.box_bytes);
      copy_source_box(Layout::first_stage() + cursor.stage * job.ring.stage_bytes, sources, job.units, job.segments,
                      channel, first, barrier);
    }
  }
}

// The boxes of a panel that have arrived and that the warp has not yet released. A warp waits even for those that it
// does not read, or it could release a stage twice in one phase.
class BoxWindow {
 public:
  BS_DEVICE void wait_for(const Ring& ring, int32_t box) {
    for (; end_ <= box; ++end_, next_.advance(ring)) next_.wait_until_full();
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
template <typename Element, int kRows, int kGroups>
class Strip {
 public:
  static constexpr int kMostFragments = kGroups == 2 ? 2 * kTallestStack : kGroups;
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
    } else {
      switch (step.shape) { BS_STEP(1, 0, kGroups, false); }
    }
#undef BS_STEP
    multiply<1, 0, kGroups, true>(job, step, address, weights);
  }

  // A lane moves the 16 bytes of one group of one column, so that two neighbours fill a sector. The warp's own bytes of
  // shared memory turn that layout into mma's and back.
  BS_DEVICE void store(const Convolution& job, const bs_epilogue& epilogue, const Task& task, int32_t unit, int warp) {
    const int lane = lane_number();
    const auto place = [&](int column, int group) {
      return Layout::own_bytes(warp) + group * 256 + (column ^ group * 4) * 16;
    };
    const uint32_t as_matrices = place(lane % 16, lane / 16), as_packets = place(lane / 2, lane % 2);
    const Destination to(job, task, unit);

    BS_UNROLL for (int pair = 0; pair < kGroups / 2; ++pair) {
      const int32_t rows = to.channel + 16 * pair < job.result_channels ? to.rows : 0;
      const int64_t offset = to.offset + 16 * pair;
      scale_and_shift(job, epilogue, task.channel + 16 * pair, pair);
      if (epilogue.residual) {
        add_residual(static_cast<const Element*>(epilogue.residual) + offset, job.row_stride, rows, as_packets,
                     as_matrices, pair);
      }
      activate(epilogue, sums_[pair]);
      Element* result = static_cast<Element*>(job.result) + offset;
      BS_UNROLL for (int row = 0; row < kRows; ++row) {
        uint32_t words[4];
        BS_UNROLL for (int i = 0; i < 4; ++i) {
          words[i] = narrow_pair<Element>(sums_[pair][8 * row + 2 * i], sums_[pair][8 * row + 2 * i + 1]);
        }
        store_matrices_at(as_matrices, words);
        __syncwarp();
        const Words packet = load_packet_at(as_packets);
        __syncwarp();
        if (row < rows) packet_at<uint32_t, 4>(result + row * job.row_stride) = packet;
      }
    }
  }

 private:
  // Where a lane's packets go.
  struct Destination {
    BS_DEVICE Destination(const Convolution& job, const Task& task, int32_t unit)
        : channel(task.channel + lane_number() % 2 * 8), offset(0), rows(0) {
      const Column column = job.columns[task.column_group * kWarpColumns + lane_number() / 2];
      int32_t first[kAxes], room = 0;
      locate_tile(job.units, unit, first);
      bool is_real = column.result_pixel != Column::kNone;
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
    load_matrices_at<false, 4>(sources[0], swizzled(job.ring, address));
    BS_UNROLL for (int row = 0; row < kSourceRows; ++row) {
      address += job.row_bytes;
      if (row + 1 < kSourceRows) load_matrices_at<false, 4>(sources[(row + 1) % 2], swizzled(job.ring, address));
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

  BS_DEVICE void add_residual(const Element* residual, int64_t row_stride, int32_t rows, uint32_t as_packets,
                              uint32_t as_matrices, int pair) {
    constexpr int kInFlight = 4;
    BS_UNROLL for (int first = 0; first < kRows; first += kInFlight) {
      Words packets[kInFlight] = {};
      BS_UNROLL for (int row = first; row < first + kInFlight && row < kRows; ++row) {
        if (row < rows) packets[row - first] = packet_at<uint32_t, 4>(residual + row * row_stride);
      }
      BS_UNROLL for (int row = first; row < first + kInFlight && row < kRows; ++row) {
        uint32_t words[4];
        store_packet_at(as_packets, packets[row - first]);
        __syncwarp();
        load_matrices_at<false, 4>(words, as_matrices);
        __syncwarp();
        BS_UNROLL for (int i = 0; i < 8; ++i) {
          sums_[pair][8 * row + i] += widen(Element{static_cast<uint16_t>(words[i / 2] >> i % 2 * 16)});
        }
      }
    }
  }

  float sums_[kGroups / 2][8 * kRows] = {};  // [pair of groups][row][group][mma's four]
};

template <int kCount>
BS_DEVICE void fetch_weights(const FragmentWords*& packed, int32_t count, FragmentWords (&weights)[kCount]) {
  BS_UNROLL for (int i = 0; i < kCount; ++i) {
    if (i < count) weights[i] = packed[i * kLanes];
  }
  packed += count * kLanes;
}

// Each step and its weights are fetched while the one before multiplies.
template <typename Warp>
BS_DEVICE void run_steps(const Convolution& job, const Task& task, BoxWindow& boxes, Warp& strip) {
  const int lane = lane_number();
  const auto* packed = static_cast<const FragmentWords*>(job.packed) + int64_t{task.first_fragment} * kLanes + lane;
  typename Warp::Weights next_weights = {};
  fetch_weights(packed, task.first_step_fragments, next_weights);
  const Step* steps = job.steps + task.first_step;
  Step next = *steps;
  const uint32_t column =
      Layout::first_stage() + job.columns[task.column_group * kWarpColumns + lane % 16].source_pixel * job.pixel_bytes;
  const int32_t keeps_from = task.keeps_from;
  for (bool has_more = task.first_step_fragments > 0; has_more;) {
    const Step step = next;
    typename Warp::Weights weights;
    BS_UNROLL for (int i = 0; i < Warp::kMostFragments; ++i) weights[i] = next_weights[i];
    has_more = step.next_fragments > 0;
    next = *++steps;
    fetch_weights(packed, step.next_fragments, next_weights);

    boxes.release_before(job.ring, min(int32_t(step.halves[0] >> 16), keeps_from));
    boxes.wait_for(job.ring, step.halves[1] >> 16);
    const uint32_t half = lane < 16 ? step.halves[0] : step.halves[1];
    const uint32_t box = boxes.stage_of(job.ring, half >> 16) * job.ring.stage_bytes;
    strip.multiply(job, step, column + box + (half & 0xFFFF) * 16, weights);
  }
  boxes.release_arrived_before(job.ring, keeps_from);
}

template <typename Element, int kRows, int kGroups, int kMostWarps>
__global__ void __launch_bounds__((kMostWarps + 1) * kLanes, 1)
    convolve_kernel(const __grid_constant__ Convolution job, const __grid_constant__ TensorMap sources,
                    const bs_epilogue epilogue) {
  require_sm_90();
  init_ring(job.ring);
  const int warp = warp_number();
  if (warp == multiplying_warps()) return load_boxes(job, sources);

  wait_for_previous_kernel();  // which packs the weights, while the first boxes are on their way
  BoxWindow boxes;
  for (int32_t unit = blockIdx.x; unit < job.units.count; unit += gridDim.x) {
    const Task* task = job.tasks + (panel_of(job.units, unit) * multiplying_warps() + warp) * job.tasks_pitch;
    for (; task->channel >= 0; ++task) {
      Strip<Element, kRows, kGroups> strip;
      run_steps(job, *task, boxes, strip);
      strip.store(job, epilogue, *task, unit, warp);
    }
    boxes.end_panel(job.ring, task->keeps_from);
  }
}

template <typename Element, size_t... kShapes>
auto kernel_of(int shape, std::index_sequence<kShapes...>) {
  return std::array{convolve_kernel<Element, kConvolveShapes[kShapes].rows, kConvolveShapes[kShapes].groups,
                                    kConvolveShapes[kShapes].most_warps>...}[shape];
}

}  // namespace

void convolve(const Queue& queue, int32_t dtype, int shape, const Grid& grid, const Convolution& job,
              const TensorMap& sources, const bs_epilogue& epilogue) {
  constexpr std::make_index_sequence<std::size(kConvolveShapes)> kShapes;
  const auto kernel = dtype == BS_FLOAT16 ? kernel_of<Float16>(shape, kShapes) : kernel_of<BFloat16>(shape, kShapes);
  launch(queue, kernel, grid.blocks, 1, (grid.warps + 1) * kLanes, grid.shared_bytes, job, sources, epilogue);
}

}  // namespace blocksparse::cuda::tma
