// What gpu.cpp offers and no run of program_test.cpp asks for.

#include "backend/cuda/gpu.h"

#include <gtest/gtest.h>

#include "backend/cuda/gpus.h"
#include "backend/same_bits.h"
#include "tensor/host.h"

namespace bevatron::cuda {
namespace {

TEST(GpuOnStandIns, CopiesStridedTensorsBothWays) {
  const std::unique_ptr<Gpu> gpu = open_gpu(0);
  const std::shared_ptr<std::byte> region = gpu->device_region(3 * 7 * sizeof(float));
  const Tensor on_gpu = Tensor(nullptr, region.get(), DType::f32, {3, 7}).slice_cols(5, 2);
  const Tensor sent = Tensor::on_host(DType::f32, {3, 4}).slice_cols(1, 2);
  const Tensor returned = Tensor::on_host(DType::f32, {3, 5}).slice_cols(2, 2);
  for (int i = 0; i < 6; ++i) set_element(sent, i / 2, i % 2, i + 1);
  gpu->compute().copy(sent, on_gpu);
  gpu->compute().copy(on_gpu, returned);
  gpu->compute().record()->wait();
  for (int i = 0; i < 6; ++i) EXPECT_EQ(element(returned, i / 2, i % 2), i + 1);
}

// Only these teams have a GPU's lanes, and so its order of sums.
TEST(GpuOnStandIns, BackwardKernelsGiveSideResultsToTheBit) {
  test::expect_side_results_to_the_bit(*make_cuda_backend(0, {}, Log()));
}

}  // namespace
}  // namespace bevatron::cuda
