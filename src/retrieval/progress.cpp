#include "retrieval/progress.h"

#include "base/numbers.h"

namespace bevatron::retrieval {
namespace {

constexpr double kSecondsBetweenReports = 5;

}  // namespace

ProgressReport::ProgressReport(const Log& log, std::string task, int64_t total, std::string unit)
    : log_(log), task_(std::move(task)), unit_(std::move(unit)), total_(total) {}

void ProgressReport::advance(int64_t count) {
  done_ += count;
  if (stopwatch_.seconds() - reported_ < kSecondsBetweenReports || done_ == 0) return;
  reported_ = stopwatch_.seconds();
  const double rate = static_cast<double>(done_) / reported_;
  log_.info("{}: {} of {} {}, {:.0f} a second, {} left", task_, format_count(skipped_ + done_),
            format_count(total_), unit_, rate,
            format_duration(static_cast<double>(total_ - skipped_ - done_) / rate));
}

void ProgressReport::finish() const {
  if (done_ == 0) return log_.info("{}: all {} {} were done", task_, format_count(total_), unit_);
  log_.info("{}: {} {} in {:.2f} s{}", task_, format_count(done_), unit_, stopwatch_.seconds(),
            skipped_ > 0 ? fmt::format("; {} were done", format_count(skipped_)) : "");
}

}  // namespace bevatron::retrieval
