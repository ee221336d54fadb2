#include "train/largest_batch.h"

#include <algorithm>

#include "models/attachments.h"

namespace bevatron {
namespace {

/// A rotary table takes time to compute and next to no memory, so positions stop here.
constexpr int32_t kLastPosition = 2047;

constexpr auto kTrain = static_cast<size_t>(Part::train);

int64_t tokens_of(const std::vector<Sample>& samples) {
  int64_t tokens = 0;
  for (const Sample& sample : samples) tokens += std::ssize(sample.tokens);
  return tokens;
}

int64_t trained_tokens_of(const std::vector<Sample>& samples) {
  int64_t masked = 0;
  for (const Sample& sample : samples) masked += std::ranges::count(sample.loss_mask, 0.0F);
  return tokens_of(samples) - masked;
}

/// The microbatch with the most tokens, of which as many are trained as in any.
std::vector<Sample> fullest_of(const BatchSource& source, int64_t samples, int64_t micro_batch) {
  std::vector<Sample> fullest;
  int64_t most_trained = 0;
  for (int64_t first = 0; first < samples; first += micro_batch) {
    std::vector<Sample> microbatch;
    for (int64_t number = first; number < first + micro_batch; ++number) {
      microbatch.push_back(source.sample(number));
    }
    most_trained = std::max(most_trained, trained_tokens_of(microbatch));
    if (tokens_of(microbatch) > tokens_of(fullest)) fullest = std::move(microbatch);
  }
  int64_t lacking = most_trained - trained_tokens_of(fullest);
  for (Sample& sample : fullest) {
    for (float& weight : sample.loss_mask) {
      if (weight == 0 && lacking-- > 0) weight = 1;
    }
  }
  return fullest;
}

}  // namespace

Sample largest_sample(const TrainConfig& config, int64_t length) {
  Sample sample = config.data_source->largest_sample(length);
  for (int32_t& position : sample.positions) position = std::min(position, kLastPosition);
  add_blank_attachments(config.model, sample);
  return sample;
}

int64_t longest_step(const RunSchedule& schedule) {
  const int64_t iterations = schedule.total_iterations();
  if (!schedule.curriculum || iterations == 0) return schedule.seq_length;
  return std::min(schedule.curriculum->length_at(iterations), schedule.seq_length);
}

std::vector<Sample> fullest_microbatch(const TrainConfig& config) {
  if (config.skip_training) return {};
  const auto [samples, longest_beyond] =
      config.data_source->scan_limit(config.schedule.requested_samples()[kTrain]);
  if (samples == 0) return {};
  std::vector<Sample> fullest;
  try {
    const Log silent;
    const OpenParts sources = config.data_source->open(config.data, {samples, 0, 0}, silent);
    if (sources[kTrain])
      fullest = fullest_of(*sources[kTrain], samples, config.schedule.micro_batch);
  } catch (const Error&) {
    return {};  // A forecast needs no data, and training will say what is wrong with it.
  }
  if (longest_beyond > tokens_of(fullest)) return {largest_sample(config, longest_beyond)};
  return fullest;
}

}  // namespace bevatron
