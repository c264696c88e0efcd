// The filter gradient. Positions are the inner dimension, which is split over the blocks (split-K). A block keeps one
// panel and walks its part of the tiles. A warp goes down the rows of 16 columns, and multiplies each row of sources by
// the last few rows of output gradients, one for each tap of its stacks.
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/persistent/launch.h"
#include "gpu/cuda/persistent/loader.cuh"

namespace blocksparse::cuda::persistent {
namespace {

BS_DEVICE void load_stages(const Correlation& pass, const Assignment& own, int warp) {
  const Walk& walk = pass.walk;
  Loader loader(warp);
  RingCursor cursor;
  for (int32_t tile = own.first_tile; tile < walk.tiles.count; tile += own.tile_step, cursor.advance(walk.ring)) {
    int32_t first[kAxes];
    locate_tile(walk.tiles, tile, first);
    uint32_t to = Layout::stage(walk.ring, cursor.stage);
    const auto copy_boxes = [&](const BoxedImage& image, int32_t first_box, int32_t end) {
      const BoxPlace place(image, first);
      BS_ROLLED for (int32_t box = first_box; box < end; box += kBoxesCopiedTogether) {
        const int32_t count = min(end - box, kBoxesCopiedTogether);
        int32_t channels[kBoxesCopiedTogether] = {};
        BS_UNROLL for (int i = 0; i < kBoxesCopiedTogether; ++i) {
          if (i < count) channels[i] = Loader::channel_in(walk, own.first_box + box + i);
        }
        loader.copy_boxes(walk.ring, image, place, channels, count, to);
        to += count * image.box_bytes;
      }
    };
    cursor.wait_until_free(walk.ring);
    copy_boxes(walk.sources, 0, own.source_boxes);
    copy_boxes(pass.gradients, own.source_boxes, own.box_count);
    arrive_after_copies(Layout::full_barrier(cursor.stage));
  }
  wait_for_copies();
}

template <typename Element, int kHeight, int kGroups>
class JobSums {
 public:
  static constexpr int kSteps = most_job_steps(kHeight, kGroups);

  BS_DEVICE explicit JobSums(const Job& job) : count_(job.step_count) {
    const int lane = lane_number();
    BS_UNROLL for (int s = 0; s < kSteps; ++s) source_offsets_[s] = job.source_offsets[lane / 8 % 2][s] * 16;
    BS_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      gradient_offsets_[pair] = (job.gradient_offsets[pair] + (kGroups > 1 ? lane / 16 : 0)) * 16;
    }
  }

  BS_DEVICE void add_columns(const Correlation& pass, int32_t group, uint32_t stage) {
    const Ring& ring = pass.walk.ring;
    const int lane = lane_number();
    const Column column = load_global(pass.columns + group * kWarpColumns + lane / 16 * 8 + lane % 8);
    Rows rows{};
    BS_UNROLL for (int s = 0; s < kSteps; ++s) {
      rows.sources[s] = swizzled(ring, stage + column.source_pixel * ring.pixel_bytes + source_offsets_[s]);
    }
    BS_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
      rows.gradients[pair] =
          swizzled(ring, stage + (group * kWarpColumns + lane % 16) * ring.pixel_bytes + gradient_offsets_[pair]);
    }
    if constexpr (kHeight > 1) add_row<0, 1>(pass, rows);
    if constexpr (kHeight > 2) add_row<0, 2>(pass, rows);
    BS_ROLLED for (int32_t row = kHeight - 1; row < pass.rows; ++row) add_row<0, kHeight>(pass, rows);
    if constexpr (kHeight > 1) add_row<1, kHeight>(pass, rows);
    if constexpr (kHeight > 2) add_row<2, kHeight>(pass, rows);
  }

  BS_DEVICE void store(Packet<float, 4>* to) const {
    BS_UNROLL for (int fragment = 0; fragment < kSteps * kFragments; ++fragment) {
      if (fragment >= count_ * kFragments) break;
      const float* sums = sums_[fragment];
      store_global(to + fragment * kWarpSize + lane_number(), {{sums[0], sums[1], sums[2], sums[3]}});
    }
  }

 private:
  static constexpr int kFragments = kHeight * kGroups;  // in a step
  static constexpr int kPairs = (kGroups + 1) / 2;

  struct Rows {
    uint32_t sources[kSteps], gradients[kPairs];    // the addresses of the first row
    uint32_t source_row, gradient_row;              // and the way from there, which is the same for all lanes
    uint32_t last_gradients[kHeight][2 * kGroups];  // the latest first
  };

  // Near the top and the bottom, only the taps from kFirstTap to kEndTap have a row of gradients.
  template <int kFirstTap, int kEndTap>
  BS_DEVICE void add_row(const Correlation& pass, Rows& rows) {
    count_round();
    BS_UNROLL for (int tap = kHeight - 1; tap > 0; --tap) {
      BS_UNROLL for (int i = 0; i < 2 * kGroups; ++i) rows.last_gradients[tap][i] = rows.last_gradients[tap - 1][i];
    }
    BS_UNROLL for (int n = 0; n < kGroups && kFirstTap == 0; n += 2) {
      load_matrices_at<true, kGroups == 1 ? 2 : 4>(rows.last_gradients[0] + 2 * n,
                                                   rows.gradients[n / 2] + rows.gradient_row);
    }
    uint32_t sources[2][4];
    load_matrices_at<true, 4>(sources[0], rows.sources[0] + rows.source_row);
    BS_UNROLL for (int s = 0; s < kSteps; ++s) {
      const bool has_next = s + 1 < kSteps && s + 1 < count_;
      if (has_next) {
        load_matrices_at<true, 4>(sources[(s + 1) % 2], rows.sources[(s + 1) % kSteps] + rows.source_row);
      }
      BS_UNROLL for (int tap = kFirstTap; tap < kEndTap; ++tap) {
        const uint32_t* b = rows.last_gradients[tap];
        BS_UNROLL for (int n = 0; n < kGroups; ++n) {
          mma<Element>(sums_[s * kFragments + tap * kGroups + n], sources[s % 2], b[2 * n], b[2 * n + 1]);
        }
      }
      if (!has_next) break;
    }
    rows.source_row += pass.walk.row_bytes;
    rows.gradient_row += pass.column_groups * kWarpColumns * pass.walk.ring.pixel_bytes;
  }

  const int32_t count_;
  uint32_t source_offsets_[kSteps], gradient_offsets_[kPairs];
  float sums_[kSteps * kFragments][4] = {};
};

template <typename Element, int kHeight, int kGroups>
BS_DEVICE void run_job(const Correlation& pass, const Assignment& own, const Job& job) {
  const Walk& walk = pass.walk;
  JobSums<Element, kHeight, kGroups> sums(job);
  const int32_t first_group = job.step_count > 0 ? job.replica : pass.column_groups;
  RingCursor cursor;
  for (int32_t tile = own.first_tile; tile < walk.tiles.count; tile += own.tile_step, cursor.advance(walk.ring)) {
    cursor.wait_until_full(walk.ring);
    for (int32_t group = first_group; group < pass.column_groups; group += pass.replicas) {
      sums.add_columns(pass, group, Layout::stage(walk.ring, cursor.stage));
    }
    release_stage(cursor.stage);
  }
  const int64_t partial = own.first_partial + job.replica * own.panel_fragments + job.first_fragment;
  sums.store(reinterpret_cast<Packet<float, 4>*>(pass.partial_sums) + partial * kWarpSize);
}

template <typename Element>
__global__ void __launch_bounds__((kCorrelateWarps + kLoadingWarps) * kWarpSize, 1)
    correlate_kernel(const __grid_constant__ Correlation pass) {
  require_sm_80();
  const Assignment own = load_global(pass.walk.assignments + blockIdx.x);
  init_ring(pass.walk.ring);
  const int warp = warp_number();
  if (warp >= multiplying_warps()) return load_stages(pass, own, warp);

  const Job& job = pass.jobs[own.panel * multiplying_warps() + warp];
#define BS_JOB(height, groups)                       \
  case StepShape{height, 0, groups, false}.number(): \
    return run_job<Element, height, groups>(pass, own, job)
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

void correlate(const Queue& queue, int32_t dtype, const Grid& grid, const Correlation& pass) {
  const auto kernel = dtype == BS_FLOAT16 ? correlate_kernel<Float16> : correlate_kernel<BFloat16>;
  launch(queue, kernel, grid.blocks, 1, grid.threads(), grid.shared_bytes, pass);
}

}  // namespace blocksparse::cuda::persistent
