// cuBLASLt's interface to host_blas(), with descriptors of its own, so that the program needs no
// NVIDIA library. cuda_tests gives the same calls to the real library's descriptors.

#include <cstring>

#include "backend/cuda/stand_ins/driver.h"
#include "backend/cuda/stand_ins/libraries.h"

namespace bevatron::stand_in {
namespace {

/// Values by attribute. Those that are missing read as zero.
using Attributes = std::map<int, std::string>;

// These two are only for use inside a Call.
Handles<void*, Attributes>& descriptors() {
  static auto& all = *new Handles<void*, Attributes>("descriptor");
  return all;
}

Handles<cublasLtHandle_t, int>& gpus_of_handles() {
  static auto& all = *new Handles<cublasLtHandle_t, int>("handle");
  return all;
}

template <class Value>
std::string bytes_of(Value value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

template <class Descriptor>
cublasStatus_t create(const char* name, Descriptor* descriptor, Attributes attributes) {
  const Call call(name);
  *descriptor = static_cast<Descriptor>(descriptors().add(std::move(attributes)));
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(const char* name, void* descriptor) {
  const Call call(name);
  descriptors().remove(descriptor, name);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(const char* name, void* descriptor, int attribute, const void* value,
                   size_t size) {
  const Call call(name);
  descriptors().at(descriptor, name)[attribute].assign(static_cast<const char*>(value), size);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t get(const char* name, void* descriptor, int attribute, void* value, size_t size,
                   size_t* written) {
  const Call call(name);
  const std::string& bytes =
      descriptors().at(descriptor, name).try_emplace(attribute, size, 0).first->second;
  call.insist(bytes.size() == size, "the attribute was set with another size");
  *written = bytes.copy(static_cast<char*>(value), size);
  return CUBLAS_STATUS_SUCCESS;
}

const cuda::BlasLibrary& products_for(const char* name, cublasLtHandle_t handle) {
  static const cuda::BlasLibrary library = cuda::host_blas(library_machine());
  const Call call(name);
  call.insist(gpus_of_handles().at(handle, name) == call.gpu(), "the handle is another GPU's");
  return library;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

const char* cublasLtGetStatusString(cublasStatus_t /*status*/) {
  return "an error of the stand-in";
}

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  const Call call(__func__);
  *handle = gpus_of_handles().add(call.gpu());
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  Call call(__func__);
  call.wait_for_gpu(gpus_of_handles().at(handle, __func__));
  gpus_of_handles().remove(handle, __func__);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t sums,
                                        cudaDataType_t scales) {
  return create(__func__, operation,
                {{CUBLASLT_MATMUL_DESC_COMPUTE_TYPE, bytes_of(sums)},
                 {CUBLASLT_MATMUL_DESC_SCALE_TYPE, bytes_of(scales)},
                 {CUBLASLT_MATMUL_DESC_EPILOGUE, bytes_of(CUBLASLT_EPILOGUE_DEFAULT)},
                 {CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, bytes_of(-1)}});
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          uint64_t rows, uint64_t cols, int64_t ld) {
  return create(__func__, layout,
                {{CUBLASLT_MATRIX_LAYOUT_TYPE, bytes_of(type)},
                 {CUBLASLT_MATRIX_LAYOUT_ROWS, bytes_of(rows)},
                 {CUBLASLT_MATRIX_LAYOUT_COLS, bytes_of(cols)},
                 {CUBLASLT_MATRIX_LAYOUT_LD, bytes_of(ld)},
                 {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, bytes_of(1)}});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(__func__, preference,
                {{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, bytes_of(256)},
                 {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, bytes_of(256)},
                 {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, bytes_of(256)},
                 {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, bytes_of(256)}});
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define BEVATRON_DESCRIPTOR_FUNCTIONS(Kind, Attribute)                                           \
  cublasStatus_t Kind##Destroy(Kind##_t descriptor) { return destroy(__func__, descriptor); }    \
  cublasStatus_t Kind##SetAttribute(Kind##_t descriptor, Attribute attribute, const void* value, \
                                    size_t size) {                                               \
    return set(__func__, descriptor, attribute, value, size);                                    \
  }                                                                                              \
  cublasStatus_t Kind##GetAttribute(Kind##_t descriptor, Attribute attribute, void* value,       \
                                    size_t size, size_t* written) {                              \
    return get(__func__, descriptor, attribute, value, size, written);                           \
  }
// NOLINTEND(bugprone-macro-parentheses)

BEVATRON_DESCRIPTOR_FUNCTIONS(cublasLtMatmulDesc, cublasLtMatmulDescAttributes_t)
BEVATRON_DESCRIPTOR_FUNCTIONS(cublasLtMatrixLayout, cublasLtMatrixLayoutAttribute_t)
BEVATRON_DESCRIPTOR_FUNCTIONS(cublasLtMatmulPreference, cublasLtMatmulPreferenceAttributes_t)

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle,
                                              cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  return products_for(__func__, handle)
      .choose(handle, operation, a, b, c, d, preference, wanted, results, found);
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  return products_for(__func__, handle)
      .matmul(handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout,
              algorithm, workspace, workspace_bytes, stream);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace bevatron::stand_in
