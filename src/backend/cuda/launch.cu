// The only code that is compiled for the GPU, and the only code that sees a thread index.

#include <limits>

#include "backend/cuda/kernels/kernel.h"
#include "backend/cuda/launch.h"

namespace bevatron::cuda {
namespace {

constexpr int kBlock = 128;

/// A team is a row of its block's threads. Only teams of one warp share a block, and they use
/// neither the barrier nor the board.
struct Lane {
  __device__ int index() const { return threadIdx.x; }
  __device__ int team_size() const { return blockDim.x; }
  __device__ uint32_t swap(uint32_t word, int distance) const {
    return __shfl_xor_sync(0xFFFFFFFF, word, distance);
  }
  __device__ void barrier() const { __syncthreads(); }
  __device__ TeamBoard& board() const {
    __shared__ TeamBoard shared;
    return shared;
  }
};

/// Blocks that must fit a multiprocessor. Left to choose, with 0, the compiler would spill some of
/// the router's values to fit more.
template <class Body>
constexpr int kFewestBlocks = std::is_same_v<Body, kernels::ChooseExperts> ? 1 : 0;

template <class Body, class Access>
__global__ void __launch_bounds__(kBlock, kFewestBlocks<Body>)
    on_chunks(const __grid_constant__ Body body, const Extent extent) {
  const uint64_t place = uint64_t{blockIdx.x} * kBlock + threadIdx.x;
  const auto row = static_cast<int64_t>(place / extent.chunks);
  if (row < extent.rows) body.at(Access{}, row, static_cast<int64_t>(place) - row * extent.chunks);
}

template <class Body, class Access>
__global__ void __launch_bounds__(kLargestTeam)
    on_teams(const __grid_constant__ Body body, const Extent extent) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row < extent.rows) body.on(Access{}, WarpTeam(Lane{}), row);
}

template <class Body>
cudaError_t launch_blocks(void (*entry)(Body, Extent), int64_t items, int per_block, dim3 threads,
                          Body body, cudaStream_t stream) {
  const int64_t blocks = (items + per_block - 1) / per_block;
  if (blocks == 0) return cudaSuccess;
  if (blocks > std::numeric_limits<int32_t>::max()) return cudaErrorInvalidConfiguration;
  Extent extent = body.extent();
  void* arguments[] = {&body, &extent};
  return cudaLaunchKernel(reinterpret_cast<const void*>(entry), dim3(static_cast<unsigned>(blocks)),
                          threads, arguments, 0, stream);
}

template <class Body, class Access>
cudaError_t launch_body(const Body& body, Access, cudaStream_t stream) {
  const Extent extent = body.extent();
  if constexpr (RunsOnChunks<Body>) {
    return launch_blocks(on_chunks<Body, Access>, extent.rows * extent.chunks, kBlock, dim3(kBlock),
                         body, stream);
  } else {
    const int lanes = team_size(extent.chunks);
    const int teams = lanes == kWarp ? kBlock / kWarp : 1;
    return launch_blocks(on_teams<Body, Access>, extent.rows, teams, dim3(lanes, teams), body,
                         stream);
  }
}

}  // namespace

cudaError_t launch_kernel(const Kernel& kernel, cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  std::visit(
      [&](const auto& body) {
        with_access(body, [&](auto access) { status = launch_body(body, access, stream); });
      },
      kernel.body);
  return status;
}

}  // namespace bevatron::cuda
