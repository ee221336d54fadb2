#include "backend/cuda/stand_ins/settings.h"

#include <charconv>
#include <numeric>
#include <sstream>

#include "backend/cuda/stand_ins/refusal.h"

namespace bevatron::stand_in {
namespace {

using Fault = cuda::HostMachine::Fault;

/// Negative unless all of the text is a count.
int parse_count(std::string_view text) {
  int count = -1;
  const char* end = text.data() + text.size();
  return std::from_chars(text.begin(), end, count).ptr == end ? count : -1;
}

int count_from(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  if (text == nullptr || *text == 0) return otherwise;
  const int count = parse_count(text);
  if (count < 0) refuse("{}={} is not a whole number from 0 up", variable, text);
  return count;
}

/// As in CUDA, the list ends before its first entry that names no GPU.
std::vector<int> visible_gpus(int installed) {
  std::vector<int> gpus;
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) {
    gpus.resize(installed);
    std::iota(gpus.begin(), gpus.end(), 0);
    return gpus;
  }
  std::istringstream entries(list);
  for (std::string entry; std::getline(entries, entry, ',');) {
    const int gpu = parse_count(entry);
    if (gpu < 0 || gpu >= installed) break;
    gpus.push_back(gpu);
  }
  return gpus;
}

Fault chosen_fault() {
  constexpr std::pair<std::string_view, Fault> kFaults[] = {
      {"none", Fault::none},
      {"blas_ignores_beta", Fault::blas_ignores_beta},
      {"blas_has_only_fp32", Fault::blas_has_only_fp32},
      {"blas_has_no_batches", Fault::blas_has_no_batches},
      {"cudnn_refuses", Fault::cudnn_refuses},
      {"cudnn_ignores_mask", Fault::cudnn_ignores_mask},
      {"cudnn_makes_one_nan", Fault::cudnn_makes_one_nan},
      {"cudnn_drops_others_backward", Fault::cudnn_drops_others_backward}};
  const char* chosen = std::getenv("BEVATRON_STAND_IN_FAULT");
  if (chosen == nullptr || *chosen == 0) return Fault::none;
  std::string names;
  for (const auto& [name, fault] : kFaults) {
    if (name == chosen) return fault;
    names += fmt::format(" {}", name);
  }
  refuse("BEVATRON_STAND_IN_FAULT={} is not one of:{}", chosen, names);
}

}  // namespace

Settings Settings::from_environment() {
  return {visible_gpus(count_from("BEVATRON_STAND_IN_GPUS", 8)),
          int64_t{count_from("BEVATRON_STAND_IN_MEMORY_MIB", 16 << 10)} << 20, chosen_fault()};
}

}  // namespace bevatron::stand_in
