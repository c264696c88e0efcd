// The filter gradient on the tensor cores. Positions are the inner dimension. A thread block stages the inputs and the
// output gradients of one tile after another, a tile ahead, while each warp keeps the sums of its slices in registers.
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/mma/halo.cuh"
#include "gpu/cuda/mma/mover.cuh"

namespace blocksparse::cuda {
namespace {

constexpr int kThreads = kJobWarps * kWarpSize;

// One warp's sums. The 16 rows of an mma are the sources of two slices, and its columns one block row.
template <typename Element, int kWarpRows, int kSlices>
class SliceSums {
 public:
  static constexpr bool kIsFloat = std::is_same_v<Element, float>;
  static constexpr int kPairs = kSlices / 2, kVectorBytes = 8 * sizeof(Element);

  BS_DEVICE SliceSums(const Image& image, const Staging& staging, const PhaseTaps& taps, const WarpJob& job)
      : count_(job.slice_count) {
    // Each lane locates one slice, and hands it to the lanes that need it. The spare ones repeat the last slice.
    int32_t block = job.first_tap + max(min(lanes_.lane, count_ - 1), 0), ranks[3];
    split_tap(image, peel(block, image.magic_trs[0]), ranks);
    uint32_t sources = job.sources;
    for (; block > 0; --block) sources &= sources - 1;
    const int32_t column =
        place_of_tap(image, staging.halo, taps, ranks) * staging.row_bytes + (__ffs(sources) - 1) * kVectorBytes;
    BS_UNROLL for (int i = 0; i < kColumns; ++i) {
      columns_[i] = __shfl_sync(~0u, column, kIsFloat ? i : 2 * i + lanes_.lane / 8 % 2);
    }
  }

  // `row_offsets` gives each position's row among the sources; `gradients` is the warp tile's place in their first row.
  BS_DEVICE void add_tile(const char* sources, const int32_t* row_offsets, const char* gradients,
                          int32_t gradient_row_bytes, int32_t positions) {
    // Without a test between its steps, the compiler can run the loads ahead of the products.
    if (count_ > kSlices - 2) {
      add_tile<true>(sources, row_offsets, gradients, gradient_row_bytes, positions);
    } else if (count_ > 0) {
      add_tile<false>(sources, row_offsets, gradients, gradient_row_bytes, positions);
    }
  }

  // As [slice][block row][source][result].
  BS_DEVICE void store(float* to) const {
    BS_UNROLL for (int slice = 0; slice < kSlices; ++slice) {
      if (slice >= count_) break;
      BS_UNROLL for (int n = 0; n < kWarpRows; ++n) {
        const float* sums = sums_[slice / 2][n] + slice % 2 * 2;
        packet_at<float, 2>(to + (slice * kWarpRows + n) * 64 + 2 * lanes_.lane) = {{sums[0], sums[1]}};
      }
    }
  }

 private:
  static constexpr int kColumns = kIsFloat ? kSlices : kPairs;

  BS_DEVICE static uint32_t word(const char* address) { return *reinterpret_cast<const uint32_t*>(address); }

  template <bool kIsFull>
  BS_DEVICE void add_tile(const char* sources, const int32_t* row_offsets, const char* gradients,
                          int32_t gradient_row_bytes, int32_t positions) {
    for (int32_t first = 0; first < positions; first += kIsFloat ? 8 : 16) {
      uint32_t b[kWarpRows][2];
      const char* rows[2];
      if constexpr (kIsFloat) {
        // ldmatrix cannot transpose floats. The order of the inner dimension is free, and this one avoids conflicts.
        BS_UNROLL for (int i = 0; i < 2; ++i) {
          const int32_t position = first + 2 * lanes_.member + i;
          rows[i] = sources + row_offsets[position] + 4 * lanes_.group;
          const char* gradient = gradients + position * gradient_row_bytes + 4 * lanes_.group;
          BS_UNROLL for (int n = 0; n < kWarpRows; ++n) b[n][i] = word(gradient + n * kVectorBytes);
        }
      } else {
        rows[0] = sources + row_offsets[first + lanes_.lane / 16 * 8 + lanes_.lane % 8];
        const char* gradient = gradients + (first + lanes_.lane % 16) * gradient_row_bytes;
        BS_UNROLL for (int n = 0; n < kWarpRows; ++n) load_matrices_transposed(b[n], gradient + n * kVectorBytes);
      }
      BS_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
        if (!kIsFull && 2 * pair >= count_) break;
        uint32_t a[4];
        if constexpr (kIsFloat) {
          BS_UNROLL for (int i = 0; i < 4; ++i) a[i] = word(rows[i / 2] + columns_[2 * pair + i % 2]);
        } else {
          load_matrices_transposed(a, rows[0] + columns_[pair]);
        }
        BS_UNROLL for (int n = 0; n < kWarpRows; ++n) mma<Element>(sums_[pair][n], a, b[n][0], b[n][1]);
      }
    }
  }

  const Fragments lanes_{};
  const int32_t count_;
  int32_t columns_[kColumns];
  float sums_[kPairs][kWarpRows][4] = {};
};

template <typename Element, int kWarpRows, int kWarpTiles, int kSlices, int kResident>
__global__ void __launch_bounds__(kThreads, kResident)
    mma_correlate_kernel(const Correlation pass, const TiledBsr matrix, const Staging staging, const Job* jobs,
                         const WarpJob* warp_jobs) {
  require_sm_80();
  constexpr int kResultRowBytes = padded_row_bytes(kWarpTiles * kWarpRows, sizeof(Element));
  const Image& image = pass.image;
  const int32_t positions = staging.halo.positions;
  char* const shared = dynamic_shared();
  auto* const row_offsets = reinterpret_cast<int32_t*>(shared);
  auto* const source_offsets = reinterpret_cast<int64_t*>(shared + kSourceOffsetsAt);
  auto* const result_offsets = reinterpret_cast<int64_t*>(shared + staging.result_offsets_at);
  const auto inputs = [&](int which) {
    return Rows{shared + staging.buffers_at + which * staging.buffer_bytes, positions, staging.row_bytes,
                source_offsets + which * positions};
  };
  const auto gradients = [&](int which) {
    return Rows{inputs(which).start + positions * staging.row_bytes, kTilePositions, kResultRowBytes,
                result_offsets + which * kTilePositions};
  };

  const Job job = jobs[blockIdx.x];
  const WarpJob warp_job = warp_jobs[int64_t{blockIdx.x} * kJobWarps + threadIdx.x / kWarpSize];
  uint32_t wanted_results = 0;
  BS_UNROLL for (int vector = 0; vector < kWarpTiles * kWarpRows; ++vector) {
    wanted_results |= (job.warp_tiles >> vector / kWarpRows & 1) << vector;
  }
  const Mover<Element, kThreads> input_reader(pass.source, matrix, matrix.sources + job.first_source, staging.vectors,
                                              (1u << job.source_count) - 1);
  const Mover<Element, kThreads> gradient_reader(pass.result, matrix,
                                                 matrix.results + job.row_tile * kWarpTiles * kWarpRows,
                                                 kWarpTiles * kWarpRows, wanted_results);
  const PhaseTaps taps(image, {0, 0, 0});
  SplitTiles split(pass);
  const auto locate_next_tile = [&](int which) {
    const Tile tile = split.next(image);
    // The last threads take the results, as the first ones may have a second place in the halo.
    if (const int lane = kThreads - 1 - threadIdx.x; lane < kTilePositions) {
      result_offsets[which * kTilePositions + lane] =
          tile.result_offset(image, pass.result, tile.position(image, lane));
    }
    for (int32_t place = threadIdx.x; place < positions; place += kThreads) {
      source_offsets[which * positions + place] = halo_offset(image, staging.halo, tile, taps, pass.source, place);
    }
  };
  const auto start_reading = [&](int which) {
    input_reader.start_reading(inputs(which));
    gradient_reader.start_reading(gradients(which));
  };

  locate_next_tile(0);
  __syncthreads();
  start_reading(0);
  if (split.count > 1) locate_next_tile(1);
  if (threadIdx.x < kTilePositions) {
    row_offsets[threadIdx.x] = place_of_position(image, staging.halo, threadIdx.x) * staging.row_bytes;
  }
  SliceSums<Element, kWarpRows, kSlices> sums(image, staging, taps, warp_job);

  int which = 0;
  for (int64_t left = split.count; left > 0; --left, which ^= 1) {
    wait_for_copies();
    input_reader.finish_reading(inputs(which));
    gradient_reader.finish_reading(gradients(which));
    __syncthreads();  // this buffer is full, the next tile is located, and no warp still reads the other buffer
    if (left > 1) start_reading(which ^ 1);
    if (left > 2) locate_next_tile(which);
    sums.add_tile(inputs(which).start, row_offsets,
                  gradients(which).start + warp_job.warp_tile * kWarpRows * 8 * sizeof(Element), kResultRowBytes,
                  tile_positions(image));
  }
  sums.store(static_cast<float*>(pass.partial_sums) + blockIdx.y * pass.partial_count +
             warp_job.first_slice * kWarpRows * 64);
}

}  // namespace

void mma_correlate(const Queue& queue, int32_t dtype, int shape, const Correlation& job, const TiledBsr& matrix,
                   const Staging& staging, Table<Job> jobs, const WarpJob* warp_jobs) {
  with_element<false>(dtype, [&](auto element) {
    with_shape(shape, [&](auto index) {
      constexpr MmaShape kShape = kMmaShapes[decltype(index)::value];
      launch(queue,
             mma_correlate_kernel<decltype(element), kShape.warp_rows, kShape.warp_tiles, kShape.slices,
                                  kShape.correlate_blocks>,
             jobs.size, split_count(job), kThreads, staging.shared_bytes, job, matrix, staging, jobs.rows, warp_jobs);
    });
  });
}

}  // namespace blocksparse::cuda
