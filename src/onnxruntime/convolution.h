// The core's objects that a convolution's node keeps from run to run.
#pragma once

#include <string>

#include "core/cache.h"
#include "onnxruntime/runtime.h"

namespace blocksparse::ort {

struct Convolution {
  Convolution(const std::string& tables, const bs_window& window) {
    const bs_convolution_spec spec{{tables.data(), tables.size()}, {}, {}, &window};
    bs_convolution* made;
    check(bs_convolution_create(&spec, &made));
    handle.reset(made);
  }

  Owned<bs_convolution> handle{nullptr, bs_convolution_destroy};
};

// auto_pad and output_shape make the padding depend on the image's size.
class ConvolutionsByPadding {
 public:
  std::shared_ptr<const Convolution> get(const std::string& tables, const bs_window& window) const {
    const auto& sides = window.padding;
    const Cache::Key key{sides[0][0], sides[0][1], sides[1][0], sides[1][1], sides[2][0], sides[2][1]};
    return cache_.get<Convolution>(key, tables, window);
  }

 private:
  static constexpr size_t kPaddings = 8;
  const Cache cache_{kPaddings};
};

inline Owned<bs_prepared> make_prepared() {
  bs_prepared* prepared;
  check(bs_prepared_create(&prepared));
  return {prepared, bs_prepared_destroy};
}

}  // namespace blocksparse::ort
