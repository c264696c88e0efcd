// The C API's errors, convolutions and calls.
#include <cstdio>

#include "core/dispatch.h"
#include "core/weights.h"

using namespace blocksparse;

namespace {

thread_local char last_error[1024];

void describe_result(const bs_tensor& result, bs_call* call) {
  call->result.given = true;
  call->result.dtype = result.dtype;
  call->result.rank = result.rank;
  std::copy_n(result.shape, BS_MAX_RANK, call->result.shape);
}

}  // namespace

bs_status blocksparse::remember_error(bs_status status, const char* message) noexcept {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

const char* bs_last_error() { return last_error; }

bs_status bs_convolution_create(const bs_convolution_spec* spec, bs_convolution** convolution) {
  return guarded([&] {
    require(spec && convolution, "spec or convolution is null");
    *convolution = new bs_convolution(*spec);
  });
}

void bs_convolution_destroy(bs_convolution* convolution) { delete convolution; }

bs_status bs_plan_describe(const bs_convolution* convolution, const int64_t input_size[3], bs_plan_info* info) {
  return guarded([&] {
    require(convolution && info, "convolution or info is null");
    const auto plan =
        convolution->plan_for(input_size ? ImageSize{input_size[0], input_size[1], input_size[2]} : kUnknownImageSize);
    const Sizes& sizes = plan->channels->sizes;
    const std::string_view tables = plan->image.store.bytes();
    *info = {sizes.in_channels, sizes.out_channels, sizes.pairs, {}, {}, {}, {tables.data(), tables.size()}};
    for (int index = 0; index < kImageAxes; ++index) {
      const AxisRow& axis = plan->image.mpq.axes[index];
      info->filter_size[index] = axis.filter_size;
      info->input_size[index] = axis.source_size;
      info->output_size[index] = axis.result_size;
    }
  });
}

bs_status bs_prepared_create(bs_prepared** prepared) {
  return guarded([&] {
    require(prepared, "prepared is null");
    *prepared = new bs_prepared;
  });
}

void bs_prepared_destroy(bs_prepared* prepared) { delete prepared; }

int64_t bs_prepared_packings(const bs_prepared* prepared) { return prepared ? prepared->cache.constructions() : 0; }

int64_t bs_unprepared_calls() { return unprepared_calls(); }

int64_t bs_prepared_objects() { return bs_prepared::count; }

bs_status bs_infer_result(const bs_convolution* convolution, bs_call* call) {
  return guarded([&] {
    require(convolution, "convolution is null");
    const bs_call given = read_call(call);
    const auto* int8 = convolution->int8();
    describe_result(int8 ? int8->infer_result(given) : convolution->shapes().measure(given).result, call);
  });
}

bs_status bs_infer_result_from_spec(const bs_convolution_spec* spec, bs_call* call) {
  return guarded([&] {
    require(spec && spec->window, "spec or its window is null");
    const std::string_view tables = view_of(spec->channel_tables);
    const Shapes shapes(read_sizes(Directory(tables.data(), tables.size())), spec->window, nullptr);
    describe_result(shapes.measure(read_call(call)).result, call);
  });
}

bs_status bs_scratch_bytes(const bs_convolution* convolution, const bs_call* call, size_t* bytes) {
  return guarded([&] {
    require(bytes, "bytes is null");
    const auto* int8 = convolution ? convolution->int8() : nullptr;
    *bytes = int8 ? int8->scratch_bytes(read_call(call)) : scratch_bytes({convolution, call});
  });
}

bs_status bs_run(const bs_convolution* convolution, const bs_call* call) {
  return guarded([&] {
    if (convolution && convolution->int8()) return convolution->int8()->run(read_call(call));
    run({convolution, call});
  });
}

bs_status bs_hash_weights(const bs_convolution* convolution, const bs_call* call, uint64_t* hash) {
  return guarded([&] {
    require(hash, "hash is null");
    *hash = hash_weights({convolution, call});
  });
}
