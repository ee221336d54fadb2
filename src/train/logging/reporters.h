#pragma once

// The reporters that make_reporter combines.

#include <algorithm>
#include <cmath>

#include "train/reporter.h"

namespace bevatron {

/// Megatron's lines, with the experts' loads, tokens per second and time left after its fields.
std::unique_ptr<Reporter> make_log_reporter(const ReportConfig& config, const RunSchedule& schedule,
                                            const Log& log);
/// Short lines: the first step, the last, and some between them by the clock.
std::unique_ptr<Reporter> make_progress_reporter(const ReportConfig& config,
                                                 const RunSchedule& schedule, const Log& log);
/// Appends a line of JSON for each step and evaluation. Each line is one unbuffered write.
std::unique_ptr<Reporter> make_metrics_reporter(const ReportConfig& config,
                                                const RunSchedule& schedule);
std::unique_ptr<Reporter> make_tensorboard_reporter(const ReportConfig& config, bool curriculum);

/// The busiest expert's load over the mean, in the layer where that is highest: 1 if all are even.
double max_expert_load(const ExpertLoads& loads);

std::string task_log_line(const Progress& progress, const std::string& name,
                          const std::vector<NamedLoss>& metrics);

/// Capped as Megatron caps it.
inline double perplexity_of(double loss) { return std::exp(std::min(loss, 20.0)); }

}  // namespace bevatron
