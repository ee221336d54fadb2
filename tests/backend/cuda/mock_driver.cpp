// A libcuda.so.1 that lets cuDNN load the kernels that it has compiled, and can do nothing else.

#include <cstdint>

namespace {

constexpr int kSuccess = 0;
constexpr int kNoDevice = 100;

int hand_out(uintptr_t* handle) {
  *handle = 1;
  return kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the driver's names.
extern "C" {

int cuLibraryLoadData(uintptr_t* library) { return hand_out(library); }
int cuLibraryGetKernel(uintptr_t* kernel) { return hand_out(kernel); }
int cuLibraryUnload() { return kSuccess; }

// cuDNN does not start unless these exist.
int cuCtxGetCurrent() { return kNoDevice; }
int cuCtxGetLimit() { return kNoDevice; }
int cuCtxPopCurrent() { return kNoDevice; }
int cuCtxPushCurrent() { return kNoDevice; }
int cuDeviceGet() { return kNoDevice; }
int cuDeviceGetCount() { return kNoDevice; }
int cuDriverGetVersion() { return kNoDevice; }
int cuGetErrorName() { return kNoDevice; }
int cuGetErrorString() { return kNoDevice; }
int cuInit() { return kNoDevice; }
int cuKernelGetAttribute() { return kNoDevice; }
int cuKernelSetAttribute() { return kNoDevice; }
int cuLaunchCooperativeKernel() { return kNoDevice; }
int cuLaunchKernel() { return kNoDevice; }
int cuLaunchKernelEx() { return kNoDevice; }
int cuLibraryLoadFromFile() { return kNoDevice; }
int cuLinkAddData() { return kNoDevice; }
int cuLinkComplete() { return kNoDevice; }
int cuLinkCreate() { return kNoDevice; }
int cuLinkDestroy() { return kNoDevice; }
int cuOccupancyMaxPotentialClusterSize() { return kNoDevice; }
int cuStreamGetCtx() { return kNoDevice; }
}
// NOLINTEND(readability-identifier-naming)
