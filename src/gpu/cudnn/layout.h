// What a call on cuDNN copies, and where in its scratch: all but the workspace, which comes last.
#pragma once

#include <vector>

#include "core/plan.h"
#include "gpu/cudnn/copies.h"
#include "gpu/cudnn/engines.h"

namespace blocksparse::cudnn {

// A call's input or output, or its gradient.
struct Side {
  bool is_in_place() const { return offset < 0; }

  int32_t first_channel, channel_count;  // in Layout::channels
  int64_t offset = -1;                   // of its copy, in bytes
};

struct CallLayout {
  GroupedConvolution convolution;
  Side input, output;
  int64_t filter_offset;
};

struct Layout {
  // Of the plan's routes. Both throw BS_UNAVAILABLE for a geometry that cuDNN cannot express.
  Layout(const bs_plan& plan, const Problem& call, const EngineRules& rules);
  // Of the equivalent convolution with this many groups, each of which must hold its blocks whole.
  Layout(const bs_plan& plan, const Problem& call, const EngineRules& rules, int32_t groups);

  bool is_equivalent() const { return !first_pairs.empty(); }

  std::vector<CallLayout> calls;
  std::vector<int32_t> channels;
  std::vector<cuda::WeightMove> moves;           // to a copy of the filter, at the start of the scratch
  std::vector<int32_t> first_pairs, next_pairs;  // or for an equivalent, as in cuda::Spreading
  int64_t filter_elements = 0, rest_filter_offset = 0;
  bool has_rest = false;
  std::vector<int32_t> first_terms;
  std::vector<cuda::Term> terms;
  int64_t bytes = 0;

 private:
  void add_weights(const bs_plan& plan, Table<int32_t> blocks, bool inputs_last);
  Side add_side(const bs_plan& plan, Table<int32_t> blocks, bool of_inputs);
  Side add_whole_side(const bs_plan& plan, const Problem& call, bool of_inputs);
  void place_copies(const bs_plan& plan, const Problem& call);
  void list_terms(const bs_plan& plan, const Problem& call);
};

}  // namespace blocksparse::cudnn
