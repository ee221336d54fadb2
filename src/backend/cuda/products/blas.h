#pragma once

#include <cublasLt.h>

#include <map>
#include <memory>
#include <vector>

#include "backend/cuda/site.h"

namespace bevatron::cuda {

/// The functions of cuBLASLt that are used. The tests replace the four that need a GPU.
struct BlasLibrary {
  /// Throws if it is not installed.
  static BlasLibrary load();

  decltype(&cublasLtCreate) create;
  decltype(&cublasLtDestroy) destroy;
  decltype(&cublasLtMatmulAlgoGetHeuristic) choose;
  decltype(&cublasLtMatmul) matmul;

  decltype(&cublasLtGetStatusString) status_string;
  decltype(&cublasLtMatmulDescCreate) create_operation;
  decltype(&cublasLtMatmulDescSetAttribute) set_operation;
  decltype(&cublasLtMatmulDescDestroy) destroy_operation;
  decltype(&cublasLtMatrixLayoutCreate) create_layout;
  decltype(&cublasLtMatrixLayoutSetAttribute) set_layout;
  decltype(&cublasLtMatrixLayoutDestroy) destroy_layout;
  decltype(&cublasLtMatmulPreferenceCreate) create_preference;
  decltype(&cublasLtMatmulPreferenceSetAttribute) set_preference;
  decltype(&cublasLtMatmulPreferenceDestroy) destroy_preference;
};

/// So many products of one shape, each of whose operands lies a fixed step, in elements, after the
/// one before.
struct Batch {
  int64_t count = 1;
  int64_t a_step = 0;
  int64_t b_step = 0;
  int64_t out_step = 0;  ///< And the addend's.
};

/// Whether the 8-bit units keep the running sums to themselves, as they do in Transformer Engine's
/// forward products. Gradients are too easily lost in that way.
inline bool has_quick_sums(const Matmul& op) {
  return op.role == ProductRole::forward && size_of(op.a.dtype()) == 1;
}

/// One call of cuBLASLt for a Matmul. Other sums are in fp32 (never TF32), and all have a fixed
/// order.
class Blas {
 public:
  Blas(const BlasLibrary& library, Site& site);
  ~Blas();

  /// Here the op's scales multiply, and the caller keeps to cuBLASLt's tables of types. Returns
  /// false, with nothing queued, if the library has no kernel for the op.
  [[nodiscard]] bool multiply(const Matmul& op, const Batch& batch = {});

 private:
  struct Plan;
  template <class Opaque>
  using Owned = std::unique_ptr<Opaque, cublasStatus_t (*)(Opaque*)>;

  std::unique_ptr<Plan> make_plan(const Matmul& op, const Batch& batch) const;
  Owned<cublasLtMatrixLayoutOpaque_t> layout_of(const Tensor& matrix, int64_t count,
                                                int64_t step) const;
  Owned<cublasLtMatmulPreferenceOpaque_t> preference_for(const Matmul& op,
                                                         const Batch& batch) const;
  void set_pointers(cublasLtMatmulDesc_t operation, const Matmul& op) const;
  void check(cublasStatus_t status, const char* action) const;

  /// The library checks each attribute's size, so a value must have the documented type.
  template <class Setter, class Opaque, class Attribute, class Value>
  void set(Setter setter, Opaque* target, Attribute attribute, const Value& value) const {
    check(setter(target, attribute, static_cast<const void*>(&value), sizeof(Value)),
          "describe a product");
  }

  BlasLibrary library_;
  Site& site_;
  Owned<cublasLtContext> handle_;
  Tensor workspace_;
  std::map<std::vector<int64_t>, std::unique_ptr<Plan>> plans_;  ///< Null where there is none.
};

}  // namespace bevatron::cuda
