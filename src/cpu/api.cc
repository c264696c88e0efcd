// The C API's CPU calls.
#include "cpu/isa.h"
#include "cpu/pass.h"

using namespace blocksparse;
using namespace blocksparse::cpu;

namespace {

constexpr int32_t kMostThreads = 1024;

// Null for an empty batch.
std::shared_ptr<const Pass> pass_for(const bs_plan* plan, const bs_call* call, int32_t threads) {
  require(plan && call, "plan or call is null");
  require(threads >= 1, "the thread count must be at least 1, got ", threads);
  plan->check(problem_of(*call));
  return call->batch == 0 ? nullptr : Pass::of(*plan, problem_of(*call), std::min(threads, kMostThreads));
}

}  // namespace

bs_status bs_cpu_scratch_bytes(const bs_plan* plan, const bs_call* call, int32_t thread_count, size_t* bytes) {
  return guarded([&] {
    require(bytes, "bytes is null");
    const auto pass = pass_for(plan, call, thread_count);
    *bytes = pass ? pass->scratch_bytes() : 0;
  });
}

bs_status bs_cpu_run(const bs_plan* plan, const bs_call* call, const bs_tensors* tensors, const bs_threads* threads) {
  return guarded([&] {
    require(tensors, "tensors is null");
    require(!threads || threads->count == 1 || threads->submit, "threads has no submit function");
    const auto pass = pass_for(plan, call, threads ? threads->count : 1);
    plan->check(problem_of(*call), tensors_of(*call, *tensors), pass ? pass->scratch_bytes() : 0);
    if (pass) {
      pass->run(tensors_of(*call, *tensors), threads);
    } else if (call->pass == BS_UPDAT) {
      std::memset(tensors->result, 0, plan->weight_count() * element_bytes(call->dtype));
    }
  });
}

bs_status bs_cpu_explain(const bs_plan* plan, const bs_call* call, int32_t thread_count, const char** text) {
  return guarded([&] {
    require(text, "text is null");
    thread_local std::string line;
    const auto pass = pass_for(plan, call, thread_count);
    line = pass ? pass->explain() : join(pass_name(call->pass), ": an empty batch needs no kernel");
    *text = line.c_str();
  });
}

const char* bs_cpu_available_isas() { return available_isa_names().c_str(); }

bs_status bs_cpu_isa(const char** name) {
  return guarded([&] {
    require(name, "name is null");
    *name = current_isa().name;
  });
}

bs_status bs_cpu_force_isa(const char* name) {
  return guarded([&] { force_isa(name); });
}

bs_status bs_cpu_force_algorithm(const char* name) {
  return guarded([&] { force_algorithm(name); });
}
