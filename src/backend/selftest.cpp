#include "backend/selftest.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backend/reference_backend.h"
#include "tensor/host.h"

namespace bevatron::selftest {
namespace {

void compare(const Tensor& actual, const Tensor& expected, double share_of_largest, size_t operand,
             Result& result) {
  double largest = 0;
  for (int64_t i = 0; i < expected.rows(); ++i) {
    if (const double value = element(expected, i); std::isfinite(value)) {
      largest = std::max(largest, std::abs(value));
    }
  }
  const double floor = size_of(expected.dtype()) > 1 ? share_of_largest * largest : 0;
  for (int64_t i = 0; i < expected.rows(); ++i) {
    const double got = element(actual, i);
    const double wanted = element(expected, i);
    if (got == wanted) continue;
    double error =
        std::abs(got - wanted) / (floor + last_place(expected.dtype()) * std::abs(wanted));
    if (std::isnan(error)) error = std::numeric_limits<double>::infinity();
    if (error <= result.error) continue;
    result.error = error;
    result.detail = fmt::format("element {} of operand {} is {}, not {}", i, operand, got, wanted);
  }
}

}  // namespace

std::vector<Result> compare_with_reference(std::span<Backend* const> backends,
                                           const std::vector<Check>& checks) {
  ReferenceBackend reference;
  std::vector<Result> results;
  for (const Check& check : checks) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      Trial expected(reference, dtype, check.aligned);
      check.run(expected);
      // The first term is the error of fp32 sums.
      const double own_share =
          1e-5 + (check.inner_rounding != nullptr ? check.inner_rounding(dtype) : 0);
      for (Backend* backend : backends) {
        // A weight and its gradient are then each off by up to half of a last place.
        const bool rounds_weights = check.has_attention_weights && dtype == DType::bf16 &&
                                    backend->rounds_attention_weights();
        const double share = own_share + (rounds_weights ? last_place(dtype) : 0);
        Trial actual(*backend, dtype, check.aligned);
        Result& result = results.emplace_back(Result{backend->description(), check.op, dtype});
        if (check.aligned) result.backend += ", aligned";
        try {
          check.run(actual);
        } catch (const Error& error) {
          result.error = std::numeric_limits<double>::infinity();
          result.detail = error.what();
          continue;
        }
        for (size_t i = 0; i < expected.frames().size(); ++i) {
          compare(backend->to_host(actual.frames()[i]).flatten(), expected.frames()[i].flatten(),
                  share, i, result);
        }
      }
    }
  }
  return results;
}

}  // namespace bevatron::selftest
