#include "backend/cuda/site.h"

#include "backend/cuda/kernels/view.h"
#include "base/numbers.h"

namespace bevatron::cuda {

Tensor Site::aligned(DType dtype, Shape shape) const {
  return backend.empty(dtype, {shape.rows, round_up(shape.cols, kAccessBytes / size_of(dtype))})
      .slice_cols(0, shape.cols);
}

Tensor Site::converted(const Tensor& tensor, DType dtype) const {
  Tensor copy = aligned(dtype, tensor.shape());
  backend.run(Copy{tensor, copy});
  return copy;
}

void Site::warn_once(const std::string& warning) {
  if (warned.insert(warning).second) log.warn("{}", warning);
}

}  // namespace bevatron::cuda
