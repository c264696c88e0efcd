// 1-D Winograd: direct convolution on planes that are transformed along the height. Each point is a direct convolution
// along the other axes, so this takes any map and either layout.
#pragma once

#include "cpu/common/winograd.h"
#include "cpu/direct/choose.h"

namespace blocksparse::cpu {

std::shared_ptr<const Pass> make_winograd_1d_pass(const Request& request, BandChoice choice, const WinogradSize& size);

}  // namespace blocksparse::cpu
