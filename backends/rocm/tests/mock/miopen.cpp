// A libMIOpen that reads its arguments as the real header defines them, and computes on the
// emulator.
#include <miopen/miopen.h>

#include <algorithm>

#include "emulated_gpus.h"

namespace {

// The header declares each object as an empty struct, which these extend.
struct Handle : miopenHandle { hipStream_t stream; };
struct TensorData : miopenTensorDescriptor { miopenDataType_t dtype; int rank, shape[5], strides[5]; };
struct SettingsData : miopenConvolutionDescriptor {
    int dimensions, padding[3], stride[3], dilation[3], groups, attributes[2];
};

Handle* own(miopenHandle_t handle) { return static_cast<Handle*>(handle); }
TensorData* own(miopenTensorDescriptor_t tensor) { return static_cast<TensorData*>(tensor); }
SettingsData* own(miopenConvolutionDescriptor_t settings) { return static_cast<SettingsData*>(settings); }

constexpr miopenStatus_t OK = miopenStatusSuccess;
constexpr uint64_t GOOD = 107, UNCOMPILABLE = 108;
constexpr size_t WORKSPACE = 1000;

// Only GOOD may be run. The others are Winograd's, im2col, without a compiler, and naive.
constexpr miopenConvSolution_t SOLUTIONS[] = {
    {1, 0, 84, miopenConvolutionAlgoWinograd},
    {2, 64, 91, miopenConvolutionAlgoGEMM},
    {3, 0, UNCOMPILABLE, miopenConvolutionAlgoImplicitGEMM},
    {4, 0, 85, miopenConvolutionAlgoDirect},
    {5, WORKSPACE, GOOD, miopenConvolutionAlgoImplicitGEMM},
};

using Tensor = miopenTensorDescriptor_t;
using Settings = miopenConvolutionDescriptor_t;

miopenStatus_t list(Settings settings, size_t room, size_t* count, miopenConvSolution_t* solutions) {
    *count = std::min(room, std::size(SOLUTIONS));
    std::copy_n(SOLUTIONS, *count, solutions);
    // The emulator's library rejects these.
    return own(settings)->groups == 3 ? miopenStatusNotImplemented : OK;
}

miopenStatus_t run(int pass, miopenHandle_t handle, Tensor x, const void* at_x, Tensor w, const void* at_w,
                   Tensor y, const void* at_y, Settings settings, void* workspace, size_t bytes, uint64_t id) {
    Emulator* gpu = mock_emulator(own(handle)->stream);
    const char* dtype = own(x)->dtype == miopenHalf ? "f16" : own(x)->dtype == miopenBFloat16 ? "bf16" : "f32";
    Convolution call{pass, own(x)->rank, own(settings)->groups, {(size_t)at_x, (size_t)at_w, (size_t)at_y}, (size_t)workspace};
    const Tensor tensors[] = {x, w, y};
    for (int i = 0; i < 3; i++) {
        std::copy_n(own(tensors[i])->shape, 5, call.shapes[i]);
        std::copy_n(own(tensors[i])->strides, 5, call.strides[i]);
        call.stride[i] = own(settings)->stride[i], call.padding[i] = own(settings)->padding[i];
        call.dilation[i] = own(settings)->dilation[i];
    }
    const bool valid = gpu && id == GOOD && bytes == WORKSPACE && own(w)->dtype == own(x)->dtype && own(y)->dtype == own(x)->dtype &&
                       own(settings)->dimensions == own(x)->rank - 2 &&
                       own(settings)->attributes[MIOPEN_CONVOLUTION_ATTRIB_DETERMINISTIC] == 1 &&
                       own(settings)->attributes[MIOPEN_CONVOLUTION_ATTRIB_FP16_ALT_IMPL] == 0;
    return valid && emulator_convolve(gpu, dtype, &call) ? OK : miopenStatusBadParm;
}

}  // namespace

extern "C" {

const char* miopenGetErrorString(miopenStatus_t) { return "mock error"; }
miopenStatus_t miopenGetVersion(size_t* major, size_t* minor, size_t* patch) { return *major = 3, *minor = *patch = 0, OK; }
miopenStatus_t miopenCreateWithStream(miopenHandle_t* handle, hipStream_t stream) { return *handle = new Handle{{}, stream}, OK; }
miopenStatus_t miopenDestroy(miopenHandle_t handle) { return delete own(handle), OK; }
miopenStatus_t miopenCreateTensorDescriptor(Tensor* tensor) { return *tensor = new TensorData{}, OK; }
miopenStatus_t miopenDestroyTensorDescriptor(Tensor tensor) { return delete own(tensor), OK; }
miopenStatus_t miopenCreateConvolutionDescriptor(Settings* settings) { return *settings = new SettingsData{}, OK; }
miopenStatus_t miopenDestroyConvolutionDescriptor(Settings settings) { return delete own(settings), OK; }
miopenStatus_t miopenSetConvolutionGroupCount(Settings settings, int groups) { return own(settings)->groups = groups, OK; }

miopenStatus_t miopenSetConvolutionAttribute(Settings settings, miopenConvolutionAttrib_t attribute, int value) {
    return own(settings)->attributes[attribute] = value, OK;
}

miopenStatus_t miopenSetTensorDescriptor(Tensor tensor, miopenDataType_t dtype, int rank, const int* shape, const int* strides) {
    *own(tensor) = {{}, dtype, rank};
    std::copy_n(shape, rank, own(tensor)->shape), std::copy_n(strides, rank, own(tensor)->strides);
    return OK;
}

// As in the real library, this resets the groups and the attributes.
miopenStatus_t miopenInitConvolutionNdDescriptor(Settings settings, int dimensions, const int* padding, const int* stride,
                                                 const int* dilation, miopenConvolutionMode_t mode) {
    *own(settings) = {{}, dimensions, {}, {}, {}, 1, {-1, 0}};
    std::copy_n(padding, dimensions, own(settings)->padding), std::copy_n(stride, dimensions, own(settings)->stride);
    std::copy_n(dilation, dimensions, own(settings)->dilation);
    return mode == miopenConvolution ? OK : miopenStatusBadParm;
}

// FIRST, SECOND and RESULT are the tensors in the order of the pass's parameters in the header.
#define PASS(NAME, NUMBER, FIRST, SECOND, RESULT)                                                                     \
    miopenStatus_t miopenConvolution##NAME##GetSolution(miopenHandle_t, Tensor, Tensor, Settings settings, Tensor,    \
                                                        size_t room, size_t* count, miopenConvSolution_t* found) {    \
        return list(settings, room, count, found);                                                                    \
    }                                                                                                                 \
    miopenStatus_t miopenConvolution##NAME##CompileSolution(miopenHandle_t, Tensor, Tensor, Settings, Tensor,         \
                                                            uint64_t id) {                                            \
        return id == UNCOMPILABLE ? miopenStatusUnknownError : OK;                                                    \
    }                                                                                                                 \
    miopenStatus_t miopenConvolution##NAME##Immediate(miopenHandle_t handle, Tensor FIRST, const void* at_##FIRST,    \
                                                      Tensor SECOND, const void* at_##SECOND, Settings settings,      \
                                                      Tensor RESULT, void* at_##RESULT, void* workspace,              \
                                                      size_t bytes, uint64_t id) {                                    \
        return run(NUMBER, handle, x, at_x, w, at_w, y, at_y, settings, workspace, bytes, id);                        \
    }
PASS(Forward, 0, w, x, y)
PASS(BackwardData, 1, y, w, x)
PASS(BackwardWeights, 2, y, x, w)

}
