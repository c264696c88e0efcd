#include "gpu/cudnn/routes.h"

#include <cmath>
#include <optional>

#include "gpu/cudnn/execution.h"

namespace blocksparse::cudnn {
namespace {

constexpr int kTimedRuns = 3;
constexpr const char* kMissing = "large blocks cannot go to cuDNN";

thread_local std::string report_text, warning_text;
thread_local bs_cudnn_report report{0, 0, 0, "", nullptr};

// After a report.
void warn_once(const bs_plan& plan, const std::string& cause) {
  if (plan.has_warned.exchange(true)) return;
  warning_text = "blocksparse: " + cause + ". The results are right, but may come more slowly (" + report_text + ")";
  report.warning = warning_text.c_str();
}

// One pass of a plan at one batch size, on one device, under one set of options.
class Routes final : public gpu::Contender {
 public:
  Routes(const bs_plan& plan, const Problem& call, const bs_cuda_context& context) : plan_(plan) {
    const int32_t preference = preference_of(context);
    try {
      start_on_current_device();
      is_missing_ = false;
      layout_.emplace(plan, call, rules_of(context));
      execution_.emplace(plan, call, context, *layout_);
      selector_.emplace(*layout_, execution_->rest_bytes(), context.workspace_byte_limit, nullptr);
      preferred_ = selector_->select(preference);
      is_untimed_ = preference == BS_AUTOTUNE;
    } catch (const Error& error) {
      if (error.status != BS_UNAVAILABLE) throw;
      obstacle_ = error.what();
      execution_.reset();
    }
  }

  void run(const Tensors& tensors, const bs_cuda_context& context) const override {
    if (!try_run(tensors, context)) fail(BS_UNAVAILABLE, report_text);
  }

  size_t scratch_bytes() const override {
    const std::lock_guard<std::mutex> lock(mutex_);
    return preferred_.scratch_bytes;
  }

  bool try_run(const Tensors& tensors, const bs_cuda_context& context) const {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (!obstacle_.empty()) {
      report_own_kernels(obstacle_);
      if (is_missing_) warn_once(plan_, kMissing);
      return false;
    }
    // Timing waits for the stream, which would ruin a capture.
    const bool times_engines = is_untimed_ && !cuda::is_capturing(context.stream);
    if (try_selection(preferred_, times_engines, tensors, context)) return true;

    // Nothing is remembered of the failure, so the next call tries the preferred engines again.
    const std::optional<Selection>& frugal = without_workspace();
    const bool ran =
        frugal && frugal->scratch_bytes < preferred_.scratch_bytes && try_selection(*frugal, false, tensors, context);
    if (!ran) report_own_kernels("no room for cuDNN's scratch");
    warn_once(plan_, join("the GPU has no room for ", preferred_.scratch_bytes, " bytes of scratch for cuDNN"));
    return ran;
  }

 private:
  bool try_selection(Selection selection, bool times_engines, const Tensors& tensors,
                     const bs_cuda_context& context) const {
    const bool is_given = tensors.scratch && tensors.scratch_bytes >= static_cast<size_t>(selection.scratch_bytes);
    const cuda::DeviceMemory allocated = is_given ? nullptr : cuda::try_scratch(context, selection.scratch_bytes);
    if (!is_given && !allocated) return false;
    execution_->run(tensors, context.stream, is_given ? tensors.scratch : allocated.get(),
                    [&](size_t call, const Operands& operands, void* workspace) {
                      if (times_engines) selection.engines[call] = fastest(call, context.stream, operands, workspace);
                      selection.engines[call]->run(context.stream, operands, workspace);
                    });
    if (times_engines) {
      preferred_ = selector_->of(selection.engines);
      is_untimed_ = false;
    }
    report_selection(selection);
    return true;
  }

  // On the call's own operands: every run overwrites the same result.
  const Engine* fastest(size_t call, void* stream, const Operands& operands, void* workspace) const {
    const std::vector<const Engine*> candidates = selector_->candidates(call);
    std::pair<float, const Engine*> best{INFINITY, candidates[0]};
    for (const Engine* engine : candidates) {
      const auto run = [&] { engine->run(stream, operands, workspace); };
      if (guarded(run) != BS_OK) continue;  // the first run also loads its kernels
      for (int turn = 0; turn < kTimedRuns; ++turn) {
        const float time = cuda::milliseconds_of(stream, run);
        if (time < best.first) best = {time, engine};
        if (time > 2 * best.first) break;
      }
    }
    return best.second;
  }

  const std::optional<Selection>& without_workspace() const {
    if (!frugal_) guarded([&] { frugal_ = selector_->select(BS_NO_WORKSPACE); });
    return frugal_;
  }

  const bs_plan& plan_;
  std::optional<Layout> layout_;
  std::optional<Execution> execution_;
  std::string obstacle_;
  bool is_missing_ = true;

  mutable std::mutex mutex_;
  mutable std::optional<Selector> selector_;
  mutable Selection preferred_;
  mutable std::optional<Selection> frugal_;
  mutable bool is_untimed_ = false;
};

const char* obstacle_of(const bs_plan& plan, const Problem& call, const bs_cuda_context& context) {
  preference_of(context);  // bad options are an error whether or not they matter
  if (!plan.routes) return "no block is routed to cuDNN";
  if (call.batch == 0) return "the batch is empty";
  if (context.workspace_byte_limit == 0) return "workspace_byte_limit is 0";
  return gpu::is_kernel_forced() ? "a kernel is forced" : nullptr;
}

const char* obstacle_of(const Problem& call, const Tensors& tensors) {
  const auto is_aligned = [](const void* tensor) { return reinterpret_cast<uintptr_t>(tensor) % kAlignment == 0; };
  const void* other_image = call.pass == BS_UPDAT ? tensors.operand : tensors.result;
  return is_aligned(tensors.source) && is_aligned(other_image) ? nullptr : "a tensor is not aligned to 16 bytes";
}

std::shared_ptr<const Routes> routes_for(const bs_plan& plan, const Problem& call, const bs_cuda_context& context) {
  const Cache::Key key{call.pass,
                       call.dtype,
                       call.layout,
                       call.batch,
                       cuda::current_device(),
                       reinterpret_cast<intptr_t>(context.tables.pool),
                       context.allow_tf32 != 0,
                       call.needs_plain_sums,
                       preference_of(context),
                       context.workspace_byte_limit};
  return plan.cache.get<Routes>(key, plan, call, context);
}

}  // namespace

int64_t scratch_bytes(const bs_plan& plan, const Problem& call, const bs_cuda_context& context) {
  if (obstacle_of(plan, call, context)) return 0;
  try {
    return routes_for(plan, call, context)->scratch_bytes();
  } catch (const Error& error) {
    if (error.status != BS_OUT_OF_MEMORY) throw;
    return 0;  // the call itself will try again, and warn
  }
}

bool try_routes(const bs_plan& plan, const Problem& call, const Tensors& tensors, const bs_cuda_context& context) {
  const char* obstacle = obstacle_of(plan, call, context);
  if (obstacle || (obstacle = obstacle_of(call, tensors))) {
    report_own_kernels(obstacle);
    return false;
  }
  try {
    const auto routes = routes_for(plan, call, context);
    if (cuda::is_capturing(context.stream)) plan.cache.pin(routes);  // each replay of the graph reads its tables
    return routes->try_run(tensors, context);
  } catch (const Error& error) {
    // cuDNN's own allocations and launches can fail too. Our kernels overwrite whatever it wrote.
    if (error.status != BS_OUT_OF_MEMORY && error.status != BS_UNAVAILABLE) throw;
    report_own_kernels(error.what());
    warn_once(plan, "cuDNN failed");
    return false;
  }
}

std::string line_of_routes(const Problem& call) { return join(pass_name(call.pass), " on cudnn: the routed blocks"); }

gpu::Entrant entrant_of_routes(const bs_plan& plan, const Problem& call) {
  return {line_of_routes(call), 0, true, true,
          [&plan, call](const bs_cuda_context& context) { return routes_for(plan, call, context); }};
}

bool is_available(const bs_plan& plan) {
  try {
    return library_version() > 0;
  } catch (const Error& error) {
    if (error.status != BS_UNAVAILABLE) throw;
    report_own_kernels(error.what());
    if (plan.routes) warn_once(plan, kMissing);
    return false;
  }
}

const bs_cudnn_report& last_report() { return report; }

void forget_warning() { report.warning = nullptr; }

void report_selection(const Selection& selection) {
  report_text = selection.describe();
  report = {static_cast<int32_t>(selection.engines.size()), selection.scratch_bytes, selection.workspace_bytes,
            report_text.c_str(), report.warning};
}

void report_own_kernels(const std::string& reason) {
  report_text = "own kernels: " + reason;
  report = {0, 0, 0, report_text.c_str(), report.warning};
}

}  // namespace blocksparse::cudnn
