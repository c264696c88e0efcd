// Puts the filter into the order of mma's B fragments, as [phase][block][tap][16 bytes of sources][lane][block row].
// A warp of mma_convolve then reads its weights front to back, straight into registers. A thread block packs one slice.
#include "gpu/cuda/common/launching.cuh"
#include "gpu/cuda/common/tiles.cuh"
#include "gpu/cuda/mma/kernels.h"

namespace blocksparse::cuda {
namespace {

template <typename Element>
__global__ void pack_weights_kernel(const Image image, const TiledBsr matrix, int32_t warp_rows, const Element* filter,
                                    uint32_t* packed) {
  int32_t block = blockIdx.x, ranks[3], phase[3];
  split_tap(image, peel(block, image.magic_trs[0]), ranks);
  const FilterTap tap(image, ranks);
  BS_UNROLL for (int axis = 0; axis < 3; ++axis) {
    int32_t first_result = image.runs[image.phases[axis][0] + ranks[axis]].first_result;
    phase[axis] = peel(first_result, image.by_result_step[axis]);
  }
  const PhaseTaps taps(image, phase);
  int32_t rank = 0;
  BS_UNROLL for (int axis = 0; axis < 3; ++axis) {
    rank = rank * taps.runs[axis] + image.phases[axis][0] + ranks[axis] - taps.first_run[axis];
  }

  const int row = threadIdx.x % warp_rows, lane = threadIdx.x / warp_rows % kWarpSize;
  const auto weight = [&](int source) {
    const int32_t pair = matrix.pairs[((block * warp_rows + row) * 8 + source) * 8 + lane / 4];
    return pair >= 0 && tap.is_live ? filter[pair * image.magic_trs[0].divisor + tap.index] : Element{};
  };
  uint32_t word;
  if constexpr (std::is_same_v<Element, float>) {
    word = round_to_tf32(__float_as_uint(weight(threadIdx.x / (warp_rows * kWarpSize) * 4 + lane % 4)));
  } else {
    word = weight(lane % 4 * 2).bits | uint32_t{weight(lane % 4 * 2 + 1).bits} << 16;
  }
  packed[(taps.before * matrix.block_count + block * taps.count + rank) * blockDim.x + threadIdx.x] = word;
}

}  // namespace

void pack_weights(const Queue& queue, int32_t dtype, int shape, const Image& image, const TiledBsr& matrix,
                  const void* filter, void* packed) {
  with_element<false>(dtype, [&](auto element) {
    using Element = decltype(element);
    const int32_t warp_rows = kMmaShapes[shape].warp_rows;
    launch(queue, pack_weights_kernel<Element>, int64_t{matrix.block_count} * image.magic_trs[0].divisor, 1,
           warp_rows * 16 * sizeof(Element), 0, image, matrix, warp_rows, static_cast<const Element*>(filter),
           static_cast<uint32_t*>(packed));
  });
}

}  // namespace blocksparse::cuda
