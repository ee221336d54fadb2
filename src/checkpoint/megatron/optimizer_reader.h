#pragma once

#include <optional>
#include <span>
#include <vector>

#include "checkpoint/torch/torch_reader.h"
#include "checkpoint/training_state.h"

// The state of Megatron's plain Adam, in fp32 or mixed precision. It holds no names: parameters are
// numbered in model order within two groups, the matrices (which decay) and the vectors.

namespace bevatron::megatron {

struct AdamTensors {
  TorchTensor mean;
  TorchTensor variance;
  std::optional<TorchTensor> master;  ///< The fp32 weights of a 16-bit model.
};

/// The state of each of `parameters`, which are one rank's in model order. If the file's state
/// cannot be matched to them for certain, an Error says why.
std::vector<AdamTensors> read_adam_tensors(const TorchFile& file,
                                           std::span<const TorchTensor> parameters);
OptimizerProgress read_optimizer_progress(const TorchFile& file);

}  // namespace bevatron::megatron
