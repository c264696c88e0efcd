// The C API's errors and plans.
#include <cstdio>

#include "core/plan.h"

using namespace blocksparse;

namespace {

thread_local char last_error[1024];

std::string_view view(const void* bytes, size_t size) {
  require(bytes, "the tables are null");
  return {static_cast<const char*>(bytes), size};
}

bs_channel_info describe(const Sizes& sizes) { return {sizes.in_channels, sizes.out_channels, sizes.pairs}; }

}  // namespace

bs_status blocksparse::remember_error(bs_status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

const char* bs_last_error() { return last_error; }

bs_status bs_plan_create(const void* channel_tables, size_t channel_bytes, const void* image_tables, size_t image_bytes,
                         bs_plan** plan) {
  return guarded([&] {
    require(plan, "plan is null");
    *plan = new bs_plan(view(channel_tables, channel_bytes), view(image_tables, image_bytes));
  });
}

bs_status bs_plan_derive(const void* channel_tables, size_t channel_bytes, const bs_axis axes[3], bs_plan** plan) {
  return guarded([&] {
    require(axes && plan, "axes or plan is null");
    *plan = new bs_plan(view(channel_tables, channel_bytes),
                        derive_image_tables(axes, read_sizes(Directory(channel_tables, channel_bytes)).pairs));
  });
}

bs_status bs_plan_set_routes(bs_plan* plan, const void* route_tables, size_t route_bytes) {
  return guarded([&] {
    require(plan && !plan->routes, "plan is null, or has its routes already");
    if (route_bytes > 0) plan->set_routes(view(route_tables, route_bytes));
  });
}

void bs_plan_destroy(bs_plan* plan) { delete plan; }

bs_status bs_plan_describe(const bs_plan* plan, bs_plan_info* info) {
  return guarded([&] {
    require(plan && info, "plan or info is null");
    info->channels = describe(plan->channels->sizes);
    for (int index = 0; index < 3; ++index) {
      const AxisRow& axis = plan->image.mpq.axes[index];
      info->filter_size[index] = axis.filter_size;
      info->input_size[index] = axis.source_size;
      info->output_size[index] = axis.result_size;
    }
  });
}

bs_status bs_plan_image_tables(const bs_plan* plan, const void** tables, size_t* bytes) {
  return guarded([&] {
    require(plan && tables && bytes, "plan, tables or bytes is null");
    *tables = plan->image.store.bytes().data();
    *bytes = plan->image.store.bytes().size();
  });
}

bs_status bs_channel_tables_describe(const void* channel_tables, size_t channel_bytes, bs_channel_info* info) {
  return guarded([&] {
    require(info, "info is null");
    *info = describe(read_sizes(Directory(channel_tables, channel_bytes)));
  });
}

bs_status bs_prepared_create(bs_prepared** prepared) {
  return guarded([&] {
    require(prepared, "prepared is null");
    *prepared = new bs_prepared;
  });
}

void bs_prepared_destroy(bs_prepared* prepared) { delete prepared; }

int64_t bs_prepared_packings(const bs_prepared* prepared) { return prepared ? prepared->constructions() : 0; }
