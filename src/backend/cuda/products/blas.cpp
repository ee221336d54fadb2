// cuBLASLt is column-major, where our row-major matrix is its own transpose. So it is asked for
// out^T = b^T a^T: its A is our b, its B is our a, and its bias runs along our columns.

#include "backend/cuda/products/blas.h"

#include <bit>

#include "base/shared_library.h"

namespace bevatron::cuda {
namespace {

/// What NVIDIA recommends for Hopper.
constexpr int64_t kWorkspaceBytes = int64_t{32} << 20;
/// Rows of varying length make new shapes without end.
constexpr size_t kMostPlans = 4096;

cudaDataType type_of(DType dtype) {
  switch (dtype) {
    case DType::bf16: return CUDA_R_16BF;
    case DType::f16: return CUDA_R_16F;
    case DType::e4m3: return CUDA_R_8F_E4M3;
    case DType::e5m2: return CUDA_R_8F_E5M2;
    default: require(dtype == DType::f32, "matmul: not a floating-point type"); return CUDA_R_32F;
  }
}

/// In bytes, up to the 256 that the library assumes unless it is told otherwise.
uint32_t alignment_of(const Tensor& matrix, int64_t step) {
  const auto bits = reinterpret_cast<uintptr_t>(matrix.address()) |
                    static_cast<uintptr_t>(step * size_of(matrix.dtype())) | 256;
  return uint32_t{1} << std::countr_zero(bits);
}

/// C is read only if there is an addend, but it is always described.
const Tensor& c_of(const Matmul& op) { return op.addend ? op.addend : op.out; }

/// All that a plan depends on.
std::vector<int64_t> key_of(const Matmul& op, const Batch& batch) {
  std::vector<int64_t> key{op.transpose_a, op.transpose_b, batch.count,       batch.a_step,
                           batch.b_step,   batch.out_step, has_quick_sums(op)};
  for (const Tensor* operand : {&op.a, &op.b, &op.out, &op.addend, &op.bias, &op.a_scale}) {
    key.insert(key.end(), {static_cast<int64_t>(operand->dtype()), operand->rows(), operand->cols(),
                           operand->row_stride(), alignment_of(*operand, 0)});
  }
  return key;
}

}  // namespace

BlasLibrary BlasLibrary::load() {
  const std::string name = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  const SharedLibrary library({name, BEVATRON_CUDA_LIBRARY_FOLDER "/" + name});
  return {BEVATRON_SYMBOL(library, cublasLtCreate),
          BEVATRON_SYMBOL(library, cublasLtDestroy),
          BEVATRON_SYMBOL(library, cublasLtMatmulAlgoGetHeuristic),
          BEVATRON_SYMBOL(library, cublasLtMatmul),
          BEVATRON_SYMBOL(library, cublasLtGetStatusString),
          BEVATRON_SYMBOL(library, cublasLtMatmulDescCreate),
          BEVATRON_SYMBOL(library, cublasLtMatmulDescSetAttribute),
          BEVATRON_SYMBOL(library, cublasLtMatmulDescDestroy),
          BEVATRON_SYMBOL(library, cublasLtMatrixLayoutCreate),
          BEVATRON_SYMBOL(library, cublasLtMatrixLayoutSetAttribute),
          BEVATRON_SYMBOL(library, cublasLtMatrixLayoutDestroy),
          BEVATRON_SYMBOL(library, cublasLtMatmulPreferenceCreate),
          BEVATRON_SYMBOL(library, cublasLtMatmulPreferenceSetAttribute),
          BEVATRON_SYMBOL(library, cublasLtMatmulPreferenceDestroy)};
}

struct Blas::Plan {
  Owned<cublasLtMatmulDescOpaque_t> operation;
  Owned<cublasLtMatrixLayoutOpaque_t> a, b, c, d;
  cublasLtMatmulAlgo_t algorithm;
};

Blas::Blas(const BlasLibrary& library, Site& site)
    : library_(library), site_(site), handle_(nullptr, library.destroy) {
  cublasLtHandle_t handle = nullptr;
  check(library_.create(&handle), "start");
  handle_.reset(handle);
}

Blas::~Blas() = default;

void Blas::check(cublasStatus_t status, const char* action) const {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("cuBLASLt failed to {} on {}: {}", action, site_.gpu.properties().name,
       library_.status_string(status));
}

Blas::Owned<cublasLtMatrixLayoutOpaque_t> Blas::layout_of(const Tensor& matrix, int64_t count,
                                                          int64_t step) const {
  cublasLtMatrixLayout_t layout = nullptr;
  check(library_.create_layout(&layout, type_of(matrix.dtype()), matrix.cols(), matrix.rows(),
                               matrix.row_stride()),
        "describe a matrix");
  Owned<cublasLtMatrixLayoutOpaque_t> owned(layout, library_.destroy_layout);
  if (count > 1) {
    set(library_.set_layout, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<int32_t>(count));
    set(library_.set_layout, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, step);
  }
  return owned;
}

Blas::Owned<cublasLtMatmulPreferenceOpaque_t> Blas::preference_for(const Matmul& op,
                                                                   const Batch& batch) const {
  cublasLtMatmulPreference_t preference = nullptr;
  check(library_.create_preference(&preference), "describe a product");
  Owned<cublasLtMatmulPreferenceOpaque_t> owned(preference, library_.destroy_preference);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    set(library_.set_preference, preference, attribute, value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{kWorkspaceBytes});
  // The other schemes of a split sum would round its parts to the output's type.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment_of(op.b, batch.b_step));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment_of(op.a, batch.a_step));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment_of(c_of(op), batch.out_step));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment_of(op.out, batch.out_step));
  return owned;
}

void Blas::set_pointers(cublasLtMatmulDesc_t operation, const Matmul& op) const {
  const auto point = [&](cublasLtMatmulDescAttributes_t attribute, const Tensor& operand) {
    if (operand) set(library_.set_operation, operation, attribute, operand.address());
  };
  point(CUBLASLT_MATMUL_DESC_BIAS_POINTER, op.bias);
  point(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, op.b_scale);
  point(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, op.a_scale);
}

std::unique_ptr<Blas::Plan> Blas::make_plan(const Matmul& op, const Batch& batch) const {
  cublasLtMatmulDesc_t operation = nullptr;
  check(library_.create_operation(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F),
        "describe a product");
  auto plan = std::make_unique<Plan>(Plan{{operation, library_.destroy_operation},
                                          layout_of(op.b, batch.count, batch.b_step),
                                          layout_of(op.a, batch.count, batch.a_step),
                                          layout_of(c_of(op), batch.count, batch.out_step),
                                          layout_of(op.out, batch.count, batch.out_step)});
  const auto describe = [&](cublasLtMatmulDescAttributes_t attribute, int32_t value) {
    set(library_.set_operation, operation, attribute, value);
  };
  describe(CUBLASLT_MATMUL_DESC_TRANSA, op.transpose_b ? CUBLAS_OP_T : CUBLAS_OP_N);
  describe(CUBLASLT_MATMUL_DESC_TRANSB, op.transpose_a ? CUBLAS_OP_T : CUBLAS_OP_N);
  if (has_quick_sums(op))
    set(library_.set_operation, operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  if (op.bias) {
    describe(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    describe(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, type_of(op.bias.dtype()));
  }
  set_pointers(operation, op);  // The choice depends on their alignment.

  // The first choice is taken untimed, since a timed one would differ from run to run.
  cublasLtMatmulHeuristicResult_t choice{};
  int found = 0;
  const cublasStatus_t status =
      library_.choose(handle_.get(), operation, plan->a.get(), plan->b.get(), plan->c.get(),
                      plan->d.get(), preference_for(op, batch).get(), 1, &choice, &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_INVALID_VALUE)
    return nullptr;
  check(status, "choose a kernel");
  if (found == 0 || choice.state != CUBLAS_STATUS_SUCCESS) return nullptr;
  plan->algorithm = choice.algo;
  return plan;
}

bool Blas::multiply(const Matmul& op, const Batch& batch) {
  std::vector<int64_t> key = key_of(op, batch);
  auto entry = plans_.find(key);
  if (entry == plans_.end()) {
    if (plans_.size() >= kMostPlans) plans_.clear();
    entry = plans_.emplace(std::move(key), make_plan(op, batch)).first;
  }
  const Plan* plan = entry->second.get();
  if (plan == nullptr) return false;

  if (!workspace_) workspace_ = site_.backend.empty(DType::u8, {kWorkspaceBytes});
  set_pointers(plan->operation.get(), op);
  const float alpha = 1;
  const float beta = op.addend ? 1 : 0;
  const cublasStatus_t status =
      library_.matmul(handle_.get(), plan->operation.get(), &alpha, op.b.address(), plan->a.get(),
                      op.a.address(), plan->b.get(), &beta, c_of(op).address(), plan->c.get(),
                      op.out.address(), plan->d.get(), &plan->algorithm, workspace_.address(),
                      kWorkspaceBytes, static_cast<cudaStream_t>(site_.gpu.compute().handle()));
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) {
    entry->second.reset();
    return false;
  }
  check(status, "multiply");
  return true;
}

}  // namespace bevatron::cuda
