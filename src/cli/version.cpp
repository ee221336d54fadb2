#include "cli/version.h"

#include <fmt/core.h>

#include "backend/cpu/cpu_backend.h"
#include "config/flags/words.h"
#include "config/gpus.h"

namespace bevatron {

std::string_view version_number() { return BEVATRON_VERSION; }

std::string version_report() {
  std::vector<std::string> targets;
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) {
    if (!kernels.is_emulated) targets.emplace_back(kernels.target);
  }
  const std::string others = join_words(std::span(targets).subspan(1), ", ");
  const std::string gpu = gpu_backend_description();
  return fmt::format(
      "bevatron {}\nbackends: {}\ncpu: SIMD target {}{}{}\ncuda: {}\n", version_number(),
      gpu.empty() ? "cpu" : "cpu, cuda", targets[0],
      others.empty() ? "" : fmt::format(" (also runs {})", others),
      cpu::Bf16Units::on_this_cpu() ? ", with bf16 units" : "",
      gpu.empty() ? "not in this build" : fmt::format("{}; GPUs found: {}", gpu, gpu_count()));
}

}  // namespace bevatron
