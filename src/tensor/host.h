#pragma once

#include "tensor/tensor.h"

// Plain access to tensors in host memory, of any element type. For files, tests and references;
// a training step uses the Backend.

namespace bevatron {

double element(const Tensor& tensor, int64_t row, int64_t col = 0);
/// Stores `value`, rounded to the tensor's type.
void set_element(const Tensor& tensor, int64_t row, int64_t col, double value);

/// Copies between tensors of one shape, converting the element type where it differs.
void copy_on_host(const Tensor& from, const Tensor& to);

}  // namespace bevatron
