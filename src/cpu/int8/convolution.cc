#include "cpu/int8/convolution.h"

#include <cmath>

#include "core/weights.h"
#include "cpu/common/parallel.h"
#include "cpu/int8/choice.h"
#include "cpu/int8/images.h"
#include "cpu/int8/sweep.h"

namespace blocksparse::cpu::int8 {
namespace {

void check(const char* name, const bs_quantized& own, bool may_lack_scale) {
  require(std::isnormal(own.scale) ? own.scale > 0 : may_lack_scale && own.scale == 0, "the scale of ", name,
          " must be a positive number, got ", own.scale);
  require(0 <= own.zero_point && own.zero_point <= 255, "the zero point of ", name, " must be from 0 to 255, got ",
          own.zero_point);
}

const bs_window& given(const bs_window* window) {
  require(window, "an int8 convolution needs a window");
  return *window;
}

bs_tensor vector_of(int32_t dtype, int64_t length) { return {true, dtype, 1, false, {length}, {}, nullptr}; }

}  // namespace

// The weights for one instruction set, and the epilogue's constants.
struct Convolution::Prepared : Packing {
  Prepared(std::shared_ptr<const Tables> own_tables, const bs_call& call, const Kernels& kernels)
      : Packing(*own_tables, static_cast<const int8_t*>(call.operand.data), kernels), tables(std::move(own_tables)) {
    const auto [source, sums, residual, result] = call.quantization;
    const bool is_clamp = call.activation <= BS_RELU6, gives_floats = result.scale == 0;
    // A clamp works in any unit, so its values are in the result's steps from the start.
    const double steps_in_one = gives_floats ? 1 : 1.0 / result.scale, unit = is_clamp ? steps_in_one : 1;
    const double residual_step = call.residual.given ? residual.scale * unit : 0,
                 offset = -residual.zero_point * residual_step;
    rescaling.rounds_sums = sums.scale != 0;
    const double first_unit = rescaling.rounds_sums ? 1.0 / sums.scale : unit;
    for (int32_t output = 0; output < int32_t(totals.size()); ++output) {
      const auto element = [&](bs_vector vector, float absent) {
        const bool is_there = call.vectors[vector].given && output < tables->out_channels();
        return is_there ? static_cast<const float*>(call.vectors[vector].data)[output] : absent;
      };
      starts[output] += uint32_t(kernels.bias - source.zero_point) * totals[output];
      scales.push_back(double{source.scale} * element(BS_SCALE, 1) * first_unit);
      biases.push_back(element(BS_BIAS, 0) * first_unit + (rescaling.rounds_sums ? 0 : offset));
    }
    rescaling.starts = starts.data(), rescaling.scales = scales.data(), rescaling.biases = biases.data();
    rescaling.least_sum = -sums.zero_point, rescaling.most_sum = 255 - sums.zero_point;
    rescaling.sum_step = sums.scale * unit, rescaling.offset = offset, rescaling.residual_step = residual_step;
    rescaling.activation = is_clamp ? BS_LINEAR : call.activation, rescaling.slope = call.slope;
    rescaling.steps_in_one = steps_in_one / unit, rescaling.zero_point = result.zero_point;
    rescaling.least = gives_floats ? -INFINITY : -result.zero_point;
    rescaling.most = gives_floats ? INFINITY : 255 - result.zero_point;
    if (call.activation == BS_RELU || call.activation == BS_RELU6) rescaling.least = 0;
    if (call.activation == BS_RELU6) rescaling.most = std::min<float>(rescaling.most, 6 * steps_in_one);
  }

  const std::shared_ptr<const Tables> tables;  // so that no other layer gets the address that is in the key
  std::vector<float> scales, biases;
  Rescaling rescaling{};
};

class Convolution::Checked {
 public:
  Checked(const Convolution& layer, const bs_call& call)
      : kernels(current_kernels()), prepared(prepare(layer, call)), sweep(sweep_of(layer, call)) {}

  const Kernels& kernels;
  const std::shared_ptr<const Prepared> prepared;
  const Sweep sweep;

 private:
  std::shared_ptr<const Prepared> prepare(const Convolution& layer, const bs_call& call) const {
    const bs_tensor result = layer.infer_result(call);
    if (call.result.given) require_like("the result", call.result, result);
    require_data("the filter", call.operand, 1);
    for (const bs_tensor& vector : call.vectors) {
      if (vector.given) require_data("a vector of the epilogue", vector, sizeof(float));
    }
    if (!call.prepared) return std::make_shared<Prepared>(layer.tables_, call, kernels);
    const auto bits = [](const auto& value) { return __builtin_bit_cast(int64_t, value); };
    const auto& [source, sums, residual, stored] = call.quantization;
    const Cache::Key key{
        bits(layer.tables_.get()), bits(&kernels),  bits(source),       bits(sums), bits(residual), bits(stored),
        bits(call.slope),          call.activation, call.residual.given};
    return call.prepared->cache.get<Prepared>(key, layer.tables_, call, kernels);
  }

  Sweep sweep_of(const Convolution& layer, const bs_call& call) const {
    const QuadImages images("the input", call.source);
    return {*prepared, kernels, layer.window_.axes(images.size), images.batch, call.threads.count};
  }
};

Convolution::Convolution(std::string_view tables, const bs_window* window)
    : tables_(std::make_shared<Tables>(tables)), window_(given(window)) {
  require(window_.taps() == tables_->taps, "the tables have ", tables_->taps, " taps, but the window ", window_.taps());
}

bs_tensor Convolution::infer_result(const bs_call& call) const {
  require(call.pass == BS_FPROP && call.backend == BS_CPU && call.axes == BS_QUADS,
          "an int8 convolution runs only forward, on the CPU, and on images in quads");
  require_range("activation", call.activation, 0, BS_ACTIVATION_COUNT - 1);
  const QuadImages images("the input", call.source);
  require(images.quads == tables_->in_quads(), "the input must have ", tables_->in_channels, " channels in ",
          tables_->in_quads(), " quads, got ", images.quads, " quads");
  require_like("the filter", call.operand, vector_of(BS_INT8, kQuad * tables_->feeds.size()));
  for (int vector = 0; vector < BS_VECTOR_COUNT; ++vector) {
    if (!call.vectors[vector].given) continue;
    require(vector <= BS_BIAS, "an int8 convolution takes no batch norm: fold it into the scale and the bias");
    require_like(vector == BS_SCALE ? "scale" : "bias", call.vectors[vector],
                 vector_of(BS_FLOAT32, tables_->out_channels()));
  }
  check("the input", call.quantization.source, false);
  check("the sums", call.quantization.sums, true);
  check("the residual", call.quantization.residual, !call.residual.given);
  check("the result", call.quantization.result, true);
  bs_tensor result = images.after(window_, tables_->out_quads());
  if (call.residual.given) require_like("the residual", call.residual, result);
  if (call.quantization.result.scale != 0) return result;
  result.dtype = BS_FLOAT32, result.shape[0] = images.batch, result.shape[1] = tables_->out_channels();
  result.shape[--result.rank] = 0;
  return result;
}

size_t Convolution::scratch_bytes(const bs_call& call) const { return Checked(*this, call).sweep.scratch_bytes(); }

std::string Convolution::explain(const bs_call& call) const {
  const Checked checked(*this, call);
  int64_t counts[kGroupKinds] = {}, common = 0;
  for (const Visit& visit : checked.prepared->visits) {
    common += visit.common_feeds;
    for (int i = 0; i < kGroupKinds * kQuad; ++i) counts[i / kQuad] += visit.groups[i % kQuad][i / kQuad];
  }
  const std::string blocks =
      checked.prepared->is_by_quad
          ? "depthwise"
          : join(tables_->feeds.size(), " blocks, as ", common, " feeds of four outputs, ", counts[kFour], " fours, ",
                 counts[kPair], " pairs, ", counts[kLargePair], " large pairs and ", counts[kSingle], " singles");
  return join("int8 on ", checked.kernels.name, ": ", blocks, "; ", checked.sweep.describe());
}

void Convolution::run(const bs_call& call) const {
  check_threads(call.threads);
  const Checked checked(*this, call);
  require(call.result.given, "the result is not given");
  require_data("the input", call.source, kQuad);
  require_data("the result", call.result, kQuad);
  require(!overlap(call.source, call.result), "the result must not overlap the input");
  const bool gives_floats = call.result.dtype == BS_FLOAT32;
  if (call.residual.given) {
    require_data("the residual", call.residual, kQuad);
    require((call.residual.data == call.result.data && !gives_floats) || !overlap(call.residual, call.result),
            "the result must be the residual, or not overlap it");
  }
  const size_t bytes = checked.sweep.scratch_bytes();
  require(!call.scratch || call.scratch_bytes >= bytes, "the call needs ", bytes, " bytes of scratch, got ",
          call.scratch_bytes);
  const Backend::Memory own = call.scratch ? nullptr : make_cpu_backend(call)->scratch(bytes);

  const Prepared& prepared = *checked.prepared;
  Tile tile{};
  tile.weights = prepared.weights.data(), tile.offsets = prepared.offsets.data(), tile.rescaling = &prepared.rescaling;
  tile.residual = call.residual.given ? static_cast<const uint32_t*>(call.residual.data) : nullptr;
  tile.result = gives_floats ? nullptr : static_cast<uint32_t*>(call.result.data);
  tile.floats = static_cast<float*>(call.result.data), tile.channels = tables_->out_channels();
  checked.sweep.run(static_cast<const uint32_t*>(call.source.data), call.quantization.source.zero_point * 0x01010101u,
                    tile, prepared.is_by_quad ? checked.kernels.multiply_depthwise : checked.kernels.multiply,
                    own ? own.get() : call.scratch, call.threads);
}

}  // namespace blocksparse::cpu::int8
