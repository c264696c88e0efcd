#include "gpu/cudnn/execution.h"

#include "gpu/cuda/common/spreading.h"

namespace blocksparse::cudnn {
namespace {

constexpr char kFormat[] = "cudnn";

// The copy's order follows from the routes or the groups, which the map alone does not fix.
int64_t variant_of(const bs_plan& plan, const Layout& layout) {
  if (layout.is_equivalent()) return layout.calls[0].convolution.groups;
  return std::hash<std::string_view>{}(plan.routes->store.bytes());
}

std::shared_ptr<const cuda::Candidate> rest_candidate(const cuda::Request& whole) {
  return gpu::ranked_candidates({*whole.plan.rest, whole.problem, whole.device, whole.allow_tf32}).front();
}

}  // namespace

int64_t rest_bytes(const Layout& layout, const cuda::Request& request) {
  return layout.has_rest ? rest_candidate(request)->scratch_bytes : 0;
}

Execution::Execution(const bs_plan& plan, const Problem& call, const bs_cuda_context& context, const Layout& layout)
    : plan_(plan),
      call_(call),
      layout_(layout),
      facts_(cuda::device_facts()),
      rest_(layout.has_rest
                ? rest_candidate({plan, call, facts_.description, context.allow_tf32 != 0})->schedule(context)
                : nullptr),
      channels_(context, layout.channels),
      moves_(context, layout.moves),
      first_terms_(context, layout.first_terms),
      terms_(context, layout.terms),
      first_pairs_(context, layout.first_pairs),
      next_pairs_(context, layout.next_pairs),
      filter_(plan, call, context, kFormat, variant_of(plan, layout),
              layout.filter_elements * element_bytes(call.dtype)) {}

cuda::ImageShape Execution::shape(bool of_inputs) const {
  const ImageGrid& image = plan_.image.mpq;
  return {call_.batch, of_inputs ? image.source_positions() : image.result_positions(),
          call_.layout == BS_CHANNELS_LAST};
}

// Where cuDNN finds a side: the tensor itself, or a copy, which is filled if the pass reads it.
void* Execution::prepare(const cuda::Queue& queue, const Side& side, bool is_input, const void* tensor,
                         char* scratch) const {
  if (side.is_in_place()) return const_cast<void*>(tensor);
  if (call_.pass != (is_input ? BS_BPROP : BS_FPROP)) {
    const Sizes& sizes = plan_.channels->sizes;
    cuda::gather_channels(queue, call_.dtype, shape(is_input), tensor,
                          is_input ? sizes.in_channels : sizes.out_channels,
                          {channels_.rows<int32_t>() + side.first_channel, side.channel_count}, scratch + side.offset);
  }
  return scratch + side.offset;
}

// To cuDNN's copy, or for the filter gradient from it.
void Execution::move_weights(const cuda::Queue& queue, const void* own, void* copy) const {
  const bool to_copy = call_.pass != BS_UPDAT;
  const int32_t taps = plan_.image.mpq.taps();
  if (!layout_.is_equivalent()) {
    return cuda::move_weights(queue, call_.dtype, {moves_.rows<cuda::WeightMove>(), table_of(layout_.moves).size},
                              layout_.filter_elements, taps, to_copy, const_cast<void*>(own), copy);
  }
  const cuda::Spreading job{first_pairs_.rows<int32_t>(),
                            layout_.next_pairs.empty() ? nullptr : next_pairs_.rows<int32_t>(),
                            int32_t(layout_.filter_elements),
                            make_magic(layout_.calls[0].convolution.group_inputs),
                            make_magic(taps),
                            call_.layout == BS_CHANNELS_LAST};
  if (to_copy) return cuda::spread_weights(queue, call_.dtype, job, own, copy);
  cuda::collect_weights(queue, call_.dtype, job, copy, const_cast<void*>(own));
}

void Execution::run(const Tensors& tensors, void* stream, const RunCall& run_call) const {
  const cuda::Queue queue = facts_.queue(stream);
  char *scratch = cuda::aligned(tensors.scratch), *workspace = scratch + layout_.bytes;
  const bool is_updat = call_.pass == BS_UPDAT, is_bprop = call_.pass == BS_BPROP;
  const auto packed =
      is_updat ? nullptr
               : filter_.get(tensors, stream, scratch, [&](void* to) { move_weights(queue, tensors.operand, to); });
  char* filter = is_updat ? scratch : static_cast<char*>(const_cast<void*>(packed.get()));
  char* rest_filter = filter + layout_.rest_filter_offset;
  const void* input = is_bprop ? tensors.result : tensors.source;
  const void* output = is_updat ? tensors.operand : is_bprop ? tensors.source : tensors.result;
  for (size_t index = 0; index < layout_.calls.size(); ++index) {
    const CallLayout& call = layout_.calls[index];
    run_call(index,
             {prepare(queue, call.input, true, input, scratch), filter + call.filter_offset,
              prepare(queue, call.output, false, output, scratch)},
             workspace);
  }
  if (rest_) {
    rest_->run({tensors.source,
                is_updat ? tensors.operand : rest_filter,
                is_updat ? rest_filter : tensors.result,
                {},
                workspace,
                rest_->scratch_bytes(),
                tensors.prepared,
                tensors.stall_flag},
               stream);
  }
  if (is_updat) return move_weights(queue, tensors.result, filter);

  const bool is_in_place = layout_.terms.empty();
  if (is_in_place && !has_epilogue(tensors)) return;
  cuda::combine(queue, call_.dtype,
                {shape(is_bprop), plan_.channel_grid(call_.pass).result_channels, tensors.result, is_in_place || rest_,
                 scratch, first_terms_.rows<int32_t>(), terms_.rows<cuda::Term>(), tensors.epilogue});
}

}  // namespace blocksparse::cudnn
