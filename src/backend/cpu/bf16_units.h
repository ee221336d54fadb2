#pragma once

#include <vector>

#include "backend/cpu/onednn/primitives.h"
#include "backend/cpu/team.h"
#include "ops/ops.h"

namespace bevatron::cpu {

/// bf16 products on Intel's bf16 instructions (AMX, AVX-512 BF16), through oneDNN's matmul
/// primitive. The packing and the threads are ours.
class Bf16Units {
 public:
  /// Whether it has such instructions that our own kernels do not use.
  static bool on_this_cpu();

  /// Throws if the library declines a trial product, or gets it wrong. It takes the products of
  /// `operands`: bf16, or fp32 to run the same code on a CPU without the units.
  Bf16Units(Team& team, DType operands, std::unique_ptr<onednn::Library> library);

  /// Runs those of the groups that are large enough to gain, and that the library has fast code
  /// for. Returns the others.
  std::vector<GroupedMatmul> multiply(Team& team, const std::vector<GroupedMatmul>& groups);
  /// The same for one product; false if it was not run.
  bool multiply(Team& team, const Matmul& op) {
    return multiply(team, std::vector<GroupedMatmul>{{op}}).empty();
  }

 private:
  bool suits(const GroupedMatmul& group) const;

  DType operands_;
  onednn::PrimitiveCache primitives_;
};

}  // namespace bevatron::cpu
