#include "gpu/cudnn/layout.h"

#include <numeric>
#include <utility>

#include "core/arithmetic.h"
#include "gpu/cuda/common/memory.h"

namespace blocksparse::cudnn {
namespace {

using cuda::kScratchAlignment;

// Reads strides, dilations and padding back from the runs, which also serves a size that the planner never saw.
Window window_of(const ImageGrid& image) {
  Window window;
  for (int axis = 0; axis < 3; ++axis) {
    const AxisRow& row = image.axes[axis];
    const Table<Run> runs = image.runs_of(axis, 0);
    const auto offset = [&](int64_t tap) {
      return runs[tap].first_source - int64_t{runs[tap].first_result} * row.source_step;
    };
    const int64_t dilation = runs.size > 1 ? offset(1) - offset(0) : 1, before = -offset(0);
    for (int64_t tap = 0; tap < runs.size; ++tap) {
      if (runs[tap].count == 0 || runs[tap].tap != tap || dilation < 1 || offset(tap) != tap * dilation - before) {
        fail(BS_UNAVAILABLE, "part of the filter never lands in the image");
      }
    }
    // Any padding behind that leaves less than a stride over gives the same output. More engines take an even one.
    const int64_t least_after =
        (row.result_size - int64_t{1}) * row.source_step + offset(runs.size - 1) + 1 - row.source_size;
    const int64_t after = std::clamp(before, least_after, least_after + row.source_step - 1);
    if (before < 0 || after < 0) fail(BS_UNAVAILABLE, "cuDNN has no negative padding");
    window.input_size[axis] = row.source_size;
    window.output_size[axis] = row.result_size;
    window.filter_size[axis] = row.filter_size;
    window.strides[axis] = row.source_step;
    window.dilations[axis] = dilation;
    window.pad_before[axis] = before;
    window.pad_after[axis] = after;
  }
  return window;
}

int64_t extended(int64_t bytes, int64_t more) {
  if (more > (int64_t{1} << 61) - bytes) fail(BS_UNAVAILABLE, "the copies would exceed 2^61 bytes");
  return round_up(bytes + more, kScratchAlignment);
}

}  // namespace

Layout::Layout(const bs_plan& plan, const Problem& call, const EngineRules& rules) : has_rest(plan.rest) {
  const Window window = window_of(plan.image.mpq);
  const int64_t element = element_bytes(call.dtype);
  for (const CudnnCall& route : plan.routes->calls) {
    const Table<int32_t> blocks = plan.routes->blocks_of(route);
    const Block& block = plan.channels->fprop.blocks[blocks[0]];
    calls.push_back({{call, window, blocks.size, block.input_count, block.output_count, rules},
                     add_side(plan, blocks, true),
                     add_side(plan, blocks, false),
                     filter_elements * element});
    add_weights(plan, blocks, call.layout == BS_CHANNELS_LAST);
  }
  rest_filter_offset = filter_elements * element;
  add_weights(plan, table_of(plan.routes->other_blocks), false);
  bytes = extended(0, filter_elements * element);
  place_copies(plan, call);
  if (call.pass != BS_UPDAT) list_terms(plan, call);
}

Layout::Layout(const bs_plan& plan, const Problem& call, const EngineRules& rules, int32_t groups) {
  const ChannelGrid& grid = plan.channels->fprop;
  const int32_t inputs = grid.source_channels / groups;
  calls.push_back({{call, window_of(plan.image.mpq), groups, inputs, grid.result_channels / groups, rules},
                   add_whole_side(plan, call, true),
                   add_whole_side(plan, call, false),
                   0});
  first_pairs.resize(int64_t{grid.result_channels} * inputs, -1);
  for (const Block& block : grid.blocks) {
    int32_t pair = block.first_pair;
    for (const int32_t output : grid.channels.slice(block.first_channel + block.input_count, block.output_count)) {
      for (const int32_t input : grid.channels.slice(block.first_channel, block.input_count)) {
        if (const int32_t other = std::exchange(first_pairs[output * inputs + input % inputs], pair); other >= 0) {
          next_pairs.resize(plan.channels->sizes.pairs, -1);
          next_pairs[pair] = other;
        }
        ++pair;
      }
    }
  }
  filter_elements = first_pairs.size() * plan.image.mpq.taps();
  bytes = extended(0, filter_elements * element_bytes(call.dtype));
  place_copies(plan, call);
  if (call.pass != BS_UPDAT) list_terms(plan, call);
}

// A source that is in no block may hold NaNs, which must reach no result. So one that is takes its place.
Side Layout::add_whole_side(const bs_plan& plan, const Problem& call, bool of_inputs) {
  const ChannelGrid& grid = of_inputs ? plan.channels->fprop : plan.channels->bprop;
  const Side side{int32_t(channels.size()), grid.source_channels};
  channels.resize(side.first_channel + side.channel_count, grid.channels[grid.view({0, 0, 0}).first_source]);
  int32_t* const own = &channels[side.first_channel];
  if (call.pass != (of_inputs ? BS_FPROP : BS_BPROP)) std::iota(own, own + side.channel_count, 0);
  for (int32_t index = 0; index < grid.blocks.size; ++index) {
    const BlockView block = grid.view({index, 0, 0});
    for (const int32_t channel : grid.channels.slice(block.first_source, block.source_count)) own[channel] = channel;
  }
  return side;
}

void Layout::add_weights(const bs_plan& plan, Table<int32_t> blocks, bool inputs_last) {
  const int32_t taps = plan.image.mpq.taps();
  for (int32_t index : blocks) {
    const Block& block = plan.channels->fprop.blocks[index];
    const int32_t count = block.input_count * block.output_count * taps;
    moves.push_back({filter_elements, block.first_pair * taps, count, block.input_count, inputs_last});
    filter_elements += count;
  }
  filter_elements = round_up(filter_elements, kScratchAlignment / 2);
}

Side Layout::add_side(const bs_plan& plan, Table<int32_t> blocks, bool of_inputs) {
  const ChannelGrid& grid = of_inputs ? plan.channels->fprop : plan.channels->bprop;
  const size_t first = channels.size();
  for (int32_t index : blocks) {
    const BlockView block = grid.view({index, 0, 0});
    const Table<int32_t> listed = grid.channels.slice(block.first_source, block.source_count);
    channels.insert(channels.end(), listed.begin(), listed.end());
  }
  return {static_cast<int32_t>(first), static_cast<int32_t>(channels.size() - first)};
}

// What a call reads is gathered just before it, so calls share that room. What it writes stays until all are done.
void Layout::place_copies(const bs_plan& plan, const Problem& call) {
  int64_t end = bytes;
  for (const bool is_written : {true, false}) {
    for (CallLayout& route : calls) {
      int64_t next = bytes;
      for (const bool is_input : {true, false}) {
        if (is_written != (call.pass == (is_input ? BS_BPROP : BS_FPROP))) continue;
        Side& side = is_input ? route.input : route.output;
        bool is_whole =
            side.channel_count == (is_input ? plan.channels->sizes.in_channels : plan.channels->sizes.out_channels);
        for (int32_t i = 0; i < side.channel_count; ++i) is_whole &= channels[side.first_channel + i] == i;
        if (is_whole && (!is_written || (calls.size() == 1 && !has_rest))) continue;
        const int64_t positions = is_input ? plan.image.mpq.source_positions() : plan.image.mpq.result_positions();
        side.offset = next;
        next = extended(next, checked_product("a copy for cuDNN",
                                              {call.batch, positions, side.channel_count, element_bytes(call.dtype)}));
      }
      end = std::max(end, next);
      if (is_written) bytes = end;
    }
  }
  bytes = end;
}

void Layout::list_terms(const bs_plan& plan, const Problem& call) {
  std::vector<std::pair<int32_t, cuda::Term>> listed;
  for (const CallLayout& route : calls) {
    const Side& side = call.pass == BS_FPROP ? route.output : route.input;
    for (int32_t column = 0; column < side.channel_count && !side.is_in_place(); ++column) {
      listed.push_back({channels[side.first_channel + column],
                        {side.offset / element_bytes(call.dtype), side.channel_count, column}});
    }
  }
  std::stable_sort(listed.begin(), listed.end(), [](const auto& a, const auto& b) { return a.first < b.first; });
  first_terms.resize(plan.channel_grid(call.pass).result_channels + 1);
  for (const auto& [channel, term] : listed) {
    ++first_terms[channel + 1];
    terms.push_back(term);
  }
  std::partial_sum(first_terms.begin(), first_terms.end(), first_terms.begin());
}

}  // namespace blocksparse::cudnn
