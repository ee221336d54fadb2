#include "backend/selftest/selftest.h"

#include "cli/commands/commands.h"
#include "cli/device.h"
#include "cli/standard_output.h"

namespace bevatron {

int run_selftest(const Flags& flags) {
  const Log log = Log::diagnostics();
  const auto [owned, checks] = selftest_subjects(checked_runtime_config(flags, log), log);
  std::vector<Backend*> backends;
  backends.reserve(owned.size());
  for (const auto& backend : owned) backends.push_back(backend.get());

  const std::vector<selftest::Result> results = selftest::compare_with_reference(backends, checks);
  size_t failed = 0;
  for (const selftest::Result& result : results) {
    failed += result.passed() ? 0 : 1;
    print_result(fmt::format("{:<14} {:<5} {:<28} {}\n", result.op, name_of(result.dtype),
                             result.backend, result.passed() ? "ok" : "FAILED: " + result.detail));
  }
  print_result(fmt::format("{} passed, {} failed\n", results.size() - failed, failed));
  if (failed > 0) {
    fail("{} checks differ from the reference; do not train on this machine, and please report it",
         failed);
  }
  return 0;
}

}  // namespace bevatron
