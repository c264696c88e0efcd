// The part of ONNX Runtime's C API that we use. Its wheel has no headers, and its ABI only ever grows: the API is a
// table of functions, in which each keeps its slot. tests/native/onnxruntime_abi_test.cc holds all this to the real
// header.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtApi;
struct OrtCustomOp;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace blocksparse::ort {

// That of ONNX Runtime 1.18, the first to let an operator overwrite an input and use the session's allocator.
constexpr uint32_t kApiVersion = 18;

enum ErrorCode : int { kFail = 1, kInvalidArgument = 2 };
enum ElementType : int { kAnyType = 0, kFloat32 = 1, kUint8 = 2, kInt8 = 3, kInt32 = 6, kInt64 = 7 };
enum Presence : int { kRequired = 0, kOptional = 1 };
enum MemoryType : int { kDefaultMemory = 0 };

// F(slot, name, result, parameters...)
#define BS_ORT_FUNCTIONS(F)                                                                                       \
  F(0, CreateStatus, OrtStatus*, ErrorCode, const char*)                                                          \
  F(2, GetErrorMessage, const char*, const OrtStatus*)                                                            \
  F(26, CreateCustomOpDomain, OrtStatus*, const char*, OrtCustomOpDomain**)                                       \
  F(27, CustomOpDomain_Add, OrtStatus*, OrtCustomOpDomain*, const OrtCustomOp*)                                   \
  F(28, AddCustomOpDomain, OrtStatus*, OrtSessionOptions*, OrtCustomOpDomain*)                                    \
  F(51, GetTensorMutableData, OrtStatus*, OrtValue*, void**)                                                      \
  F(60, GetTensorElementType, OrtStatus*, const OrtTensorTypeAndShapeInfo*, ElementType*)                         \
  F(61, GetDimensionsCount, OrtStatus*, const OrtTensorTypeAndShapeInfo*, size_t*)                                \
  F(62, GetDimensions, OrtStatus*, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t)                            \
  F(65, GetTensorTypeAndShape, OrtStatus*, const OrtValue*, OrtTensorTypeAndShapeInfo**)                          \
  F(75, AllocatorAlloc, OrtStatus*, OrtAllocator*, size_t, void**)                                                \
  F(76, AllocatorFree, OrtStatus*, OrtAllocator*, void*)                                                          \
  F(78, GetAllocatorWithDefaultOptions, OrtStatus*, OrtAllocator**)                                               \
  F(85, KernelInfoGetAttribute_float, OrtStatus*, const OrtKernelInfo*, const char*, float*)                      \
  F(86, KernelInfoGetAttribute_int64, OrtStatus*, const OrtKernelInfo*, const char*, int64_t*)                    \
  F(87, KernelInfoGetAttribute_string, OrtStatus*, const OrtKernelInfo*, const char*, char*, size_t*)             \
  F(88, KernelContext_GetInputCount, OrtStatus*, const OrtKernelContext*, size_t*)                                \
  F(90, KernelContext_GetInput, OrtStatus*, const OrtKernelContext*, size_t, const OrtValue**)                    \
  F(91, KernelContext_GetOutput, OrtStatus*, OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)       \
  F(93, ReleaseStatus, void, OrtStatus*)                                                                          \
  F(96, ReleaseValue, void, OrtValue*)                                                                            \
  F(99, ReleaseTensorTypeAndShapeInfo, void, OrtTensorTypeAndShapeInfo*)                                          \
  F(132, ReleaseAllocator, void, OrtAllocator*)                                                                   \
  F(163, KernelInfoGetAttributeArray_int64, OrtStatus*, const OrtKernelInfo*, const char*, int64_t*, size_t*)     \
  F(230, KernelInfo_GetInputCount, OrtStatus*, const OrtKernelInfo*, size_t*)                                     \
  F(232, KernelInfo_GetInputName, OrtStatus*, const OrtKernelInfo*, size_t, char*, size_t*)                       \
  F(236, KernelInfoGetAttribute_tensor, OrtStatus*, const OrtKernelInfo*, const char*, OrtAllocator*, OrtValue**) \
  F(244, KernelInfo_GetNodeName, OrtStatus*, const OrtKernelInfo*, char*, size_t*)                                \
  F(249, KernelInfoGetConstantInput_tensor, OrtStatus*, const OrtKernelInfo*, size_t, int*, const OrtValue**)     \
  F(274, KernelContext_ParallelFor, OrtStatus*, const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, \
    void*)                                                                                                        \
  F(278, KernelInfoGetAllocator, OrtStatus*, const OrtKernelInfo*, MemoryType, OrtAllocator**)

struct Api {
#define BS_DECLARE(slot, name, Result, ...) Result (*name)(__VA_ARGS__);
  BS_ORT_FUNCTIONS(BS_DECLARE)
#undef BS_DECLARE
};

struct ApiBase {
  const OrtApi* (*GetApi)(uint32_t version);  // null if the runtime is older
  const char* (*GetVersionString)();
};

// OrtCustomOp. A void* stands for a function that we leave null.
struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void* kernel);
  Presence (*GetInputCharacteristic)(const CustomOp*, size_t);
  Presence (*GetOutputCharacteristic)(const CustomOp*, size_t);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t);
  void *GetVariadicInputMinArity, *GetVariadicInputHomogeneity;
  void *GetVariadicOutputMinArity, *GetVariadicOutputHomogeneity;
  OrtStatus* (*CreateKernelV2)(const CustomOp*, const OrtApi*, const OrtKernelInfo*, void** kernel);
  OrtStatus* (*KernelComputeV2)(void* kernel, OrtKernelContext*);
  void *InferOutputShapeFn, *GetStartVersion, *GetEndVersion;
  size_t (*GetMayInplace)(int** inputs, int** outputs);
  void (*ReleaseMayInplace)(int* inputs, int* outputs);
  void *GetAliasMap, *ReleaseAliasMap;
};

}  // namespace blocksparse::ort
