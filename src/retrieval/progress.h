#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "base/log.h"

namespace bevatron::retrieval {

/// Reports on a long task every few seconds, and at its end.
class ProgressReport {
 public:
  /// "embedding", 50000, "chunks"
  ProgressReport(const Log& log, std::string task, int64_t total, std::string unit);

  /// Work that an earlier run has done.
  void skip(int64_t count) { skipped_ += count; }
  void advance(int64_t count);
  void finish() const;

 private:
  using Clock = std::chrono::steady_clock;

  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  const Log& log_;
  std::string task_;
  std::string unit_;
  int64_t total_;
  int64_t skipped_ = 0;
  int64_t done_ = 0;
  Clock::time_point start_ = Clock::now();
  double reported_ = 0;
};

}  // namespace bevatron::retrieval
