#pragma once

#include <functional>
#include <set>
#include <vector>

#include "backend/cuda/gpus.h"
#include "backend/cuda/products/blas.h"

namespace bevatron::cuda {

/// Every Matmul, in as few calls of cuBLASLt as its rules allow.
///
/// The library accepts some wrong descriptions, so its status proves little. The first time that a
/// shape comes up, some elements of the result are compared with their definition; that waits for
/// the GPU.
class Products {
 public:
  Products(const BlasLibrary& library, Site& site, const CudaOptions& options)
      : site_(site), options_(options), blas_(library, site) {}

  void multiply(const Matmul& op);
  /// For sizes that change with every call: only the first product of each kind is checked.
  void multiply_of_any_size(const Matmul& op);
  /// Products of one shape, without bias or scales, whose operands are evenly spaced.
  void multiply_each(int64_t count, const std::function<Matmul(int64_t)>& member);

 private:
  void route(const Matmul& op);
  bool try_8_bit_units(const Matmul& op);
  /// `matrix` or its transpose, whichever has the depth along its rows, padded to `depth`.
  Tensor depth_along_rows(const Tensor& matrix, bool transpose, int64_t depth);
  void multiply_in_steps(const Matmul& op);
  void multiply_plainly(const Matmul& op);
  /// For a product that meets all of the library's rules.
  void require_leave_to_fall_back(const Matmul& op) const;

  /// Calls `queue`, and checks its result for `op` unless `kind` has been checked before.
  void checked(const Matmul& op, std::vector<int64_t> kind, const std::function<void()>& queue);

  Site& site_;
  CudaOptions options_;
  Blas blas_;
  std::set<std::vector<int64_t>> checked_;
};

}  // namespace bevatron::cuda
