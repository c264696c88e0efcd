#include "core/dispatch.h"

#include "core/weights.h"

namespace blocksparse {
namespace {

std::atomic<int64_t> unprepared_call_count{0};

std::unique_ptr<Backend> backend_for(const bs_call& call) {
  require(!call.allocator.allocate == !call.allocator.release, "an allocator needs both its functions");
  if (call.backend == BS_CPU) return make_cpu_backend(call);
  if (call.backend == BS_CUDA) return make_cuda_backend(call);
  fail(BS_INVALID_ARGUMENT, "there is no back end ", call.backend);
}

}  // namespace

size_t scratch_bytes(const CheckedCall& checked) {
  return Weights::scratch_bytes(checked) + backend_for(checked.call)->scratch_bytes(*checked.plan, checked.problem);
}

void run(const CheckedCall& checked) {
  checked.check_addresses();
  const bs_call& call = checked.call;
  const auto backend = backend_for(call);
  const int64_t packings = call.prepared ? call.prepared->cache.constructions() : 0;

  // The weights take the start of the caller's scratch, and the back end the rest.
  const size_t taken = call.scratch ? Weights::scratch_bytes(checked) : 0;
  if (call.scratch_bytes < taken) {
    fail(BS_INVALID_ARGUMENT, "the call needs ", scratch_bytes(checked), " bytes of scratch, got ", call.scratch_bytes);
  }
  const Weights weights(checked, *backend);
  backend->run(*checked.plan, checked.problem,
               {call.source.data, weights.operand(), call.result.data, weights.epilogue(),
                static_cast<char*>(call.scratch) + taken, call.scratch ? call.scratch_bytes - taken : 0,
                call.prepared ? &call.prepared->cache : nullptr});

  const bool was_prepared = call.prepared && call.prepared->cache.constructions() == packings;
  if (call.pass != BS_UPDAT && !was_prepared) unprepared_call_count.fetch_add(1, std::memory_order_relaxed);
}

int64_t unprepared_calls() { return unprepared_call_count; }

}  // namespace blocksparse
