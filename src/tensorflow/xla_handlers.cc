// What an XLA executable runs for the custom call. The plan is made once, with the executable, and lives as long.

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

#include "errors.h"
#include "gpu_reports.h"
#include "tensorflow/core/platform/tensor_float_32_utils.h"
#include "tensorflow/core/util/determinism.h"
#include "xla/ffi/api/ffi.h"
#include "xla_call.h"

// tensorflow-cpu lacks the public XLA_FFI_GetApi, and the header that has this one differs between versions.
namespace xla::ffi {
const XLA_FFI_Api* GetXlaFfiApi();
}

namespace blocksparse {
namespace {

namespace ffi = xla::ffi;

struct CallSite : XlaCall {
  explicit CallSite(XlaCall xla_call) : XlaCall(std::move(xla_call)) {}

  static inline ffi::TypeId id = {};
  // XLA's allocator waits for seconds before it gives up, so the cuDNN path never asks for this much again.
  std::atomic<size_t> refused_bytes{SIZE_MAX};
};

ffi::Error ToFfi(const absl::Status& status) {
  if (status.ok()) return ffi::Error::Success();
  return ffi::Error(static_cast<ffi::ErrorCode>(status.code()), std::string(status.message()));
}

ffi::ErrorOr<std::unique_ptr<CallSite>> Instantiate(std::string_view description) {
  absl::StatusOr<XlaCall> call = XlaCall::From(description);
  if (!call.ok()) return ffi::Unexpected(ToFfi(call.status()));
  return std::make_unique<CallSite>(*std::move(call));
}

bs_tensors TensorsOf(ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> result) {
  const auto data = [&](size_t index) -> const void* {
    return index < operands.size() ? operands.get<ffi::AnyBuffer>(index)->untyped_data() : nullptr;
  };
  return {data(0), data(1), data(2), result->untyped_data(), nullptr, 0, nullptr, nullptr, 0, 0, nullptr};
}

absl::Status RunOnCpu(const CallSite& site, bs_tensors tensors, ffi::ThreadPool& pool) {
  const auto submit = [](void* own, void (*task)(void*), void* argument) {
    static_cast<ffi::ThreadPool*>(own)->Schedule([task, argument] { task(argument); });
  };
  const bs_threads threads = {static_cast<int32_t>(std::max<int64_t>(pool.num_threads(), 1)), &pool, submit};
  BS_RETURN_IF_ERROR(
      FromCore(bs_cpu_scratch_bytes(site.plan.get(), &site.call, threads.count, &tensors.scratch_bytes)));
  // XLA has no scratch allocator on the host, and a buffer of its own would be sized before the threads are known.
  const std::unique_ptr<char[]> scratch(new (std::nothrow) char[tensors.scratch_bytes]);
  if (!scratch) {
    return absl::ResourceExhaustedError(absl::StrCat("no room for ", tensors.scratch_bytes, " bytes of scratch"));
  }
  tensors.scratch = scratch.get();
  return FromCore(bs_cpu_run(site.plan.get(), &site.call, &tensors, &threads));
}

// XLA takes the memory back when the handler returns, and reuses it in the order of the stream.
struct GpuScratch {
  static void* Allocate(void* pool, size_t bytes) {
    const auto& [allocator, refused_bytes] = *static_cast<GpuScratch*>(pool);
    if (refused_bytes && bytes >= *refused_bytes) return nullptr;
    void* memory = allocator.Allocate(bytes, /*alignment=*/16).value_or(nullptr);
    if (refused_bytes && !memory) *refused_bytes = bytes;
    return memory;
  }

  ffi::ScratchAllocator& allocator;
  std::atomic<size_t>* refused_bytes;  // null where there is nothing to fall back on
};

// XLA makes the device's context current while an executable runs. It lends no memory that outlasts a call, so the
// core allocates the tables itself.
absl::Status RunOnGpu(CallSite& site, const bs_tensors& tensors, void* stream, ffi::ScratchAllocator& allocator) {
  GpuScratch scratch = {allocator, site.has_routes ? &site.refused_bytes : nullptr};
  bs_cuda_context cuda = {stream,
                          /*tables=*/{},
                          BS_CURRENT_DEVICE,
                          tensorflow::tensor_float_32_execution_enabled(),
                          {&scratch, GpuScratch::Allocate, [](void*, void*) {}},
                          site.cudnn.workspace_byte_limit,
                          site.cudnn.prefer,
                          tensorflow::OpDeterminismRequired()};
  if (site.has_routes) {
    const bs_status status = bs_cuda_run(site.plan.get(), &site.call, &tensors, &cuda);
    LogFallback();
    if (status != BS_OUT_OF_MEMORY) return WithRemedy(status);
    cuda.workspace_byte_limit = 0;  // our kernels' scratch is the last resort, and so worth waiting for
    scratch.refused_bytes = nullptr;
  }
  return WithRemedy(bs_cuda_run(site.plan.get(), &site.call, &tensors, &cuda));
}

ffi::Error ExecuteOnCpu(ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> result, CallSite* site,
                        ffi::ThreadPool pool) {
  return ToFfi(RunOnCpu(*site, TensorsOf(operands, result), pool));
}

ffi::Error ExecuteOnGpu(ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> result, CallSite* site, void* stream,
                        ffi::ScratchAllocator allocator) {
  return ToFfi(RunOnGpu(*site, TensorsOf(operands, result), stream, allocator));
}

auto BindCall() { return ffi::Ffi::Bind().RemainingArgs().Ret<ffi::AnyBuffer>().Ctx<ffi::State<CallSite>>(); }

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate, ffi::Ffi::BindInstantiate().Attr<std::string_view>(kXlaAttribute));
XLA_FFI_DEFINE_HANDLER(kExecuteOnCpu, ExecuteOnCpu, BindCall().Ctx<ffi::ThreadPool>());
// Not marked as fit for CUDA graphs: a first call uploads tables, and scratch moves between calls.
XLA_FFI_DEFINE_HANDLER(kExecuteOnGpu, ExecuteOnGpu,
                       BindCall().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::ScratchAllocator>());

absl::Status Register() {
  const XLA_FFI_Api* api = ffi::GetXlaFfiApi();
  const auto checked = [api](XLA_FFI_Error* error) {
    if (!error) return absl::OkStatus();
    const std::string message = ffi::internal::GetErrorMessage(api, error);
    ffi::internal::DestroyError(api, error);
    return absl::InternalError(absl::StrCat("XLA refused blocksparse's handlers: ", message));
  };
  static constexpr XLA_FFI_TypeInfo kType = ffi::MakeTypeInfo<CallSite>();
  BS_RETURN_IF_ERROR(checked(ffi::Ffi::RegisterTypeId(api, kXlaTarget, &CallSite::id, &kType)));
  for (const auto& [platform, execute] : {std::pair("Host", kExecuteOnCpu), std::pair("CUDA", kExecuteOnGpu)}) {
    XLA_FFI_Handler_Bundle handlers{};
    handlers.instantiate = kInstantiate;
    handlers.execute = execute;
    BS_RETURN_IF_ERROR(checked(ffi::Ffi::RegisterStaticHandler(api, kXlaTarget, platform, handlers)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RegisterXlaHandlers() {
  static const absl::Status status = Register();
  return status;
}

}  // namespace blocksparse
