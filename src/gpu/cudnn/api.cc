// The C API's cuDNN calls.
#include "core/call.h"
#include "gpu/cudnn/execution.h"
#include "gpu/cudnn/routes.h"
#include "gpu/dispatch.h"

using namespace blocksparse;
using namespace blocksparse::cudnn;

const bs_cudnn_report* bs_cudnn_last_report() { return &last_report(); }

bs_status bs_cudnn_explain(const bs_convolution* convolution, const bs_call* call, const bs_cuda_device* device,
                           const char* properties) {
  return guarded([&] {
    require(device && properties, "device or properties is null");
    const CheckedCall checked(convolution, call);
    const auto& [plan, problem, context] = std::tie(checked.plan, checked.problem, checked.call.cuda);
    require(plan->routes != nullptr, "the plan routes no block to cuDNN");
    gpu::check_description(problem, *device);
    const int32_t preference = preference_of(context);
    library_version();
    try {
      const Layout layout(*plan, problem, {device->architecture, context.allow_tf32 != 0, preference == BS_AUTOTUNE});
      Selector selector(layout, rest_bytes(layout, {*plan, problem, *device, context.allow_tf32 != 0}),
                        context.workspace_byte_limit, properties);
      report_selection(selector.select(preference, 0));
    } catch (const Error& error) {
      if (error.status != BS_UNAVAILABLE) throw;
      report_own_kernels(error.what());
    }
  });
}

bs_status bs_cudnn_suggest_library(const char* path) {
  return guarded([&] {
    require(path, "path is null");
    suggest_library(path);
  });
}

bs_status bs_cudnn_version(int64_t* version) {
  return guarded([&] {
    require(version, "version is null");
    *version = library_version();
  });
}
