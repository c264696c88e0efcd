// Compiled once for each instruction set, whose name is BS_ISA.
#include "cpu/kernels.h"

#include "cpu/kernels/images.h"
#include "cpu/kernels/patches.h"
#include "cpu/kernels/products.h"
#include "cpu/kernels/strips.h"
#include "cpu/kernels/weights.h"
#include "cpu/kernels/winograd.h"

#define BS_PASTE(a, b) a##b
#define BS_KERNELS(isa) BS_PASTE(kernels_, isa)

namespace blocksparse::cpu {
namespace {

template <typename Element, typename Real = RealOf<Element>>
constexpr Kernels kKernels{
    kLanes<Real>,
    sizeof(Real),
    kTileRows,
    kMultiplyVectors,
    {pack_channels_first<Element>, pack_channels_last<Element>},
    {unpack_channels_first<Element>, unpack_channels_last<Element>},
    pack_weights<Element>,
    unpack_weights<Element>,
    multiply<Real>,
    correlate<Real>,
    add<Real>,
    winograds<Element>(std::make_index_sequence<sizeof kWinogradSizes / sizeof *kWinogradSizes>{}),
    in_place_kernels<Element>(),
    kPatchKernels,
};

}  // namespace

const Kernels BS_KERNELS(BS_ISA)[4] = {kKernels<float>, kKernels<Float16>, kKernels<BFloat16>, kKernels<double>};

}  // namespace blocksparse::cpu
