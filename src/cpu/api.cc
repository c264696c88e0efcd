// The CPU as a back end of the core, and the C API's calls that concern it alone.
#include <thread>

#include "core/backend.h"
#include "core/weights.h"
#include "cpu/common/parallel.h"
#include "cpu/dispatch.h"
#include "cpu/screening/driver.h"

using namespace blocksparse;
using namespace blocksparse::cpu;

namespace {

// Null for an empty batch.
std::shared_ptr<const Pass> pass_for(const bs_plan& plan, const Problem& problem, const bs_threads& threads) {
  require(threads.count >= 0, "the thread count must not be negative, got ", threads.count);
  return problem.batch == 0 ? nullptr : Pass::of(plan, problem, std::clamp(threads.count, 1, kMostThreads));
}

struct KeptScreening : Screening {
  KeptScreening(const bs_plan& plan, const Problem& problem, const void* operand)
      : Screening(screen(plan, problem, operand)), channels(plan.channels) {}

  const std::shared_ptr<const ChannelPlan> channels;  // so that no other map gets the address that is in the key
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const bs_call& call) : call_(call) {}

  size_t scratch_bytes(const bs_plan& plan, const Problem& problem) const override {
    const auto pass = pass_for(plan, problem, call_.threads);
    return pass ? pass->scratch_bytes() : 0;
  }

  void run(const bs_plan& plan, const Problem& problem, const Tensors& given) const override {
    const bs_threads& threads = call_.threads;
    check_threads(threads);
    const auto pass = pass_for(plan, problem, threads);
    if (!pass) {
      if (problem.pass == BS_UPDAT) std::memset(given.result, 0, plan.weight_count() * element_bytes(problem.dtype));
      return;
    }
    Tensors tensors = given;
    const size_t needed = pass->scratch_bytes();
    require(!tensors.scratch || tensors.scratch_bytes >= needed, "the call needs ", needed, " bytes of scratch, got ",
            tensors.scratch_bytes);
    const auto screening = pass->has_transform() ? screening_of(plan, problem, tensors.operand) : nullptr;
    if (screening && screening->needs_plain_sums) return run_plain_sums(plan, problem, tensors);

    const Memory own = tensors.scratch ? nullptr : scratch(needed);
    if (own) {
      tensors.scratch = own.get();
      tensors.scratch_bytes = needed;
    }
    Memory residual;
    if (tensors.epilogue.residual == tensors.result && !pass->takes_residual_in_place()) {
      residual = scratch(bytes_of(call_.result));
      tensors.epilogue.residual = std::memcpy(residual.get(), tensors.result, bytes_of(call_.result));
    }
    // Plain sums keep a NaN or an infinity to the results that depend on it.
    if (!pass->run(tensors, threads.count > 1 ? &threads : nullptr)) run_plain_sums(plan, problem, tensors);
    if (screening && !screening->plain_results.empty()) {
      redo_results(plan, problem, tensors, screening->plain_results, threads, *this);
    }
  }

  void fold(const Folding& job) const override { fold_on_host(job); }
  void round(const Rounding& job) const override { round_on_host(job); }

  Memory scratch(size_t bytes) const override {
    const bs_allocator allocator = call_.allocator;
    if (!allocator.allocate) return from_heap(bytes);
    void* memory = allocator.allocate(allocator.pool, std::max<size_t>(bytes, 1));
    if (!memory) fail(BS_OUT_OF_MEMORY, "the host has no room for ", bytes, " bytes of scratch");
    return {memory, [allocator](void* own) { allocator.release(allocator.pool, own); }};
  }

  Memory keep(size_t bytes, const Fill& fill) const override {
    const Memory memory = from_heap(bytes);
    fill(memory.get());
    return memory;
  }

  Cache::Key place() const override { return {}; }

 private:
  // Once for prepared weights, and else at every call.
  std::shared_ptr<const Screening> screening_of(const bs_plan& plan, const Problem& problem,
                                                const void* operand) const {
    if (!call_.prepared || problem.pass == BS_UPDAT) return std::make_shared<Screening>(screen(plan, problem, operand));
    const Table<AxisRow>& axes = plan.image.mpq.axes;
    const Cache::Key key{reinterpret_cast<intptr_t>(plan.channels.get()),
                         problem.pass,
                         problem.dtype,
                         axes[0].filter_size,
                         axes[1].filter_size,
                         axes[2].filter_size};
    return call_.prepared->findings.get<KeptScreening>(key, plan, problem, operand);
  }

  // In place of a transform, for which the scratch was sized.
  void run_plain_sums(const bs_plan& plan, Problem problem, Tensors tensors) const {
    problem.needs_plain_sums = true;
    if (tensors.scratch_bytes < scratch_bytes(plan, problem)) tensors.scratch = nullptr;
    run(plan, problem, tensors);
  }

  static Memory from_heap(size_t bytes) { return std::shared_ptr<char[]>(new char[bytes]); }

  const bs_call& call_;
};

}  // namespace

std::unique_ptr<Backend> blocksparse::make_cpu_backend(const bs_call& call) {
  return std::make_unique<CpuBackend>(call);
}

bs_status bs_cpu_estimate(const bs_convolution* convolution, const bs_call* call, double* cycles) {
  return guarded([&] {
    require(cycles, "cycles is null");
    const CheckedCall checked(convolution, call);
    *cycles = checked.problem.batch == 0 ? 0 : estimated_cycles(*checked.plan, checked.problem);
  });
}

bs_status bs_cpu_explain(const bs_convolution* convolution, const bs_call* call, const char** text) {
  return guarded([&] {
    require(text, "text is null");
    thread_local std::string line;
    if (convolution && convolution->int8()) {
      *text = (line = convolution->int8()->explain(read_call(call))).c_str();
      return;
    }
    const CheckedCall checked(convolution, call);
    const auto pass = pass_for(*checked.plan, checked.problem, checked.call.threads);
    line = pass ? pass->explain() : join(pass_name(call->pass), ": an empty batch needs no kernel");
    *text = line.c_str();
  });
}

void bs_cpu_start_thread(void*, void (*task)(void*), void* argument) {
  try {
    std::thread(task, argument).detach();
  } catch (const std::exception&) {
    task(argument);
  }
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
