// Every convolution's kernel: it hands TensorFlow's tensors, threads, stream and memory to the core as one call.

#include <algorithm>
#include <string_view>

#include "absl/container/inlined_vector.h"
#include "errors.h"
#include "node.h"
#include "prepared_store.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/platform/tensor_float_32_utils.h"
#include "tensorflow/core/util/determinism.h"
#include "threads.h"
#include "xla/stream_executor/stream.h"

namespace blocksparse {
namespace {

using tensorflow::Allocator;
using tensorflow::OpKernelContext;

// On a GPU, memory is reused in the order of the compute stream, so it may be released under a queued kernel. A retry
// waits ten seconds for other ops to free memory, and then logs the whole heap.
template <bool kRetries>
bs_allocator AllocatorOf(Allocator* allocator) {
  const auto allocate = [](void* pool, size_t bytes) {
    tensorflow::AllocationAttributes attributes;
    attributes.retry_on_failure = kRetries;
    return static_cast<Allocator*>(pool)->AllocateRaw(Allocator::kAllocatorAlignment, std::max<size_t>(bytes, 1),
                                                      attributes);
  };
  return {allocator, allocate, [](void* pool, void* memory) { static_cast<Allocator*>(pool)->DeallocateRaw(memory); }};
}

absl::Status UseCpu(OpKernelContext* context, bs_call& call) {
  call.threads = ThreadsOf(context);
  return absl::OkStatus();
}

// The core has a CUDA runtime of its own, which works in whichever context is current. TensorFlow makes the device's
// primary context current around every Compute, so the two agree on the device, virtual ones included.
absl::Status UseGpu(OpKernelContext* context, bs_call& call) {
  const tensorflow::DeviceContext* device = context->op_device_context();
  void* stream = device && device->stream() ? device->stream()->platform_specific_handle().stream : nullptr;
  if (!stream) return absl::FailedPreconditionError("blocksparse needs a CUDA stream, and this GPU device has none");
  call.backend = BS_CUDA;
  call.warn = WarnOnce;
  call.cuda.stream = stream;
  call.cuda.device = BS_CURRENT_DEVICE;
  // The device's own allocator lives as long as the process, where the context's may be a wrapper for one step.
  call.cuda.tables = AllocatorOf<true>(context->device()->GetAllocator({}));
  call.cuda.scratch = AllocatorOf<false>(context->get_allocator({}));
  call.cuda.allow_tf32 = tensorflow::tensor_float_32_execution_enabled();
  call.cuda.deterministic = tensorflow::OpDeterminismRequired();
  return absl::OkStatus();
}

// Leaves out the padding and the image tables, so that eager calls and graphs of any image size share an entry.
PreparedStore::Key KeyOf(const Node& node) {
  const auto hash = [](const void* data, size_t size) {
    return std::hash<std::string_view>{}({static_cast<const char*>(data), size});
  };
  const bs_convolution_spec spec = node.spec();
  const size_t channel_map = hash(spec.channel_tables.data, spec.channel_tables.size);
  std::vector<size_t> parts = {channel_map, hash(spec.route_tables.data, spec.route_tables.size),
                               hash(spec.window, offsetof(bs_window, padding)),
                               hash(&node.call().epsilon, sizeof(double)), static_cast<size_t>(node.call().pass)};
  bs_call call;
  for (const int input : node.weight_inputs()) {  // which vector each one is
    parts.push_back(reinterpret_cast<char*>(node.TensorOf(input, call)) - reinterpret_cast<char*>(&call));
  }
  return {channel_map, hash(parts.data(), parts.size() * sizeof(size_t))};
}

using UseDevice = absl::Status (*)(OpKernelContext*, bs_call&);

// A node with its tables validated.
class LoadedNode {
 public:
  absl::Status Load(const OpKind& kind, const tensorflow::NodeDef& definition) {
    TF_RETURN_IF_ERROR(
        node_.Read(kind, [&](const char* name) { return tensorflow::AttrSlice(definition).Find(name); }));
    key_ = KeyOf(node_);
    return node_.Create(convolution_);
  }

  absl::Status Run(OpKernelContext* context, UseDevice use_device) const {
    bs_call call = node_.call();
    int residual = -1;
    for (int input = 0; input < context->num_inputs(); ++input) {
      const tensorflow::Tensor& given = context->input(input);
      if (bs_tensor* tensor = node_.TensorOf(input, call)) {
        *tensor = Describe(given.dtype(), given.shape().dim_sizes(), given.data());
        if (tensor == &call.residual) residual = input;
      } else {
        TF_RETURN_IF_ERROR(SetImageSize(given.shape().dim_sizes(), given.data(), call));
      }
    }
    TF_RETURN_IF_ERROR(FromCore(bs_infer_result(convolution_.get(), &call)));

    tensorflow::TensorShape shape;
    TF_RETURN_IF_ERROR(
        tensorflow::TensorShape::BuildTensorShape(absl::MakeConstSpan(call.result.shape, call.result.rank), &shape));
    tensorflow::Tensor* result = nullptr;
    // Adding to a residual that nobody else holds spares a third of the traffic. Larger filters would have to copy it.
    const bool may_forward = use_device == UseCpu && residual >= 0 && node_.is_pointwise();
    if (!may_forward || !context->forward_input_to_output_with_shape(residual, 0, shape, &result)) {
      TF_RETURN_IF_ERROR(context->allocate_output(0, shape, &result));
    }
    if (result->NumElements() == 0) return absl::OkStatus();
    call.result.data = result->data();

    call.allocator = AllocatorOf<true>(context->get_allocator({}));
    TF_RETURN_IF_ERROR(use_device(context, call));
    // A graph that was traced for inference may be trained all the same, as a loaded SavedModel is.
    if (call.pass == BS_UPDAT) PreparedStore::Get().Release(key_.channel_map);
    const std::shared_ptr<bs_prepared> prepared = node_.prepares() ? FindPrepared(context, call) : nullptr;
    call.prepared = prepared.get();
    return FromCore(bs_run(convolution_.get(), &call));
  }

 private:
  std::shared_ptr<bs_prepared> FindPrepared(OpKernelContext* context, const bs_call& call) const {
    absl::InlinedVector<const tensorflow::Tensor*, 1 + BS_VECTOR_COUNT> weights;
    for (const int input : node_.weight_inputs()) weights.push_back(&context->input(input));
    return PreparedStore::Get().Find(key_, weights, node_.input_holders(), convolution_.get(), call);
  }

  Node node_;
  Convolution convolution_{nullptr, bs_convolution_destroy};
  PreparedStore::Key key_{};
};

class Kernel final : public tensorflow::OpKernel {
 public:
  Kernel(tensorflow::OpKernelConstruction* context, const OpKind& kind, UseDevice use_device)
      : OpKernel(context), kind_(kind), use_device_(use_device) {
    OP_REQUIRES_OK(context, Load().status());
  }

  void Compute(OpKernelContext* context) override {
    const auto loaded = Load();
    OP_REQUIRES_OK(context, loaded.status());
    OP_REQUIRES_OK(context, (*loaded)->Run(context, use_device_));
  }

 private:
  // What is made of lent tables ends with the loan, and is made again if the same tables are lent again.
  absl::StatusOr<std::shared_ptr<const LoadedNode>> Load() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (auto loaded = loaded_.lock()) return loaded;
    const auto loaded = std::make_shared<LoadedNode>();
    TF_RETURN_IF_ERROR(loaded->Load(kind_, def()));
    const std::string& tables = def().attr().at("channel_tables").s();
    LentTables::IsToken(tables) ? LentTables::Get().KeepWith(tables, loaded) : void(owned_ = loaded);
    loaded_ = loaded;
    return loaded;
  }

  const OpKind& kind_;
  const UseDevice use_device_;
  std::mutex mutex_;
  std::weak_ptr<const LoadedNode> loaded_;
  std::shared_ptr<const LoadedNode> owned_;
};

class CountHolders final : public tensorflow::OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    tensorflow::Tensor* count = nullptr;
    OP_REQUIRES_OK(context, context->allocate_output(0, {}, &count));
    count->scalar<int32_t>()() = context->input(0).RefCount();
  }
};

REGISTER_KERNEL_BUILDER(Name("BlocksparseCountHolders").Device("CPU"), CountHolders);

template <const OpKind& kKind, UseDevice kUseDevice>
void RegisterKernel(const char* device) {
  tensorflow::KernelDefBuilder definition(kKind.name);
  definition.Device(device);
  if (kKind.pass == BS_BPROP && kUseDevice == UseGpu) definition.HostMemory("image_size");
  const auto create = [](tensorflow::OpKernelConstruction* context) -> tensorflow::OpKernel* {
    return new Kernel(context, kKind, kUseDevice);
  };
  tensorflow::kernel_factory::OpKernelRegistrar(definition.Build(), "blocksparse::Kernel", +create);
}

// Without CUDA code there must be no GPU kernel, so that TensorFlow places the ops on the CPU. The question touches
// no driver.
[[maybe_unused]] const bool kKernelsAreRegistered = ForEachOp([](auto op) {
  RegisterKernel<decltype(op)::kind, UseCpu>("CPU");
  if (*bs_cuda_architectures()) RegisterKernel<decltype(op)::kind, UseGpu>("GPU");
});

}  // namespace
}  // namespace blocksparse
