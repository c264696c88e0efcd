#include "gpu/cudnn/errata.h"

#include <algorithm>

namespace blocksparse::cudnn {
namespace {

constexpr int kAny = -1;
constexpr int64_t kNotFixed = INT64_MAX;

bool any_convolution(const GroupedConvolution&) { return true; }

bool is_3d(const GroupedConvolution& convolution) { return !convolution.window.is_flat(); }

bool is_3d_half_channels_first(const GroupedConvolution& convolution) {
  const Problem& call = convolution.call;
  return is_3d(convolution) && call.layout == BS_CHANNELS_FIRST &&
         (call.dtype == BS_FLOAT16 || call.dtype == BS_BFLOAT16);
}

struct Erratum {
  int64_t first_version, fixed_version;
  int architecture, pass, engine;
  bool (*concerns)(const GroupedConvolution&);
};

// NVIDIA's front end has a filter for errata but no list, so the numbers are those of PyTorch 2.14's filter.
constexpr Erratum kErrata[] = {
    // Wrong values: pytorch/pytorch#163539.
    {90800, 91500, kAny, kAny, kAny, is_3d_half_channels_first},
    {90800, 91500, kAny, BS_FPROP, 23, is_3d},
    // Wrong values: pytorch/pytorch#171747.
    {0, kNotFixed, kAny, BS_BPROP, 23, is_3d},
    // Results that differ from run to run: pytorch/pytorch#189207.
    {92301, 92400, 86, BS_FPROP, 5, any_convolution},
    // Illegal accesses, in a cuBLAS before 13.6.1, whose version we do not know: pytorch/pytorch#191701.
    {92300, kNotFixed, 120, BS_FPROP, 58, any_convolution},
    {92300, kNotFixed, 120, BS_BPROP, 63, any_convolution},
    {92300, kNotFixed, 120, BS_UPDAT, 63, any_convolution},
};

}  // namespace

bool is_known_faulty(const GroupedConvolution& convolution, int64_t engine, int64_t version) {
  const auto matches = [](int listed, int64_t actual) { return listed == kAny || listed == actual; };
  return std::any_of(std::begin(kErrata), std::end(kErrata), [&](const Erratum& erratum) {
    return erratum.first_version <= version && version < erratum.fixed_version &&
           matches(erratum.architecture, convolution.rules.architecture) &&
           matches(erratum.pass, convolution.call.pass) && matches(erratum.engine, engine) &&
           erratum.concerns(convolution);
  });
}

}  // namespace blocksparse::cudnn
