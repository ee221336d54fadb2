// The product's launch.cu, compiled for the host with CUDA's own words defined here.

#include "backend/cuda/kernels/kernel.h"
#include "backend/cuda/launch.h"
#include "backend/cuda/stand_ins/grid.h"

#undef __device__
#undef __global__
#undef __grid_constant__
#undef __launch_bounds__
#undef __shared__

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // One block runs at a time.
#define threadIdx ::bevatron::stand_in::place().thread
#define blockIdx ::bevatron::stand_in::place().block
#define blockDim ::bevatron::stand_in::place().block_size
#define gridDim ::bevatron::stand_in::place().grid_size
#define __shfl_xor_sync ::bevatron::stand_in::shuffle_xor
#define __syncthreads ::bevatron::stand_in::synchronize_block
// Copying the arguments needs their types, which `entry` has before launch_blocks() casts it.
#define cudaLaunchKernel(untyped_entry, ...) ::bevatron::stand_in::launch(entry, __VA_ARGS__)

#include "backend/cuda/launch.cu"  // NOLINT(bugprone-suspicious-include)
