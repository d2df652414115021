// The little of ONNX Runtime's C interface that the operators use. A test holds it against the real header.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { ENGINE_VERSION = 24 };
enum { TYPE_FLOAT32 = 1, TYPE_UINT8 = 2, TYPE_INT64 = 7 };
enum { STATUS_FAIL = 1, ATTRIBUTE_INT = 1 };

// NULL is success. Every other handle of the engine's is a `void *` here.
typedef struct Status Status;

// The interface is a table of functions, which only ever grows. These are place, name, result and arguments.
#define ENGINE_FUNCTIONS(F)                                                                               \
    F(0, CreateStatus, Status *, int, const char *)                                                       \
    F(26, CreateCustomOpDomain, Status *, const char *, void **)                                          \
    F(27, CustomOpDomain_Add, Status *, void *, const void *)                                             \
    F(28, AddCustomOpDomain, Status *, void *, void *)                                                    \
    F(51, GetTensorMutableData, Status *, void *, void **)                                                \
    F(55, CastTypeInfoToTensorInfo, Status *, void *, void **)                                            \
    F(57, CreateTensorTypeAndShapeInfo, Status *, void **)                                                \
    F(58, SetTensorElementType, Status *, void *, int)                                                    \
    F(59, SetDimensions, Status *, void *, const int64_t *, size_t)                                       \
    F(61, GetDimensionsCount, Status *, void *, size_t *)                                                 \
    F(62, GetDimensions, Status *, void *, int64_t *, size_t)                                             \
    F(63, GetSymbolicDimensions, Status *, void *, const char **, size_t)                                 \
    F(86, KernelInfoGetAttribute_int64, Status *, void *, const char *, int64_t *)                        \
    F(90, KernelContext_GetInput, Status *, void *, size_t, void **)                                      \
    F(91, KernelContext_GetOutput, Status *, void *, size_t, const int64_t *, size_t, void **)            \
    F(93, ReleaseStatus, void, Status *)                                                                  \
    F(98, ReleaseTypeInfo, void, void *)                                                                  \
    F(99, ReleaseTensorTypeAndShapeInfo, void, void *)                                                    \
    F(234, KernelInfo_GetInputTypeInfo, Status *, void *, size_t, void **)                                \
    F(268, ShapeInferContext_GetInputTypeShape, Status *, void *, size_t, void **)                        \
    F(269, ShapeInferContext_GetAttribute, Status *, void *, const char *, void **)                       \
    F(270, ShapeInferContext_SetOutputTypeShape, Status *, void *, size_t, void *)                        \
    F(271, SetSymbolicDimensions, Status *, void *, const char **, size_t)                                \
    F(272, ReadOpAttr, Status *, void *, int, void *, size_t, size_t *)                                   \
    F(274, KernelContext_ParallelFor, Status *, void *, void (*)(void *, size_t), size_t, size_t, void *) \
    F(297, GetKeyValue, const char *, void *, const char *)                                               \
    F(300, ReleaseKeyValuePairs, void, void *)                                                            \
    F(391, KernelInfo_GetConfigEntries, Status *, void *, void **)                                        \
    F(414, GetTensorElementTypeAndShapeDataReference, Status *, void *, int *, const int64_t **, size_t *)

typedef void (*AnyFunction)(void);

typedef struct {
    const AnyFunction *(*GetApi)(uint32_t version);
} EngineBase;

typedef struct Operator Operator;
struct Operator {
    uint32_t version;
    AnyFunction CreateKernel;
    const char *(*GetName)(const Operator *);
    const char *(*GetExecutionProviderType)(const Operator *);
    int (*GetInputType)(const Operator *, size_t);
    size_t (*GetInputTypeCount)(const Operator *);
    int (*GetOutputType)(const Operator *, size_t);
    size_t (*GetOutputTypeCount)(const Operator *);
    AnyFunction KernelCompute;
    void (*KernelDestroy)(void *kernel);
    int (*GetInputCharacteristic)(const Operator *, size_t);
    int (*GetOutputCharacteristic)(const Operator *, size_t);
    int (*GetInputMemoryType)(const Operator *, size_t);
    AnyFunction for_variadic_operators[4];
    Status *(*CreateKernelV2)(const Operator *, const void *api, void *info, void **kernel);
    Status *(*KernelComputeV2)(void *kernel, void *context);
    Status *(*InferOutputShapeFn)(const Operator *, void *context);
    AnyFunction optional[6];
};
