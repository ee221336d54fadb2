// The functions of cuDNN that its frontend calls, each passed on to the library, which is opened at
// the first call. The frontend's own way of doing so needs a shared CUDA runtime too, and refuses
// a machine that has two.

#include <cudnn.h>

#include "base/error.h"
#include "base/shared_library.h"

namespace {

const bevatron::SharedLibrary& cudnn() {
  static const std::string name = fmt::format("libcudnn.so.{}", CUDNN_MAJOR);
  static const bevatron::SharedLibrary library({name, BEVATRON_CUDNN_LIBRARY_FOLDER "/" + name});
  return library;
}

}  // namespace

#define BEVATRON_PASS_ON(name, ...)                            \
  static const auto function = BEVATRON_SYMBOL(cudnn(), name); \
  return function(__VA_ARGS__)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

size_t cudnnGetVersion() { BEVATRON_PASS_ON(cudnnGetVersion); }

const char* cudnnGetErrorString(cudnnStatus_t status) {
  BEVATRON_PASS_ON(cudnnGetErrorString, status);
}

void cudnnGetLastErrorString(char* message, size_t size) {
  BEVATRON_PASS_ON(cudnnGetLastErrorString, message, size);
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { BEVATRON_PASS_ON(cudnnCreate, handle); }

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) { BEVATRON_PASS_ON(cudnnDestroy, handle); }

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  BEVATRON_PASS_ON(cudnnSetStream, handle, stream);
}

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t* stream) {
  BEVATRON_PASS_ON(cudnnGetStream, handle, stream);
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  BEVATRON_PASS_ON(cudnnBackendCreateDescriptor, type, descriptor);
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  BEVATRON_PASS_ON(cudnnBackendDestroyDescriptor, descriptor);
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attribute,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  BEVATRON_PASS_ON(cudnnBackendSetAttribute, descriptor, attribute, type, count, values);
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attribute,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t* count, void* values) {
  BEVATRON_PASS_ON(cudnnBackendGetAttribute, descriptor, attribute, type, room, count, values);
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  BEVATRON_PASS_ON(cudnnBackendFinalize, descriptor);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t operands) {
  BEVATRON_PASS_ON(cudnnBackendExecute, handle, plan, operands);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
