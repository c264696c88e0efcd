// ChannelsLast and ChannelsFirst move the channels of a float32 tensor from axis 1 to the end, and back. The runtime's
// own Transpose does that on one thread.
#include <algorithm>

#include "blocksparse_layers.h"
#include "onnxruntime/operator.h"

namespace blocksparse::ort {
namespace {

template <bs_layout kLayout>
class MoveChannels final : public Kernel {
 public:
  explicit MoveChannels(const Node&) {}

  void run(const Run& run) const override {
    const Tensor x = run.input(0);
    require(x.shape.size() >= 3, "the input must have 3 axes or more, got ", x.shape.size());
    Shape shape = x.shape;
    const auto cut = kLayout == BS_CHANNELS_LAST ? shape.begin() + 2 : shape.end() - 1;
    const int64_t rows = element_count({shape.begin() + 1, cut}), columns = element_count({cut, shape.end()});
    std::rotate(shape.begin() + 1, cut, shape.end());
    const Tensor y = run.output(shape);
    check(bs_transpose(x.as<float>(), shape[0], rows, columns, y.as<float>(), &run.threads));
  }
};

const Registration kChannelsLast(
    {"ChannelsLast", /*format_version=*/1, {{kFloat32}}, kFloat32, make_kernel<MoveChannels<BS_CHANNELS_LAST>>});
const Registration kChannelsFirst(
    {"ChannelsFirst", /*format_version=*/1, {{kFloat32}}, kFloat32, make_kernel<MoveChannels<BS_CHANNELS_FIRST>>});

}  // namespace
}  // namespace blocksparse::ort
