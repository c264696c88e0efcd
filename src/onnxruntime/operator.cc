#include "onnxruntime/operator.h"

#include <utility>

#include "onnxruntime/threads.h"

namespace blocksparse::ort {
namespace {

const Registration* last_registration = nullptr;

void* allocate(void* arena, size_t bytes) {
  void* memory = nullptr;
  return succeeded(api.AllocatorAlloc(static_cast<OrtAllocator*>(arena), bytes, &memory)) ? memory : nullptr;
}

void release(void* arena, void* memory) { succeeded(api.AllocatorFree(static_cast<OrtAllocator*>(arena), memory)); }

std::unique_ptr<Kernel> load_kernel(const Operator& op, const Node& node) try {
  const int64_t version = node.integer("format_version", 0);
  require(version >= 1, "it has no format_version; compile the original model again");
  require(version <= op.format_version, "it has format version ", version, ", but this release reads up to version ",
          op.format_version, "; upgrade blocksparse");
  return op.make(node);
} catch (const Error& error) {
  // The runtime names the node only for a failure in a run.
  fail(error.status, "cannot load the ", op.name, " node \"", node.name(), "\": ", error.what());
}

struct LoadedNode {
  LoadedNode(const Operator& op, const Node& node) : kernel(load_kernel(op, node)), arena(node.allocator()) {}

  void run(OrtKernelContext* context) {
    kernel->run(Run(context, borrow_threads(context, thread_count.of(context)), arena.get()));
  }

  const std::unique_ptr<const Kernel> kernel;
  const Owned<OrtAllocator> arena;
  ThreadCount thread_count;
};

}  // namespace

Run::Run(OrtKernelContext* context, const bs_threads& lent, OrtAllocator* arena)
    : threads(lent), allocator{arena, allocate, release}, context_(context) {}

Tensor Run::input(size_t index) const {
  size_t count;
  check(api.KernelContext_GetInputCount(context_, &count));
  const OrtValue* value = nullptr;
  if (index < count) check(api.KernelContext_GetInput(context_, index, &value));
  return Tensor(value);
}

Tensor Run::output(const Shape& shape) const {
  OrtValue* value;
  check(api.KernelContext_GetOutput(context_, 0, shape.data(), shape.size(), &value));
  return Tensor(value);
}

bs_call Run::call() const {
  bs_call call{};
  call.struct_size = sizeof call;
  call.threads = threads;
  call.allocator = allocator;
  return call;
}

std::shared_ptr<void> Run::scratch(size_t bytes) const {
  void* memory = allocate(allocator.pool, std::max<size_t>(bytes, 1));
  if (!memory) fail(BS_OUT_OF_MEMORY, "the host has no room for ", bytes, " bytes of scratch");
  return {memory, [arena = allocator.pool](void* own) { release(arena, own); }};
}

Registration::Registration(Operator description)
    : CustomOp{}, operator_(std::move(description)), previous_(std::exchange(last_registration, this)) {
  version = kApiVersion;
  GetName = [](const CustomOp* op) { return of(op).name; };
  GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };
  GetInputTypeCount = [](const CustomOp* op) { return of(op).inputs.size(); };
  GetInputType = [](const CustomOp* op, size_t index) { return of(op).inputs[index].type; };
  GetInputCharacteristic = [](const CustomOp* op, size_t index) { return of(op).inputs[index].presence; };
  GetInputMemoryType = [](const CustomOp*, size_t) { return kDefaultMemory; };
  GetOutputTypeCount = [](const CustomOp*) { return size_t{1}; };
  GetOutputType = [](const CustomOp* op, size_t) { return of(op).output; };
  GetOutputCharacteristic = [](const CustomOp*, size_t) { return kRequired; };
  GetMayInplace = operator_.overwrites;
  ReleaseMayInplace = [](int*, int*) {};
  CreateKernelV2 = [](const CustomOp* op, const OrtApi*, const OrtKernelInfo* info, void** node) {
    *node = nullptr;
    return as_status("blocksparse: ", [&] { *node = new LoadedNode(of(op), Node(info)); });
  };
  KernelComputeV2 = [](void* node, OrtKernelContext* context) {
    return as_status("blocksparse: ", [&] { static_cast<LoadedNode*>(node)->run(context); });
  };
  KernelDestroy = [](void* node) { delete static_cast<LoadedNode*>(node); };
}

void Registration::add_all_to(OrtCustomOpDomain* domain) {
  for (const Registration* op = last_registration; op; op = op->previous_) {
    check(api.CustomOpDomain_Add(domain, reinterpret_cast<const OrtCustomOp*>(static_cast<const CustomOp*>(op))));
  }
}

}  // namespace blocksparse::ort
