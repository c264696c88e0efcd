#include "xla/handlers.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>

#include "blocksparse_call.h"
#include "xla/ffi/api/ffi.h"
#include "xla/lent_tables.h"

namespace blocksparse::xla_ffi {
namespace {

namespace ffi = ::xla::ffi;

Framework framework{};

ffi::Error error_of(bs_status status) {
  using Code = ffi::ErrorCode;
  if (status == BS_OK) return ffi::Error::Success();
  const Code code = status == BS_INVALID_ARGUMENT ? Code::kInvalidArgument
                    : status == BS_OUT_OF_MEMORY  ? Code::kResourceExhausted
                    : status == BS_UNAVAILABLE    ? Code::kFailedPrecondition
                                                  : Code::kInternal;
  return {code, bs_last_error()};
}

// What a custom call makes of one map's tables.
struct LoadedMap {
  ~LoadedMap() { bs_convolution_destroy(convolution); }

  // XLA may reuse a buffer for other values, or update it in place, so only their hash tells that weights are the same.
  std::shared_ptr<bs_prepared> prepared_for(uint64_t hash) {
    const std::lock_guard<std::mutex> lock(mutex);
    if (!prepared || hash != prepared_hash) {
      bs_prepared* fresh = nullptr;
      bs_prepared_create(&fresh);  // without it the call packs for itself
      prepared.reset(fresh, bs_prepared_destroy);
      prepared_hash = hash;
    }
    return prepared;
  }

  bs_convolution* convolution = nullptr;
  LentTables::Tables lent;

  std::mutex mutex;
  std::shared_ptr<bs_prepared> prepared;
  uint64_t prepared_hash = 0;
};

// One custom call in an executable. It is made with the executable, and lives as long.
struct CallSite {
  // Behind a token there may be other tables than at the last call.
  ffi::Error find_map(std::shared_ptr<LoadedMap>& found) {
    const std::lock_guard<std::mutex> lock(mutex);
    if (!token.empty()) {
      const LentTables::Tables lent = LentTables::Get().Find(token);
      if (!lent) return ffi::Error::InvalidArgument("a layer whose blocks move must run in its own process");
      if (!map || map->lent != lent) {
        if (const bs_status status = load({{lent->data(), lent->size()},
                                           {image_tables.data(), image_tables.size()},
                                           {route_tables.data(), route_tables.size()},
                                           &window}))
          return error_of(status);
        map->lent = lent;
      }
    }
    found = map;
    return ffi::Error::Success();
  }

  bs_status load(const bs_convolution_spec& spec) {
    auto fresh = std::make_shared<LoadedMap>();
    const bs_status status = bs_convolution_create(&spec, &fresh->convolution);
    if (status == BS_OK) map = std::move(fresh);
    return status;
  }

  bs_window window{};
  std::string token, image_tables, route_tables;  // all empty if the attributes hold the channel tables themselves
  bs_call call{};                                 // without tensors, threads or stream
  int32_t vectors = 0;
  bool prepares = false;
  // XLA's allocator waits for seconds before it gives up, so the cuDNN path never asks for this much again.
  std::atomic<size_t> refused_bytes{SIZE_MAX};

  std::mutex mutex;
  std::shared_ptr<LoadedMap> map;
};

// JAX's GPU plug-in is a second XLA, which numbers its types by itself.
template <bool kOnGpu>
struct SiteOn : CallSite {
  static inline ffi::TypeId id = {};
  static inline XLA_FFI_TypeInfo type = ffi::MakeTypeInfo<SiteOn>();
};

// Gives a zero for an attribute that is missing or of another type, and remembers its name.
struct AttributeReader {
  template <typename T>
  T get(const char* name) {
    const ffi::ErrorOr<T> value = attributes.get<T>(name);
    if (!value.has_value()) wrong = name;
    return value.has_value() ? *value : T{};
  }

  bs_bytes bytes(const char* name) {
    const auto text = get<std::string_view>(name);
    return {text.data(), text.size()};
  }

  // Returns whether there were any.
  bool numbers(const char* name, int64_t* to, size_t count) {
    const auto given = get<ffi::Span<const int64_t>>(name);
    if (given.size() == count) std::copy(given.begin(), given.end(), to);
    if (given.size() != count && given.size() != 0) wrong = name;
    return given.size() > 0;
  }

  ffi::Dictionary attributes;
  const char* wrong = nullptr;
};

template <bool kOnGpu>
ffi::ErrorOr<std::unique_ptr<SiteOn<kOnGpu>>> instantiate(ffi::Dictionary attributes) {
  AttributeReader read{attributes};
  auto site = std::make_unique<SiteOn<kOnGpu>>();
  bs_window& window = site->window;
  read.numbers("filter_size", window.filter_size, 3);
  read.numbers("strides", window.strides, 3);
  read.numbers("dilations", window.dilations, 3);
  int64_t padding[6] = {};
  window.same_padding = !read.numbers("padding", padding, 6);
  for (int side = 0; side < 6; ++side) window.padding[side / 2][side % 2] = padding[side];
  const bs_convolution_spec spec = {read.bytes("channel_tables"), read.bytes("image_tables"),
                                    read.bytes("route_tables"), &window};

  bs_call& call = site->call;
  call.struct_size = sizeof call;
  call.pass = read.get<int32_t>("pass");
  call.axes = read.get<int32_t>("axes");
  call.activation = read.get<int32_t>("activation");
  call.algorithm = read.get<int32_t>("algorithm");
  call.epsilon = read.get<double>("epsilon");
  call.slope = read.get<double>("slope");
  call.cuda.cudnn_prefer = read.get<int32_t>("cudnn_prefer");
  call.cuda.workspace_byte_limit = read.get<int64_t>("workspace_byte_limit");
  call.cuda.allow_tf32 = !framework.allows_tf32 && read.get<bool>("allow_tf32");
  call.cuda.deterministic = !framework.requires_determinism && read.get<bool>("deterministic");
  site->vectors = read.get<int32_t>("vectors");
  site->prepares = read.get<bool>("prepare");
  if (read.wrong) {
    return ffi::Unexpected(
        ffi::Error::InvalidArgument(std::string(kTarget) + " lacks a valid attribute " + read.wrong));
  }
  const auto text = [](bs_bytes own) { return std::string_view(static_cast<const char*>(own.data), own.size); };
  if (LentTables::IsToken(text(spec.channel_tables))) {
    site->token = text(spec.channel_tables);
    site->image_tables = text(spec.image_tables);
    site->route_tables = text(spec.route_tables);
  } else if (const bs_status status = site->load(spec)) {
    return ffi::Unexpected(error_of(status));
  }
  return site;
}

// The core refuses the dtype that stands for all others.
int32_t dtype_of(ffi::DataType type) {
  using Type = ffi::DataType;
  return type == Type::F32    ? BS_FLOAT32
         : type == Type::F16  ? BS_FLOAT16
         : type == Type::BF16 ? BS_BFLOAT16
         : type == Type::F64  ? BS_FLOAT64
                              : -1;
}

bs_tensor tensor_of(const ffi::AnyBuffer& buffer) {
  const auto shape = buffer.dimensions();
  bs_tensor tensor{
      true, dtype_of(buffer.element_type()), static_cast<int32_t>(shape.size()), false, {}, {}, buffer.untyped_data()};
  std::copy_n(shape.begin(), std::min<size_t>(shape.size(), BS_MAX_RANK), tensor.shape);
  return tensor;
}

// False if the operands are not those that the attributes list.
bool add_tensors(bs_call& call, int32_t vectors, ffi::RemainingArgs operands, const ffi::AnyBuffer& result) {
  const size_t without_residual = 2 + __builtin_popcount(vectors & ((1 << BS_VECTOR_COUNT) - 1));
  if (operands.size() != without_residual && operands.size() != without_residual + 1) return false;
  size_t index = 0;
  const auto next = [&] { return tensor_of(*operands.get<ffi::AnyBuffer>(index++)); };
  call.source = next();
  call.operand = next();
  if (operands.size() > without_residual) call.residual = next();
  for (int vector = 0; vector < BS_VECTOR_COUNT; ++vector) {
    if (vectors >> vector & 1) call.vectors[vector] = next();
  }
  call.result = tensor_of(result);
  return true;
}

ffi::Error wrong_operands() {
  return ffi::Error::InvalidArgument(std::string(kTarget) + " has the wrong number of operands");
}

// Scratch comes from the heap: XLA has no allocator on the host, and would size a buffer before the threads are known.
ffi::Error execute_on_cpu(ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> result, CallSite* site,
                          ffi::ThreadPool pool) {
  bs_call call = site->call;
  if (!add_tensors(call, site->vectors, operands, *result)) return wrong_operands();
  std::shared_ptr<LoadedMap> map;
  if (ffi::Error error = site->find_map(map); error.failure()) return error;
  const auto submit = [](void* own, void (*task)(void*), void* argument) {
    static_cast<ffi::ThreadPool*>(own)->Schedule([task, argument] { task(argument); });
  };
  call.threads = {static_cast<int32_t>(std::max<int64_t>(pool.num_threads(), 1)), &pool, submit, nullptr};

  std::shared_ptr<bs_prepared> prepared;
  if (site->prepares) {
    uint64_t hash = 0;
    if (const bs_status status = bs_hash_weights(map->convolution, &call, &hash)) return error_of(status);
    prepared = map->prepared_for(hash);
    call.prepared = prepared.get();
  }
  return error_of(bs_run(map->convolution, &call));
}

// XLA takes the memory back when the handler returns, and reuses it in the order of the stream.
struct GpuScratch {
  bs_allocator as_allocator() {
    return {this, allocate, [](void*, void*) {}};
  }

  static void* allocate(void* pool, size_t bytes) {
    const auto& [allocator, refused_bytes] = *static_cast<GpuScratch*>(pool);
    if (refused_bytes && bytes >= *refused_bytes) return nullptr;
    void* memory = allocator.Allocate(bytes, /*alignment=*/16).value_or(nullptr);
    if (refused_bytes && !memory) *refused_bytes = bytes;
    return memory;
  }

  ffi::ScratchAllocator& allocator;
  std::atomic<size_t>* refused_bytes;  // null where there is nothing to fall back on
};

// XLA makes the device's context current while an executable runs. It lends no memory that outlasts a call, so the core
// allocates the tables itself. Weights are packed at every call: the host would have to wait for their hash.
ffi::Error execute_on_gpu(ffi::RemainingArgs operands, ffi::Result<ffi::AnyBuffer> result, CallSite* site, void* stream,
                          ffi::ScratchAllocator allocator) {
  bs_call call = site->call;
  if (!add_tensors(call, site->vectors, operands, *result)) return wrong_operands();
  std::shared_ptr<LoadedMap> map;
  if (ffi::Error error = site->find_map(map); error.failure()) return error;
  GpuScratch optional{allocator, &site->refused_bytes}, needed{allocator, nullptr};
  call.backend = BS_CUDA;
  call.allocator = needed.as_allocator();
  call.warn = framework.warn;
  call.cuda.stream = stream;
  call.cuda.device = BS_CURRENT_DEVICE;
  call.cuda.scratch = optional.as_allocator();
  if (framework.allows_tf32) call.cuda.allow_tf32 = framework.allows_tf32();
  if (framework.requires_determinism) call.cuda.deterministic = framework.requires_determinism();
  return error_of(bs_run(map->convolution, &call));
}

template <bool kOnGpu>
auto bind_call() {
  return ffi::Ffi::Bind().RemainingArgs().Ret<ffi::AnyBuffer>().Ctx<ffi::State<SiteOn<kOnGpu>>>();
}

XLA_FFI_DEFINE_HANDLER(kInstantiateOnCpu, instantiate<false>, ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kInstantiateOnGpu, instantiate<true>, ffi::Ffi::BindInstantiate().Attrs());
XLA_FFI_DEFINE_HANDLER(kExecuteOnCpu, execute_on_cpu, bind_call<false>().Ctx<ffi::ThreadPool>());
// Not marked as fit for CUDA graphs: a first call uploads tables, and scratch moves between calls.
XLA_FFI_DEFINE_HANDLER(kExecuteOnGpu, execute_on_gpu,
                       bind_call<true>().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::ScratchAllocator>());

const struct Platform {
  const char* name;
  ffi::TypeId* type_id;
  XLA_FFI_TypeInfo* type;
  XLA_FFI_Handler *instantiate, *execute;
} kPlatforms[] = {{"Host", &SiteOn<false>::id, &SiteOn<false>::type, kInstantiateOnCpu, kExecuteOnCpu},
                  {"CUDA", &SiteOn<true>::id, &SiteOn<true>::type, kInstantiateOnGpu, kExecuteOnGpu}};

}  // namespace

std::string register_handlers(const XLA_FFI_Api* api, const Framework& given) {
  framework = given;
  XLA_FFI_Error* error = nullptr;
  for (const Platform& platform : kPlatforms) {
    XLA_FFI_Handler_Bundle handlers{};
    handlers.instantiate = platform.instantiate;
    handlers.execute = platform.execute;
    const std::string type_name = std::string(kTarget) + platform.name;
    if (!error) error = ffi::Ffi::RegisterTypeId(api, type_name, platform.type_id, platform.type);
    if (!error) error = ffi::Ffi::RegisterStaticHandler(api, kTarget, platform.name, handlers);
  }
  if (!error) return {};
  const std::string message = ffi::internal::GetErrorMessage(api, error);
  ffi::internal::DestroyError(api, error);
  return "XLA refused blocksparse's handlers: " + message;
}

}  // namespace blocksparse::xla_ffi

void bs_xla_handlers(int32_t on_gpu, void* addresses[4]) {
  const auto& platform = blocksparse::xla_ffi::kPlatforms[on_gpu != 0];
  addresses[0] = platform.type_id;
  addresses[1] = platform.type;
  addresses[2] = reinterpret_cast<void*>(platform.instantiate);
  addresses[3] = reinterpret_cast<void*>(platform.execute);
}
