// Prints a line for each thing that engine.h claims: its name, our version of it, and the engine's.
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <type_traits>

#include "engine.h"

// As much of a type as a call depends on. Handles are `void *` in engine.h, and enums are `int`.
template <class T> void describe() {
    if constexpr (std::is_void_v<T>)
        printf("void,");
    else if constexpr (std::is_pointer_v<T>)
        printf("pointer,");
    else
        printf("%s%zu,", std::is_floating_point_v<T> ? "float" : "int", 8 * sizeof(T));
}

template <class Result, class... Arguments> void signature(Result (*)(Arguments...)) {
    printf(" "), describe<Result>(), (describe<Arguments>(), ...);
}

#define SAME(name, ours, theirs) printf("%s %zu %zu\n", name, (size_t)(ours), (size_t)(theirs));
#define SAME_CALL(name, Ours, Theirs) \
    printf(name "()"), signature((Ours) nullptr), signature((Theirs) nullptr), puts("");

#define FUNCTION(place, name, result, ...)                           \
    SAME(#name, place * sizeof(AnyFunction), offsetof(OrtApi, name)) \
    SAME_CALL(#name, result (*)(__VA_ARGS__), decltype(OrtApi::name))
#define FIELD(name) SAME(#name, offsetof(Operator, name), offsetof(OrtCustomOp, name))
#define METHOD(name) FIELD(name) SAME_CALL(#name, decltype(Operator::name), decltype(OrtCustomOp::name))

int main() {
    ENGINE_FUNCTIONS(FUNCTION);
    SAME("GetApi", offsetof(EngineBase, GetApi), offsetof(OrtApiBase, GetApi));
    SAME_CALL("GetApi", decltype(EngineBase::GetApi), decltype(OrtApiBase::GetApi));

    FIELD(version);
    FIELD(CreateKernel);
    FIELD(KernelCompute);
    METHOD(GetName);
    METHOD(GetExecutionProviderType);
    METHOD(GetInputType);
    METHOD(GetInputTypeCount);
    METHOD(GetOutputType);
    METHOD(GetOutputTypeCount);
    METHOD(KernelDestroy);
    METHOD(GetInputCharacteristic);
    METHOD(GetOutputCharacteristic);
    METHOD(GetInputMemoryType);
    METHOD(CreateKernelV2);
    METHOD(KernelComputeV2);
    METHOD(InferOutputShapeFn);
    // A later engine may have more fields, and reads only those of the version that an operator states.
    SAME("last_field", sizeof(Operator), offsetof(OrtCustomOp, ReleaseAliasMap) + sizeof(AnyFunction));
    if (ORT_API_VERSION == ENGINE_VERSION) SAME("size", sizeof(Operator), sizeof(OrtCustomOp));
    SAME("is_new_enough", true, ORT_API_VERSION >= ENGINE_VERSION);

    SAME("TYPE_FLOAT32", TYPE_FLOAT32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
    SAME("TYPE_UINT8", TYPE_UINT8, ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8);
    SAME("TYPE_INT64", TYPE_INT64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64);
    SAME("STATUS_FAIL", STATUS_FAIL, ORT_FAIL);
    SAME("ATTRIBUTE_INT", ATTRIBUTE_INT, ORT_OP_ATTR_INT);
    // What as_usual in operator.c returns.
    SAME("required", 0, INPUT_OUTPUT_REQUIRED);
    SAME("ordinary_memory", 0, OrtMemTypeDefault);
}
