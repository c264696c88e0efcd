// The forward pass and the input gradient on the tensor cores, as an implicit matrix product over the cells that are
// not empty. A block takes one panel on one tile and stages the panel's sources, with their halo, a few octets at a
// time. Each warp computes its strip for the whole tile, so a weight is loaded once and serves 128 positions.
#include "gpu/cuda/kernels/halo.cuh"
#include "gpu/cuda/kernels/launching.cuh"
#include "gpu/cuda/kernels/octets.cuh"

namespace blocksparse::cuda {
namespace {

constexpr int kRowTiles = kTilePositions / 16;

// One warp's sums. An mma consumes two 16-byte chunks of a row: two slices of 16-bit elements, or one of floats.
template <typename Element, int kOctets>
class Strip {
 public:
  static constexpr int kChunks = sizeof(Element) / 2;  // in a slice
  using Weights = Packet<uint32_t, kOctets>;

  BS_DEVICE Strip(const Image& image, const Weights* weights, int32_t first_slice, int32_t slice_total)
      : weights_(weights + lanes_.lane),
        chunk_(first_slice * kChunks),
        last_chunk_(slice_total * kChunks - 1),
        has_last_row_tile_(tile_positions(image) > kTilePositions - 16) {
    fetch_weights();
  }

  // `sources` has a bit for each staged octet that feeds the strip.
  BS_DEVICE void multiply(const char* staged, uint32_t sources, const int32_t* row_offsets, const int32_t* tap_offsets,
                          int32_t taps) {
    // Given the arithmetic rather than a table, the compiler repeats it in every round of the loop.
    const auto rows = packet_at<int32_t, kRowTiles>(row_offsets + lanes_.lane % 16 * kRowTiles);
    // Lanes 16 to 31 address the second chunk, and keep their own place among the slices.
    const int half = lanes_.lane / 16;
    uint32_t sources_left = sources;
    int32_t tap = kChunks == 1 ? half : 0;
    for (int32_t chunks = __popc(sources) * taps * kChunks; chunks > 0; chunks -= 2, tap += 2 / kChunks) {
      for (; tap >= taps; tap -= taps) sources_left &= sources_left - 1;
      // An odd last slice is paired with zero weights on sources that are known to be there.
      const int octet = __ffs(sources_left ? sources_left : sources) - 1;
      const char* column = staged + tap_offsets[tap] + (octet * kChunks + (kChunks == 1 ? 0 : half)) * 16;
      const Weights first = next_[0], second = chunks > 1 ? next_[1] : Weights{};
      chunk_ += min(chunks, 2);
      fetch_weights();
      BS_UNROLL for (int m = 0; m < kRowTiles; ++m) {
        if (m == kRowTiles - 1 && !has_last_row_tile_) break;
        uint32_t a[4];
        load_matrices(a, column + rows.at[m]);
        BS_UNROLL for (int n = 0; n < kOctets; ++n) mma<Element>(sums_[m][n], a, first.at[n], second.at[n]);
      }
    }
  }

  // `to` is the strip's place in the first of the rows.
  BS_DEVICE void store(const Convolution& job, const Cells& cells, const Octet* octets, char* to, int row_bytes) const {
    BS_UNROLL for (int n = 0; n < kOctets; ++n) {
      float bias[2] = {};
      BS_UNROLL for (int i = 0; i < 2 && job.bias; ++i) {
        const int32_t channel = cells.channels[octets[n].list + 2 * lanes_.member + i];
        if (channel >= 0) bias[i] = widen(static_cast<const Element*>(job.bias)[channel]);
      }
      char* column = to + lanes_.group * row_bytes + (n * 8 + 2 * lanes_.member) * sizeof(Element);
      BS_UNROLL for (int eight = 0; eight < 2 * kRowTiles; ++eight) {
        Packet<Element, 2> pair;
        BS_UNROLL for (int i = 0; i < 2; ++i) {
          pair.at[i] = narrow<Element>(activate(sums_[eight / 2][n][eight % 2 * 2 + i] + bias[i], job.relu));
        }
        packet_at<Element, 2>(column + eight * 8 * row_bytes) = pair;
      }
    }
  }

 private:
  // One step ahead of their use.
  BS_DEVICE void fetch_weights() {
    BS_UNROLL for (int i = 0; i < 2; ++i) next_[i] = weights_[min(chunk_ + i, last_chunk_) * kWarpSize];
  }

  const Fragments lanes_{};
  const Weights* const weights_;
  int32_t chunk_;
  const int32_t last_chunk_;
  const bool has_last_row_tile_;
  Weights next_[2];
  float sums_[kRowTiles][kOctets][4] = {};
};

template <typename Element, int kOctets, int kStrips, int kResident>
__global__ void __launch_bounds__(kStrips* kWarpSize, kResident)
    mma_convolve_kernel(const Convolution job, const Cells cells, const Staging staging, const void* packed) {
  require_sm_80();
  constexpr int kThreads = kStrips * kWarpSize;
  using Warp = Strip<Element, kOctets>;
  char* const shared = dynamic_shared();
  auto* const row_offsets = reinterpret_cast<int32_t*>(shared);  // as [row of a row tile][row tile]
  auto* const source_offsets = reinterpret_cast<int64_t*>(shared + kSourceOffsetsAt);
  auto* const result_offsets = reinterpret_cast<int64_t*>(shared + staging.result_offsets_at);
  auto* const tap_offsets = reinterpret_cast<int32_t*>(shared + staging.tap_offsets_at);
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;

  int32_t panel_number;
  const Tile tile = block_tile(job, panel_number);
  const PhaseTaps taps(job.image, tile.phase);
  const Panel panel = cells.panels[panel_number];
  const int32_t source_count = taps.count > 0 ? panel.source_count : 0;
  const Octet* const sources = cells.sources + panel.first_source;
  const auto mover = [&](int32_t first) {
    const uint32_t wanted = (1u << min(staging.octets, source_count - first)) - 1;
    return Mover<Element, kThreads>(job.source, cells, sources + first, staging.octets, wanted);
  };
  const auto buffer = [&](int which) {
    return Rows{shared + staging.buffers_at + which * staging.buffer_bytes, staging.halo.slots, staging.row_bytes,
                source_offsets};
  };

  auto reader = mover(0);
  for (int32_t slot = threadIdx.x; slot < staging.halo.slots; slot += kThreads) {
    source_offsets[slot] = slot_offset(job.image, staging.halo, tile, taps, job.source, slot);
  }
  __syncthreads();
  reader.start_reading(buffer(0));

  if (threadIdx.x < kTilePositions) {
    result_offsets[threadIdx.x] = tile.result_offset(job.image, job.result, tile.position(job.image, threadIdx.x));
    row_offsets[threadIdx.x % 16 * kRowTiles + threadIdx.x / 16] =
        position_slot(job.image, staging.halo, threadIdx.x) * staging.row_bytes;
  }
  for (int32_t tap = threadIdx.x; tap < taps.count; tap += kThreads) {
    int32_t ranks[3];
    taps.split(tap, ranks);
    tap_offsets[tap] = tap_slot(job.image, staging.halo, taps, ranks) * staging.row_bytes;
  }
  const int32_t first_slice = taps.before * cells.count + cells.first_cells[panel_number * kStrips + warp] * taps.count;
  Warp strip(job.image, static_cast<const typename Warp::Weights*>(packed), first_slice,
             cells.count * job.image.magic_trs[0].divisor);

  for (int32_t first = 0, which = 0; first < source_count; first += staging.octets, which ^= 1) {
    const bool feeds =
        lane < staging.octets && first + lane < source_count && (sources[first + lane].strips >> warp & 1);
    wait_for_copies();
    reader.finish_reading(buffer(which));
    __syncthreads();  // this buffer is full, and no warp still reads the other
    if (first + staging.octets < source_count) {
      reader = mover(first + staging.octets);
      reader.start_reading(buffer(which ^ 1));
    }
    strip.multiply(buffer(which).start, __ballot_sync(~0u, feeds), row_offsets, tap_offsets, taps.count);
  }

  // Results pass through shared memory, so that they leave in whole sectors.
  const Octet* const results = cells.results + panel_number * kStrips * kOctets;
  const Rows rows{buffer(0).start, kTilePositions, padded_row_bytes(kStrips * kOctets, sizeof(Element)),
                  result_offsets};
  const Mover<Element, kThreads> writer(job.result, cells, results, kStrips * kOctets, ~0u);
  __syncthreads();
  strip.store(job, cells, results + warp * kOctets, rows.start + warp * kOctets * 8 * sizeof(Element), rows.bytes);
  __syncthreads();
  writer.write(rows);
}

}  // namespace

void mma_convolve(const Queue& queue, int32_t dtype, int shape, const Convolution& job, const Cells& cells,
                  const Staging& staging, const void* packed) {
  with_element<false>(dtype, [&](auto element) {
    with_shape(shape, [&](auto index) {
      constexpr MmaShape kShape = kMmaShapes[decltype(index)::value];
      const auto kernel = mma_convolve_kernel<decltype(element), kShape.octets, kShape.strips, kShape.convolve_blocks>;
      const int threads = kShape.strips * kWarpSize;
      for_each_grid(queue, job, [&](const Convolution& part, int64_t x, int64_t y) {
        launch(queue, kernel, x, y, threads, staging.shared_bytes, part, cells, staging, packed);
      });
    });
  });
}

}  // namespace blocksparse::cuda
