// The forward pass and the input gradient on the tensor cores, as an implicit product with the BSR matrix. A thread
// block takes one row tile on one image tile, and stages the row tile's sources, with their halo, a few block columns
// at a time. Each warp computes its rows for the whole image tile, so a weight is loaded once and serves 128 positions.
#include "gpu/cuda/common/epilogue.cuh"
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/mma/halo.cuh"
#include "gpu/cuda/mma/mover.cuh"

namespace blocksparse::cuda {
namespace {

constexpr int kMmaTiles = kTilePositions / 16;  // an mma takes 16 positions

// One warp's sums. An mma consumes two 16-byte packets of a row: two slices of 16-bit elements, or one of floats.
template <typename Element, int kWarpRows>
class WarpTile {
 public:
  static constexpr int kPackets = sizeof(Element) / 2;  // in a slice
  using Weights = Packet<uint32_t, kWarpRows>;

  BS_DEVICE WarpTile(const Image& image, const Weights* weights, int32_t first_slice, int32_t slice_total)
      : weights_(weights + lanes_.lane),
        packet_(first_slice * kPackets),
        last_packet_(slice_total * kPackets - 1),
        has_last_mma_tile_(tile_positions(image) > kTilePositions - 16) {
    fetch_weights();
  }

  // `sources` has a bit for each staged vector that feeds the warp tile.
  BS_DEVICE void multiply(const char* staged, uint32_t sources, const int32_t* row_offsets, const int32_t* tap_offsets,
                          int32_t taps) {
    // Given the arithmetic rather than a table, the compiler repeats it in every round of the loop.
    const auto rows = packet_at<int32_t, kMmaTiles>(row_offsets + lanes_.lane % 16 * kMmaTiles);
    // Lanes 16 to 31 address the second packet, and keep their own place among the slices.
    const int half = lanes_.lane / 16;
    uint32_t sources_left = sources;
    int32_t tap = kPackets == 1 ? half : 0;
    for (int32_t packets = __popc(sources) * taps * kPackets; packets > 0; packets -= 2, tap += 2 / kPackets) {
      for (; tap >= taps; tap -= taps) sources_left &= sources_left - 1;
      // An odd last slice is paired with zero weights on sources that are known to be there.
      const int vector = __ffs(sources_left ? sources_left : sources) - 1;
      const char* column = staged + tap_offsets[tap] + (vector * kPackets + (kPackets == 1 ? 0 : half)) * 16;
      const Weights first = next_[0], second = packets > 1 ? next_[1] : Weights{};
      packet_ += min(packets, 2);
      fetch_weights();
      BS_UNROLL for (int m = 0; m < kMmaTiles; ++m) {
        if (m == kMmaTiles - 1 && !has_last_mma_tile_) break;
        uint32_t a[4];
        load_matrices(a, column + rows.at[m]);
        BS_UNROLL for (int n = 0; n < kWarpRows; ++n) mma<Element>(sums_[m][n], a, first.at[n], second.at[n]);
      }
    }
  }

  // `to` is the warp tile's place in the first of the rows. They hold the residual, if there is one.
  BS_DEVICE void store(const bs_epilogue& epilogue, const int32_t* channels, const ChannelVector* results, char* to,
                       int row_bytes) const {
    BS_UNROLL for (int n = 0; n < kWarpRows; ++n) {
      // A lane has two neighbouring channels at every eighth position.
      const auto pair = [&](int i) -> auto& {
        return packet_at<Element, 2>(to + (i / 2 * 8 + lanes_.group) * row_bytes +
                                     (n * 8 + 2 * lanes_.member) * sizeof(Element));
      };
      const int32_t* own = channels + results[n].list + 2 * lanes_.member;
      const ScaleAndBias<Element> terms[] = {{epilogue, own[0]}, {epilogue, own[1]}};
      float values[4 * kMmaTiles];
      BS_UNROLL for (int i = 0; i < 4 * kMmaTiles; ++i) values[i] = terms[i % 2](sums_[i / 4][n][i % 4]);
      if (epilogue.residual) {
        BS_UNROLL for (int i = 0; i < 4 * kMmaTiles; i += 2) {
          const Packet<Element, 2> residual = pair(i);
          values[i] += widen(residual.at[0]);
          values[i + 1] += widen(residual.at[1]);
        }
      }
      activate(epilogue, values);
      BS_UNROLL for (int i = 0; i < 4 * kMmaTiles; i += 2) {
        pair(i) = {{narrow<Element>(values[i]), narrow<Element>(values[i + 1])}};
      }
    }
  }

 private:
  // One step ahead of their use.
  BS_DEVICE void fetch_weights() {
    BS_UNROLL for (int i = 0; i < 2; ++i) next_[i] = weights_[min(packet_ + i, last_packet_) * kWarpSize];
  }

  const Fragments lanes_{};
  const Weights* const weights_;
  int32_t packet_;
  const int32_t last_packet_;
  const bool has_last_mma_tile_;
  Weights next_[2];
  float sums_[kMmaTiles][kWarpRows][4] = {};
};

template <typename Element, int kWarpRows, int kWarpTiles, int kResident>
__global__ void __launch_bounds__(kWarpTiles* kWarpSize, kResident)
    mma_convolve_kernel(const Convolution job, const TiledBsr matrix, const Staging staging, const void* packed) {
  require_sm_80();
  constexpr int kThreads = kWarpTiles * kWarpSize;
  using Warp = WarpTile<Element, kWarpRows>;
  char* const shared = dynamic_shared();
  auto* const row_offsets = reinterpret_cast<int32_t*>(shared);  // as [row of an mma][mma tile]
  auto* const source_offsets = reinterpret_cast<int64_t*>(shared + kSourceOffsetsAt);
  auto* const result_offsets = reinterpret_cast<int64_t*>(shared + staging.result_offsets_at);
  auto* const tap_offsets = reinterpret_cast<int32_t*>(shared + staging.tap_offsets_at);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;

  int32_t row_tile_number;
  const Tile tile = block_tile(job, row_tile_number);
  const PhaseTaps taps(job.image, tile.phase);
  const RowTile row_tile = matrix.row_tiles[row_tile_number];
  const int32_t source_count = taps.count > 0 ? row_tile.source_count : 0;
  const ChannelVector* const sources = matrix.sources + row_tile.first_source;
  const auto mover = [&](int32_t first) {
    const uint32_t wanted = (1u << min(staging.vectors, source_count - first)) - 1;
    return Mover<Element, kThreads>(job.source, matrix, sources + first, staging.vectors, wanted);
  };
  const auto buffer = [&](int which) {
    return Rows{shared + staging.buffers_at + which * staging.buffer_bytes, staging.halo.positions, staging.row_bytes,
                source_offsets};
  };

  for (int32_t place = threadIdx.x; place < staging.halo.positions; place += kThreads) {
    source_offsets[place] = halo_offset(job.image, staging.halo, tile, taps, job.source, place);
  }
  __syncthreads();
  mover(0).start_reading(buffer(0));

  if (threadIdx.x < kTilePositions) {
    result_offsets[threadIdx.x] = tile.result_offset(job.image, job.result, tile.position(job.image, threadIdx.x));
    row_offsets[threadIdx.x % 16 * kMmaTiles + threadIdx.x / 16] =
        place_of_position(job.image, staging.halo, threadIdx.x) * staging.row_bytes;
  }
  for (int32_t tap = threadIdx.x; tap < taps.count; tap += kThreads) {
    int32_t ranks[3];
    taps.split(tap, ranks);
    tap_offsets[tap] = place_of_tap(job.image, staging.halo, taps, ranks) * staging.row_bytes;
  }
  const int32_t first_slice =
      taps.before * matrix.block_count + matrix.first_blocks[row_tile_number * kWarpTiles + warp] * taps.count;
  Warp warp_tile(job.image, static_cast<const typename Warp::Weights*>(packed), first_slice,
                 matrix.block_count * job.image.magic_trs[0].divisor);

  for (int32_t first = 0, which = 0; first < source_count; first += staging.vectors, which ^= 1) {
    const bool feeds =
        lane < staging.vectors && first + lane < source_count && (sources[first + lane].warps >> warp & 1);
    const auto reader = mover(first);  // made again, as the products leave no registers to keep it in
    wait_for_copies();
    reader.finish_reading(buffer(which));
    __syncthreads();  // this buffer is full, and no warp still reads the other
    if (first + staging.vectors < source_count) mover(first + staging.vectors).start_reading(buffer(which ^ 1));
    warp_tile.multiply(buffer(which).start, __ballot_sync(~0u, feeds), row_offsets, tap_offsets, taps.count);
  }

  // Results pass through shared memory, so that they leave, and the residual comes, in whole sectors.
  const ChannelVector* const results = matrix.results + row_tile_number * kWarpTiles * kWarpRows;
  const Rows rows{buffer(0).start, kTilePositions, padded_row_bytes(kWarpTiles * kWarpRows, sizeof(Element)),
                  result_offsets};
  const auto mover_of = [&](const Tensor& tensor) {
    return Mover<Element, kThreads>(tensor, matrix, results, kWarpTiles * kWarpRows, ~0u);
  };
  const auto writer = mover_of(job.result);
  __syncthreads();
  if (job.residual.data) {
    mover_of(job.residual).start_reading(rows);
    wait_for_copies();
    __syncthreads();
  }
  warp_tile.store(job.epilogue, matrix.channels, results + warp * kWarpRows,
                  rows.start + warp * kWarpRows * 8 * sizeof(Element), rows.bytes);
  __syncthreads();
  writer.write(rows);
}

}  // namespace

void mma_convolve(const Queue& queue, int32_t dtype, int shape, const Convolution& job, const TiledBsr& matrix,
                  const Staging& staging, const void* packed) {
  with_element<false>(dtype, [&](auto element) {
    with_shape(shape, [&](auto index) {
      constexpr MmaShape kShape = kMmaShapes[decltype(index)::value];
      const auto kernel =
          mma_convolve_kernel<decltype(element), kShape.warp_rows, kShape.warp_tiles, kShape.convolve_blocks>;
      const int threads = kShape.warp_tiles * kWarpSize;
      for_each_grid(queue, job, [&](const Convolution& part, int64_t x, int64_t y) {
        launch(queue, kernel, x, y, threads, staging.shared_bytes, part, matrix, staging, packed);
      });
    });
  });
}

}  // namespace blocksparse::cuda
