// Fills in LoneResultKernels.
#include "cpu/common/kernels/epilogue.h"
#include "cpu/screening/kernels.h"

namespace blocksparse::cpu {
namespace {

// Adds the products of one weight, whose tap has these three runs.
template <typename Element>
void add_tap(const LoneResult& job, const Element* channel, float weight, Run depth, Run height, Run width) {
  const AxisRow z = job.image.axes[0], y = job.image.axes[1], x = job.image.axes[2];
  const int64_t step = job.source_steps.position;
  for (int64_t i = 0; i < depth.count; ++i) {
    const int64_t source_plane = depth.first_source + i * z.source_step;
    const int64_t result_plane = depth.first_result + i * z.result_step;
    for (int64_t j = 0; j < height.count; ++j) {
      const int64_t source_row = source_plane * y.source_size + height.first_source + j * y.source_step;
      const int64_t result_row = result_plane * y.result_size + height.first_result + j * y.result_step;
      const Element* sources = channel + (source_row * x.source_size + width.first_source) * step;
      float* sums = job.sums + result_row * x.result_size + width.first_result;
      for (int64_t k = 0; k < width.count; ++k) {
        sums[k * x.result_step] += weight * load_one(sources + k * x.source_step * step);
      }
    }
  }
}

template <typename Element>
void add_pair(const LoneResult& job, const Element* channel, const Element* weights) {
  for (int64_t i = 0; i < job.runs[0].size; ++i) {
    for (int64_t j = 0; j < job.runs[1].size; ++j) {
      for (int64_t k = 0; k < job.runs[2].size; ++k) {
        const Run depth = job.runs[0][i], height = job.runs[1][j], width = job.runs[2][k];
        const int32_t row = depth.tap * job.image.axes[1].filter_size + height.tap;
        const float weight = load_one(weights + row * job.image.axes[2].filter_size + width.tap);
        if (width.count > 0) add_tap(job, channel, weight, depth, height, width);
      }
    }
  }
}

template <typename Element>
void store_sums(const LoneResult& job) {
  const int32_t channel = job.grid.results[job.item.first_result + job.row];
  const auto finisher = Finisher<Element>::along_positions(job.epilogue, channel);
  const LoneResult::Steps steps = job.result_steps;
  for (int64_t done = 0; done < job.positions; done += kFloats) {
    const int64_t first = steps.start + channel * steps.channel + done * steps.position;
    const int lanes = smaller<int64_t>(kFloats, job.positions - done);
    Floats values = load(job.sums + done);
    finisher.template finish<1>(&values, [&](const Element* tensor, int) {
      Floats gathered{};
      for (int lane = 0; lane < lanes; ++lane) gathered[lane] = load_one(tensor + first + lane * steps.position);
      return gathered;
    });
    Element* results = static_cast<Element*>(job.result) + first;
    for (int lane = 0; lane < lanes; ++lane) store_one(results + lane * steps.position, values[lane]);
  }
}

template <typename Element>
void compute(const LoneResult& job) {
  for (int64_t done = 0; done < job.positions; done += kFloats) store(job.sums + done, Floats{});
  const Element* sample = static_cast<const Element*>(job.source) + job.source_steps.start;
  for (int32_t index = 0; index < job.item.link_count; ++index) {
    const Link& link = job.grid.links[job.item.first_link + index];
    const BlockView block = job.grid.view(link);
    const int64_t first = block.first_pair + int64_t{job.grid.places[link.first_place + job.row]} * block.result_step;
    for (int64_t source = 0; source < block.source_count; ++source) {
      add_pair(job, sample + job.grid.channels[block.first_source + source] * job.source_steps.channel,
               static_cast<const Element*>(job.filter) + (first + source * block.source_step) * job.taps);
    }
  }
  store_sums<Element>(job);
}

}  // namespace

template <>
const LoneResultKernels& compiled<LoneResultKernels, kThisIsa>(int32_t dtype) {
  return table_for(dtype, [](auto element) {
    using Element = decltype(element);
    LoneResultKernels kernels{};
    if constexpr (std::is_same_v<RealOf<Element>, float>) kernels.compute = compute<Element>;
    return kernels;
  });
}

}  // namespace blocksparse::cpu
