// The filter gradient. Positions are the inner dimension, which is split over the blocks (split-K). A block keeps one
// panel and walks its part of the tiles. A warp goes down the rows of 16 columns, and multiplies each row of sources by
// the last few rows of output gradients, one for each tap of its stacks.
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/tma/launch.h"
#include "gpu/cuda/tma/ring.cuh"

namespace blocksparse::cuda::tma {
namespace {

BS_DEVICE void load_stages(const Correlation& pass, const TensorMap& sources, const TensorMap& gradients) {
  const StageBox* boxes = pass.boxes + panel_of(pass.units, blockIdx.x) * pass.boxes_pitch;
  uint32_t bytes = 0;
  for (const StageBox* box = boxes; box->channel >= 0; ++box) {
    bytes += box->is_gradient ? pass.gradient_box_bytes : pass.source_box_bytes;
  }
  RingCursor cursor;
  for (int32_t unit = blockIdx.x; unit < pass.units.count; unit += gridDim.x, cursor.advance(pass.ring)) {
    int32_t first[kAxes];
    locate_tile(pass.units, unit, first);
    cursor.wait_until_free();
    if (lane_number() != 0) continue;
    const uint32_t barrier = Layout::full_barrier(cursor.stage);
    arrive_expecting(barrier, bytes);
    for (const StageBox* box = boxes; box->channel >= 0; ++box) {
      const uint32_t to = Layout::first_stage() + cursor.stage * pass.ring.stage_bytes + box->offset * 16;
      if (box->is_gradient) {
        copy_box(to, gradients, box->channel, first, barrier);
      } else {
        copy_source_box(to, sources, pass.units, pass.segments, box->channel, first, barrier);
      }
    }
  }
}

template <typename Element, int kHeight, int kGroups>
class JobSums {
 public:
  static constexpr int kSteps = most_job_steps(kHeight, kGroups);

  BS_DEVICE explicit JobSums(const Job& job) : count_(job.step_count) {
    BS_UNROLL for (int s = 0; s < kSteps; ++s) source_offsets_[s] = job.source_offsets[lane_number() / 8 % 2][s] * 16;
    gradient_offset_ = (job.gradient_offset + (kGroups > 1 ? lane_number() / 16 : 0)) * 16;
  }

  // Lanes with no column read their gradients from `zeros`.
  BS_DEVICE void add_columns(const Correlation& pass, const Column* columns, uint32_t stage, uint32_t zeros) {
    const int lane = lane_number();
    const uint32_t result_pixel = columns[lane % 16].result_pixel;
    const bool is_real = result_pixel != Column::kNone;
    Rows rows{stage + columns[lane / 16 * 8 + lane % 8].source_pixel * pass.pixel_bytes,
              is_real ? stage + result_pixel * pass.pixel_bytes + gradient_offset_ : zeros,
              is_real ? uint32_t(pass.gradient_row_bytes) : 0,
              {}};
    if constexpr (kHeight > 1) add_row<0, 1>(pass, rows);
    if constexpr (kHeight > 2) add_row<0, 2>(pass, rows);
    BS_ROLLED for (int32_t row = kHeight - 1; row < pass.rows; ++row) add_row<0, kHeight>(pass, rows);
    if constexpr (kHeight > 1) add_row<1, kHeight>(pass, rows);
    if constexpr (kHeight > 2) add_row<2, kHeight>(pass, rows);
  }

  BS_DEVICE void store(float* to) const {
    BS_UNROLL for (int fragment = 0; fragment < kSteps * kFragments; ++fragment) {
      if (fragment >= count_ * kFragments) break;
      const float* sums = sums_[fragment];
      packet_at<float, 4>(to + (fragment * kLanes + lane_number()) * 4) = {{sums[0], sums[1], sums[2], sums[3]}};
    }
  }

 private:
  static constexpr int kFragments = kHeight * kGroups;  // in a step

  struct Rows {
    uint32_t sources, gradients, gradient_row_bytes;
    uint32_t last_gradients[kHeight][2 * kGroups];  // the latest first
  };

  // Near the top and the bottom, only the taps from kFirstTap to kEndTap have a row of gradients.
  template <int kFirstTap, int kEndTap>
  BS_DEVICE void add_row(const Correlation& pass, Rows& rows) {
    BS_UNROLL for (int tap = kHeight - 1; tap > 0; --tap) {
      BS_UNROLL for (int i = 0; i < 2 * kGroups; ++i) rows.last_gradients[tap][i] = rows.last_gradients[tap - 1][i];
    }
    BS_UNROLL for (int n = 0; n < kGroups && kFirstTap == 0; n += 2) {
      load_matrices_at<true, kGroups == 1 ? 2 : 4>(rows.last_gradients[0] + 2 * n,
                                                   swizzled(pass.ring, rows.gradients + 16 * n));
    }
    uint32_t sources[2][4];
    load_matrices_at<true, 4>(sources[0], swizzled(pass.ring, rows.sources + source_offsets_[0]));
    BS_UNROLL for (int s = 0; s < kSteps; ++s) {
      const bool has_next = s + 1 < kSteps && s + 1 < count_;
      if (has_next) {
        load_matrices_at<true, 4>(sources[(s + 1) % 2],
                                  swizzled(pass.ring, rows.sources + source_offsets_[(s + 1) % kSteps]));
      }
      BS_UNROLL for (int tap = kFirstTap; tap < kEndTap; ++tap) {
        const uint32_t* b = rows.last_gradients[tap];
        BS_UNROLL for (int n = 0; n < kGroups; ++n) {
          mma<Element>(sums_[s * kFragments + tap * kGroups + n], sources[s % 2], b[2 * n], b[2 * n + 1]);
        }
      }
      if (!has_next) break;
    }
    rows.sources += pass.source_row_bytes;
    rows.gradients += rows.gradient_row_bytes;
  }

  const int32_t count_;
  uint32_t source_offsets_[kSteps], gradient_offset_;
  float sums_[kSteps * kFragments][4] = {};
};

template <typename Element, int kHeight, int kGroups>
BS_DEVICE void run_job(const Correlation& pass, const Job& job, int warp) {
  JobSums<Element, kHeight, kGroups> sums(job);
  const int32_t first_group = job.step_count > 0 ? job.replica : pass.column_groups;
  RingCursor cursor;
  for (int32_t unit = blockIdx.x; unit < pass.units.count; unit += gridDim.x, cursor.advance(pass.ring)) {
    cursor.wait_until_full();
    for (int32_t group = first_group; group < pass.column_groups; group += pass.replicas) {
      sums.add_columns(pass, pass.columns + group * kWarpColumns,
                       Layout::first_stage() + cursor.stage * pass.ring.stage_bytes,
                       Layout::own_bytes(warp) + kWarpBytes / 2);
    }
    release_stage(cursor.stage);
  }
  const int64_t partial = int64_t{pass.units.by_panels.divide(blockIdx.x)} * pass.replicas + job.replica;
  sums.store(pass.partial_sums + (partial * pass.fragment_count + job.first_fragment) * kLanes * 4);
}

template <typename Element>
__global__ void __launch_bounds__((kCorrelateWarps + 1) * kLanes, 1)
    correlate_kernel(const __grid_constant__ Correlation pass, const __grid_constant__ TensorMap sources,
                     const __grid_constant__ TensorMap gradients) {
  require_sm_90();
  let_next_kernel_start();
  init_ring(pass.ring);
  const int warp = warp_number();
  if (warp == multiplying_warps()) return load_stages(pass, sources, gradients);

  store_packet_at(Layout::own_bytes(warp) + lane_number() * 16, {});
  __syncwarp();
  const Job& job = pass.jobs[panel_of(pass.units, blockIdx.x) * multiplying_warps() + warp];
#define BS_JOB(height, groups)                       \
  case StepShape{height, 0, groups, false}.number(): \
    return run_job<Element, height, groups>(pass, job, warp)
  switch (job.shape) {
    BS_JOB(3, 2);
    BS_JOB(3, 1);
    BS_JOB(2, 2);
    BS_JOB(2, 1);
    BS_JOB(1, 4);
    BS_JOB(1, 2);
    default:
      BS_JOB(1, 1);
  }
#undef BS_JOB
}

}  // namespace

void correlate(const Queue& queue, int32_t dtype, const Grid& grid, const Correlation& pass, const TensorMap& sources,
               const TensorMap& gradients) {
  const auto kernel = dtype == BS_FLOAT16 ? correlate_kernel<Float16> : correlate_kernel<BFloat16>;
  launch(queue, kernel, grid.blocks, 1, (grid.warps + 1) * kLanes, grid.shared_bytes, pass, sources, gradients);
}

}  // namespace blocksparse::cuda::tma
