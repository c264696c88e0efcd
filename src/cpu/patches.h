// Winograd's algorithm along both axes of a channels-last image, with vectors along the channels.
#pragma once

#include "cpu/isa.h"
#include "cpu/pass.h"
#include "cpu/patch_axis.h"
#include "cpu/strips.h"

namespace blocksparse::cpu {

// A task is a group of strips and a share of the bands.
struct PatchChoice {
  std::array<PatchAxis, 2> axes;
  int64_t samples;
  std::array<int64_t, 2> lengths;  // of a band
  const StripGrouping* grouping;
  int64_t shares;
  int32_t workers;
  bool has_own_weights;  // as in Choice
  double cycles;         // on the scale of Choice::cycles
};

std::optional<PatchChoice> choose_patches(const StripTiling& strips, const ImageGrid& image, const Kernels& kernels,
                                          const Problem& call, int32_t threads);

std::shared_ptr<const Pass> make_patch_pass(const bs_plan& plan, const Problem& call, const Isa& isa,
                                            std::shared_ptr<const StripTiling> strips, PatchChoice choice);

}  // namespace blocksparse::cpu
