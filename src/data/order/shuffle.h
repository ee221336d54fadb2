#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

// Megatron's sample order comes from NumPy's and PyTorch's generators; these draw as they do.

namespace bevatron {

class Twister;

/// numpy.random.RandomState(seed), for its shuffle alone.
class NumpyShuffler {
 public:
  explicit NumpyShuffler(uint32_t seed);
  ~NumpyShuffler();

  /// At most 2^32 values.
  void shuffle(std::span<uint32_t> values);

 private:
  std::unique_ptr<Twister> generator_;
};

/// torch.randperm(count) on a CPU generator seeded with `seed`.
std::vector<uint32_t> torch_permutation(int64_t count, uint32_t seed);
void fill_torch_permutation(std::span<uint32_t> order, uint32_t seed);

}  // namespace bevatron
