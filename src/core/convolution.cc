#include "core/convolution.h"

namespace blocksparse {
namespace {

std::shared_ptr<const bs_plan> make_plan(const ChannelPlan& channels, std::string_view image_tables,
                                         std::string_view route_tables) {
  auto plan = std::make_shared<bs_plan>(channels.store.bytes(), image_tables);
  if (!route_tables.empty()) plan->set_routes(route_tables);
  return plan;
}

struct Derived {
  Derived(const ChannelPlan& channels, const Window& window, const ImageSize& input_size, std::string_view route_tables)
      : plan(make_plan(channels, derive_image_tables(window.axes(input_size).data(), channels.sizes.pairs),
                       route_tables)) {}

  std::shared_ptr<const bs_plan> plan;
};

}  // namespace

std::string_view view_of(const bs_bytes& bytes) {
  require(bytes.data || bytes.size == 0, "the tables are null");
  return {static_cast<const char*>(bytes.data), bytes.size};
}

}  // namespace blocksparse

using namespace blocksparse;

bs_convolution::bs_convolution(const bs_convolution_spec& spec) {
  if (cpu::int8::Tables::are_in(view_of(spec.channel_tables))) {
    int8_.emplace(view_of(spec.channel_tables), spec.window);
    return;
  }
  channels_ = ChannelPlan::shared(view_of(spec.channel_tables));
  if (spec.image_tables.size > 0 || !spec.window) {
    only_plan_ = make_plan(*channels_, view_of(spec.image_tables), view_of(spec.route_tables));
  }
  shapes_.emplace(channels_->sizes, spec.window, only_plan_.get());
  if (only_plan_ || spec.route_tables.size == 0) return;
  route_tables_ = RoutePlan(view_of(spec.route_tables), *channels_).store.bytes();  // damage shows now
}

const Shapes& bs_convolution::shapes() const {
  require(shapes_.has_value(), "this function takes no int8 convolution");
  return *shapes_;
}

std::shared_ptr<const bs_plan> bs_convolution::plan_for(const ImageSize& input_size) const {
  if (only_plan_) return only_plan_;
  const Window& window = *shapes().window();
  require(std::count(input_size.begin(), input_size.end(), BS_UNKNOWN) == 0,
          "the size of the input image must be known, got ", Dimensions(input_size));
  const Cache::Key key{input_size[0], input_size[1], input_size[2]};
  return derived_.get<Derived>(key, *channels_, window, input_size, route_tables_)->plan;
}
