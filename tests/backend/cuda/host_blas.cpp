// cublasLtMatmul as NVIDIA documents it, column-major, on the descriptors of libcublasLt.

#include <gtest/gtest.h>

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/host_gpu.h"
#include "base/shared_library.h"
#include "tensor/host.h"

namespace bevatron::cuda {
namespace {

using Fault = HostMachine::Fault;

/// cublasLtCreate has no argument that could carry it.
HostMachine*& current_machine() {
  static HostMachine* machine = nullptr;
  return machine;
}

const SharedLibrary& descriptor_library() {
  static const SharedLibrary library({fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR)});
  return library;
}

template <class Value, class Getter, class Descriptor, class Attribute>
Value read(Getter getter, Descriptor descriptor, Attribute attribute) {
  Value value{};
  size_t written = 0;
  EXPECT_EQ(getter(descriptor, attribute, static_cast<void*>(&value), sizeof(Value), &written),
            CUBLAS_STATUS_SUCCESS);
  return value;
}

template <class Value>
Value get(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute) {
  static const auto getter = BEVATRON_SYMBOL(descriptor_library(), cublasLtMatmulDescGetAttribute);
  return read<Value>(getter, operation, attribute);
}

template <class Value>
Value get(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t attribute) {
  static const auto getter =
      BEVATRON_SYMBOL(descriptor_library(), cublasLtMatrixLayoutGetAttribute);
  return read<Value>(getter, layout, attribute);
}

DType dtype_of(int32_t type) {
  const std::map<int32_t, DType> types{{CUDA_R_32F, DType::f32},
                                       {CUDA_R_16BF, DType::bf16},
                                       {CUDA_R_16F, DType::f16},
                                       {CUDA_R_8F_E4M3, DType::e4m3},
                                       {CUDA_R_8F_E5M2, DType::e5m2}};
  return types.at(type);
}

struct Matrix {
  explicit Matrix(cublasLtMatrixLayout_t layout, bool turned = false)
      : dtype(dtype_of(get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE))),
        rows(get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_ROWS)),
        cols(get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_COLS)),
        ld(get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD)),
        batch(get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT)),
        batch_offset(get<int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET)),
        transposed(turned) {
    EXPECT_EQ(get<int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_ORDER), CUBLASLT_ORDER_COL);
    EXPECT_TRUE(rows > 0 && cols > 0 && ld >= rows);
  }

  /// Of op(matrix).
  Shape shape() const { return transposed ? Shape{cols, rows} : Shape{rows, cols}; }
  /// Member `index` of the batch, with a row for each of its columns.
  Tensor columns(const void* data, int64_t index) const {
    auto* start = static_cast<std::byte*>(const_cast<void*>(data));
    return Tensor(nullptr, start + index * batch_offset * size_of(dtype), dtype, {cols, ld})
        .slice_cols(0, rows);
  }
  int64_t byte_count() const {
    return ((batch - 1) * batch_offset + (cols - 1) * ld + rows) * size_of(dtype);
  }
  bool in_16_byte_pieces() const {
    return rows * size_of(dtype) % 16 == 0 && ld * size_of(dtype) % 16 == 0;
  }

  DType dtype;
  int64_t rows, cols, ld, batch, batch_offset;
  bool transposed;
};

struct Problem {
  Problem(cublasLtMatmulDesc_t operation, const std::array<cublasLtMatrixLayout_t, 4>& layouts)
      : a(layouts[0], get<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T),
        b(layouts[1], get<int32_t>(operation, CUBLASLT_MATMUL_DESC_TRANSB) == CUBLAS_OP_T),
        c(layouts[2]),
        d(layouts[3]),
        a_scale(get<const float*>(operation, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER)),
        b_scale(get<const float*>(operation, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER)) {
    EXPECT_EQ(get<int32_t>(operation, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE), CUBLAS_COMPUTE_32F);
    EXPECT_EQ(get<int32_t>(operation, CUBLASLT_MATMUL_DESC_SCALE_TYPE), CUDA_R_32F);
    if (get<uint32_t>(operation, CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS) {
      bias = {nullptr,
              get<void*>(operation, CUBLASLT_MATMUL_DESC_BIAS_POINTER),
              dtype_of(get<int32_t>(operation, CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE)),
              {d.rows}};
    }
  }

  bool is_8_bit() const { return size_of(a.dtype) == 1; }

  bool is_documented(int capability) const {
    if (a.shape().cols != b.shape().rows || d.shape() != Shape{a.shape().rows, b.shape().cols} ||
        c.shape() != d.shape() || c.dtype != d.dtype || a.batch != d.batch || b.batch != d.batch ||
        c.batch != d.batch) {
      return false;
    }
    if (!is_8_bit()) {
      return a.dtype == b.dtype && (d.dtype == a.dtype || d.dtype == DType::f32) &&
             (!bias || bias.dtype() == d.dtype) && a_scale == nullptr && b_scale == nullptr;
    }
    return capability >= 89 && size_of(b.dtype) == 1 && a.transposed && !b.transposed &&
           (a.dtype == DType::e4m3 || b.dtype == DType::e4m3) && a.in_16_byte_pieces() &&
           b.in_16_byte_pieces() && c.in_16_byte_pieces() && d.in_16_byte_pieces() &&
           (!bias || bias.dtype() == (d.dtype == DType::f32 ? DType::bf16 : d.dtype));
  }

  Matrix a, b, c, d;
  const float* a_scale;
  const float* b_scale;
  Tensor bias;
};

bool is_multiple(const void* address, uint64_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

/// The algorithm that it returns holds the alignments that it was promised.
cublasStatus_t choose(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                      cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c,
                      cublasLtMatrixLayout_t d, cublasLtMatmulPreference_t preference,
                      int /*wanted*/, cublasLtMatmulHeuristicResult_t* results, int* found) {
  const HostMachine& machine = *current_machine();
  const Problem problem(operation, {a, b, c, d});
  EXPECT_TRUE(problem.is_documented(machine.capability));
  *found = 0;
  if (machine.fault == Fault::blas_has_only_fp32 && problem.a.dtype != DType::f32) {
    return CUBLAS_STATUS_NOT_SUPPORTED;
  }
  if (machine.fault == Fault::blas_has_no_batches && problem.d.batch > 1) {
    return CUBLAS_STATUS_SUCCESS;
  }
  const auto getter = BEVATRON_SYMBOL(descriptor_library(), cublasLtMatmulPreferenceGetAttribute);
  for (const int i : {0, 1, 2, 3}) {
    results->algo.data[i] = read<uint32_t>(getter, preference,
                                           static_cast<cublasLtMatmulPreferenceAttributes_t>(
                                               CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + i));
  }
  results->state = CUBLAS_STATUS_SUCCESS;
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

Tensor widened(const Tensor& tensor) {
  Tensor wide = Tensor::on_host(DType::f32, tensor.shape());
  copy_on_host(tensor, wide);
  return wide;
}

/// D = alpha op(A) op(B) + beta C + bias, for matrices given by their columns.
void multiply(const Problem& p, float alpha, float beta, const std::array<Tensor, 4>& matrices) {
  const auto& [a, b, c, d] = matrices;
  const Tensor sums = Tensor::on_host(DType::f32, d.shape());
  static auto& cpu = *new cpu::CpuBackend(1);  // Queued work may outlive main().
  cpu.run(Matmul{widened(b), widened(a), sums, p.b.transposed, p.a.transposed});
  const double scale = double{alpha} * (p.a_scale != nullptr ? *p.a_scale : 1) *
                       (p.b_scale != nullptr ? *p.b_scale : 1);
  const Tensor addend = beta != 0 ? widened(c) : Tensor();
  const Tensor bias = p.bias ? widened(p.bias) : Tensor();
  for (int64_t j = 0; j < p.d.cols; ++j) {
    auto* column = sums.data<float>(j);
    const float* kept = addend ? addend.data<float>(j) : nullptr;
    const float* offsets = bias ? bias.data<float>() : nullptr;
    for (int64_t i = 0; i < p.d.rows; ++i) {
      column[i] = static_cast<float>(scale * column[i] + (kept != nullptr ? beta * kept[i] : 0) +
                                     (offsets != nullptr ? offsets[i] : 0));
    }
  }
  copy_on_host(sums, d);
}

cublasStatus_t matmul(cublasLtHandle_t /*handle*/, cublasLtMatmulDesc_t operation,
                      const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                      const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                      const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                      cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm,
                      void* workspace, size_t workspace_bytes, cudaStream_t stream) {
  HostMachine& machine = *current_machine();
  const Problem p(operation, {a_layout, b_layout, c_layout, d_layout});
  machine.fp8_products += p.is_8_bit() ? 1 : 0;
  if (get<int8_t>(operation, CUBLASLT_MATMUL_DESC_FAST_ACCUM) != 0) {
    EXPECT_TRUE(p.is_8_bit());
    ++machine.quick_products;
  }
  EXPECT_TRUE(stream != nullptr && is_multiple(workspace, 256) && (c != d || p.c.ld == p.d.ld));
  EXPECT_TRUE(is_multiple(p.a_scale, 16) && is_multiple(p.b_scale, 16));
  const float scale = *static_cast<const float*>(alpha);
  const float keep =
      machine.fault == Fault::blas_ignores_beta ? 0 : *static_cast<const float*>(beta);
  std::vector<std::array<Tensor, 4>> batch;
  for (int64_t index = 0; index < p.d.batch; ++index) {
    batch.push_back({p.a.columns(a, index), p.b.columns(b, index), p.c.columns(c, index),
                     p.d.columns(d, index)});
    for (const int i : {0, 1, 2, 3}) {
      EXPECT_TRUE(is_multiple(batch.back()[i].address(), algorithm->data[i]));
      EXPECT_TRUE(!p.is_8_bit() || algorithm->data[i] >= 16);
    }
  }
  const HostMachine::Operand operands[] = {
      {a, p.a.byte_count()},        {b, p.b.byte_count()},
      {c, p.c.byte_count()},        {d, p.d.byte_count()},
      {p.a_scale, sizeof(float)},   {p.b_scale, sizeof(float)},
      {workspace, workspace_bytes}, {p.bias.address(), p.bias.byte_count()}};
  machine.queue("cublasLtMatmul", stream, operands, [=] {
    for (const auto& matrices : batch) multiply(p, scale, keep, matrices);
  });
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

BlasLibrary host_blas(HostMachine& machine) {
  current_machine() = &machine;
  BlasLibrary library = BlasLibrary::load();
  library.create = [](cublasLtHandle_t* /*handle*/) { return CUBLAS_STATUS_SUCCESS; };
  library.destroy = [](cublasLtHandle_t /*handle*/) { return CUBLAS_STATUS_SUCCESS; };
  library.choose = choose;
  library.matmul = matmul;
  return library;
}

}  // namespace bevatron::cuda
