#include "gpu/cudnn/routes.h"

#include "gpu/cudnn/delegation.h"
#include "gpu/journal.h"

namespace blocksparse::cudnn {
namespace {

constexpr const char* kMissing = "large blocks cannot go to cuDNN";

thread_local std::string report_text, warning_text;
thread_local bs_cudnn_report report{0, 0, 0, "", nullptr};

// After a report.
void warn_once(const bs_plan& plan, const std::string& cause) {
  if (plan.has_warned_of_cudnn.exchange(true)) return;
  warning_text = "blocksparse: " + cause + ". The results are right, but may come more slowly (" + report_text + ")";
  report.warning = warning_text.c_str();
  gpu::journal().warnings.push_back({BS_FALLBACK, warning_text});
}

// Thrown through the cache, which then keeps nothing.
struct IsCapturing {};

// One pass of a plan at one batch size, on one device, under one set of options.
struct Routes {
  Routes(const bs_plan& plan, const Problem& call, const bs_cuda_context& context) {
    if (cuda::is_capturing(context.stream)) throw IsCapturing{};  // which starting cuDNN might ruin
    try {
      start_on_current_device();
      is_missing = false;
      const auto made = std::make_shared<Delegation>(plan, call, context, Layout(plan, call, rules_of(context)));
      preferred_bytes = made->contender(preference_of(context), 0)->scratch_bytes();
      delegation = made;
    } catch (const Error& error) {
      if (error.status != BS_UNAVAILABLE) throw;
      obstacle = error.what();
    }
  }

  std::shared_ptr<const Delegation> delegation;  // null if there is an obstacle
  std::string obstacle;
  bool is_missing = true;
  size_t preferred_bytes = 0;
};

const char* obstacle_of(const bs_plan& plan, const bs_cuda_context& context) {
  if (!plan.routes) return "no block is routed to cuDNN";
  if (context.workspace_byte_limit == 0) return "workspace_byte_limit is 0";
  return gpu::is_kernel_forced() ? "a kernel is forced" : nullptr;
}

std::shared_ptr<const Routes> routes_for(const bs_plan& plan, const Problem& call, const bs_cuda_context& context) {
  const Cache::Key key =
      cuda::place_of_tables(context, call.pass, call.dtype, call.layout, call.batch, context.allow_tf32 != 0,
                            preference_of(context), context.workspace_byte_limit);
  return plan.cache.get<Routes>(key, plan, call, context);
}

gpu::Entrant entrant_of(const bs_plan& plan, const Problem& call, int32_t preference, size_t rank) {
  const auto make = [=, &plan](const bs_cuda_context& context) {
    const auto routes = routes_for(plan, call, context);
    if (!routes->delegation) fail(BS_UNAVAILABLE, routes->obstacle);
    return routes->delegation->contender(preference, rank);
  };
  const std::string which = preference == BS_NO_WORKSPACE ? ", with no workspace" : rank ? join(", plan ", rank) : "";
  return {join(pass_name(call.pass), " on cudnn: the routed blocks", which), 0, true, rank == 0, make};
}

// Nothing is remembered of a lack of room, so the next call tries the preferred engines again.
bool run_routes(const bs_plan& plan, const Problem& call, int32_t preference, const Routes& routes,
                const RunEntrant& run) {
  try {
    if (run(entrant_of(plan, call, preference, 0))) return true;
    report_own_kernels("cuDNN's plan has not passed its check");
    return false;
  } catch (const Error& error) {
    if (error.status != BS_OUT_OF_MEMORY) throw;
    bool has_run = false;
    guarded([&] {
      has_run = routes.delegation->contender(BS_NO_WORKSPACE, 0)->scratch_bytes() < routes.preferred_bytes &&
                run(entrant_of(plan, call, BS_NO_WORKSPACE, 0));
    });
    if (!has_run) report_own_kernels("no room for cuDNN's scratch");
    warn_once(plan, error.what() + std::string(" for cuDNN"));
    return has_run;
  }
}

}  // namespace

int64_t scratch_bytes(const bs_plan& plan, const Problem& call, const bs_cuda_context& context) {
  if (obstacle_of(plan, context)) return 0;
  try {
    return routes_for(plan, call, context)->preferred_bytes;
  } catch (const IsCapturing&) {
    return 0;
  } catch (const Error& error) {
    if (error.status != BS_OUT_OF_MEMORY) throw;
    return 0;  // the call itself will try again, and warn
  }
}

bool try_routes(const bs_plan& plan, const Problem& call, const Tensors& tensors, const bs_cuda_context& context,
                const RunEntrant& run) {
  const char* obstacle = obstacle_of(plan, context);
  if (obstacle || !has_aligned_images(call, tensors)) {
    report_own_kernels(obstacle ? obstacle : "a tensor is not aligned to 16 bytes");
    return false;
  }
  try {
    const auto routes = routes_for(plan, call, context);
    if (routes->delegation) return run_routes(plan, call, preference_of(context), *routes, run);
    report_own_kernels(routes->obstacle);
    if (routes->is_missing) warn_once(plan, kMissing);
  } catch (const IsCapturing&) {
    report_own_kernels("a graph is being captured before any call has run");
  } catch (const Error& error) {
    // cuDNN's own allocations and launches can fail too. Our kernels overwrite whatever it wrote.
    if (error.status != BS_OUT_OF_MEMORY && error.status != BS_UNAVAILABLE) throw;
    report_own_kernels(error.what());
    warn_once(plan, "cuDNN failed");
  }
  return false;
}

std::vector<gpu::Entrant> entrants_of_routes(const bs_plan& plan, const Problem& call, int32_t preference) {
  std::vector<gpu::Entrant> all;
  while (all.size() < timed_engines(preference, 1)) all.push_back(entrant_of(plan, call, preference, all.size()));
  return all;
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
