// Holds src/onnxruntime/c_api.h to ONNX Runtime's own header. It passes if it compiles.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "onnxruntime/c_api.h"

namespace blocksparse::ort {

// The runtime's type for one of ours.
template <typename Ours>
struct Theirs {
  using Type = Ours;
};
template <typename Ours>
using Their = typename Theirs<Ours>::Type;

#define SAME_TYPE(ours, theirs)                  \
  static_assert(sizeof(ours) == sizeof(theirs)); \
  template <>                                    \
  struct Theirs<ours> {                          \
    using Type = theirs;                         \
  }
SAME_TYPE(ErrorCode, OrtErrorCode);
SAME_TYPE(ElementType, ONNXTensorElementDataType);
SAME_TYPE(ElementType*, ONNXTensorElementDataType*);
SAME_TYPE(Presence, OrtCustomOpInputOutputCharacteristic);
SAME_TYPE(MemoryType, OrtMemType);
SAME_TYPE(const CustomOp*, const OrtCustomOp*);

template <typename Result, typename... Parameters>
struct Theirs<Result (*)(Parameters...)> {
  using Type = Their<Result> (*)(Their<Parameters>...);
};

// Their functions may also be noexcept, and have attributes that are no part of the ABI.
#pragma GCC diagnostic ignored "-Wignored-attributes"
#define SAME_FUNCTION(Ours, Real, name) \
  static_assert(std::is_convertible_v<decltype(Real::name), Their<decltype(Ours::name)>>, #name)

#define CHECK_SLOT(slot, name, ...)                                     \
  static_assert(offsetof(OrtApi, name) == slot * sizeof(void*), #name); \
  SAME_FUNCTION(Api, OrtApi, name);
BS_ORT_FUNCTIONS(CHECK_SLOT)

// The last function of version 18, after which none of ours may come.
#define CHECK_AGE(slot, name, ...) \
  static_assert(slot * sizeof(void*) <= offsetof(OrtApi, AddExternalInitializersFromFilesInMemory), #name);
static_assert(kApiVersion == 18);
BS_ORT_FUNCTIONS(CHECK_AGE)

#define CHECK_MEMBER(Ours, Real, name)                                \
  static_assert(offsetof(Ours, name) == offsetof(Real, name), #name); \
  SAME_FUNCTION(Ours, Real, name)
CHECK_MEMBER(ApiBase, OrtApiBase, GetApi);
CHECK_MEMBER(ApiBase, OrtApiBase, GetVersionString);
CHECK_MEMBER(CustomOp, OrtCustomOp, version);
CHECK_MEMBER(CustomOp, OrtCustomOp, GetName);
CHECK_MEMBER(CustomOp, OrtCustomOp, GetExecutionProviderType);
CHECK_MEMBER(CustomOp, OrtCustomOp, GetInputType);
CHECK_MEMBER(CustomOp, OrtCustomOp, GetInputTypeCount);
CHECK_MEMBER(CustomOp, OrtCustomOp, GetOutputType);
CHECK_MEMBER(CustomOp, OrtCustomOp, GetOutputTypeCount);
CHECK_MEMBER(CustomOp, OrtCustomOp, KernelDestroy);
CHECK_MEMBER(CustomOp, OrtCustomOp, GetInputCharacteristic);
CHECK_MEMBER(CustomOp, OrtCustomOp, GetOutputCharacteristic);
CHECK_MEMBER(CustomOp, OrtCustomOp, GetInputMemoryType);
CHECK_MEMBER(CustomOp, OrtCustomOp, CreateKernelV2);
CHECK_MEMBER(CustomOp, OrtCustomOp, KernelComputeV2);
CHECK_MEMBER(CustomOp, OrtCustomOp, GetMayInplace);
CHECK_MEMBER(CustomOp, OrtCustomOp, ReleaseMayInplace);
static_assert(sizeof(CustomOp) == offsetof(OrtCustomOp, ReleaseAliasMap) + sizeof(void*));

constexpr bool same(int ours, int theirs) { return ours == theirs; }
static_assert(same(kFail, ORT_FAIL) && same(kInvalidArgument, ORT_INVALID_ARGUMENT));
static_assert(same(kRequired, INPUT_OUTPUT_REQUIRED) && same(kOptional, INPUT_OUTPUT_OPTIONAL));
static_assert(same(kDefaultMemory, OrtMemTypeDefault));
static_assert(same(kAnyType, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED));
static_assert(same(kFloat32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT));
static_assert(same(kUint8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8) && same(kInt8, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8));
static_assert(same(kInt32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32) && same(kInt64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64));

}  // namespace blocksparse::ort
