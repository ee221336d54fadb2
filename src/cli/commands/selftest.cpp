#include "backend/selftest.h"

#include <limits>

#include "backend/async_backend.h"
#include "base/standard_output.h"
#include "cli/commands/commands.h"
#include "comm/device/probe.h"
#include "comm/nccl/nccl_mesh.h"
#include "config/device.h"

namespace bevatron {
namespace {

/// Whether NCCL loads, starts and accepts our calls; with one rank, it has no data to move. One GPU
/// trains without NCCL, so its absence is no failure.
std::optional<selftest::Result> check_nccl(AsyncBackend& gpu, const Log& log) {
  nccl::Api api;
  try {
    api = nccl::load();
  } catch (const Error& error) {
    log.warn("several GPUs would not work together: {}", error.what());
    return std::nullopt;
  }
  selftest::Result result{"NCCL " + api.version + ", one rank", "nccl"};
  try {
    const auto host = make_lone_communicator();
    probe_group(*nccl::make_group(*host, "one-rank", gpu.device(), api), "one-rank", gpu);
  } catch (const Error& error) {
    result.error = std::numeric_limits<double>::infinity();
    result.detail = error.what();
  }
  return result;
}

}  // namespace

int run_selftest(const Flags& flags) {
  nccl::ask_for_launch_order();
  const Log log = Log::diagnostics();
  const SelftestSubjects subjects = selftest_subjects(checked_runtime_config(flags, log), log);
  std::vector<Backend*> backends;
  backends.reserve(subjects.backends.size());
  for (const auto& backend : subjects.backends) backends.push_back(backend.get());

  size_t passed = 0;
  size_t failed = 0;
  const auto report = [&](const selftest::Result& result) {
    ++(result.passed() ? passed : failed);
    print_result(fmt::format("{:<15} {:<5} {:<28} {}\n", result.op, name_of(result.dtype),
                             result.backend, result.passed() ? "ok" : "FAILED: " + result.detail));
  };
  for (const Check& check : subjects.checks) {
    for (const auto& result : selftest::compare_with_reference(backends, {check})) report(result);
  }
  if (subjects.is_gpu) {
    if (const auto result = check_nccl(*backends.front()->async(), log)) report(*result);
  }
  print_result(fmt::format("{} passed, {} failed\n", passed, failed));
  if (failed > 0) {
    fail("{} checks failed; see the lines above before you train on this machine", failed);
  }
  return 0;
}

}  // namespace bevatron
