#include "train/plan/stand_in_batch.h"

#include <algorithm>
#include <numeric>

#include "data/multimodal/image_data.h"
#include "data/multimodal/image_prompt.h"
#include "models/retro/chunks.h"

namespace bevatron {
namespace {

/// A rotary table takes time to compute and next to no memory, so positions stop here.
constexpr int32_t kLastPosition = 2047;
/// A longer run is taken to meet a microbatch of nothing but its longest record.
constexpr int64_t kMaxScannedSamples = int64_t{1} << 18;

struct MicrobatchSizes {
  std::vector<int64_t> lengths;
  int64_t trained = 0;

  int64_t tokens() const { return std::reduce(lengths.begin(), lengths.end()); }
};

MicrobatchSizes fullest_of(const BatchSource& source, int64_t samples, int64_t micro_batch) {
  MicrobatchSizes fullest;
  for (int64_t first = 0; first < samples; first += micro_batch) {
    MicrobatchSizes sizes;
    for (int64_t number = first; number < first + micro_batch; ++number) {
      const std::vector<float> mask = source.sample(number).loss_mask;
      if (!mask.empty()) sizes.lengths.push_back(std::ssize(mask));
      sizes.trained += std::ssize(mask) - std::ranges::count(mask, 0.0F);
    }
    if (sizes.tokens() > fullest.tokens()) fullest.lengths = sizes.lengths;
    fullest.trained = std::max(fullest.trained, sizes.trained);
  }
  return fullest;
}

}  // namespace

Sample largest_sample(const TrainConfig& config, int64_t length) {
  Sample sample{.tokens = std::vector<int32_t>(length),
                .labels = std::vector<int32_t>(length),
                .positions = std::vector<int32_t>(length),
                .loss_mask = std::vector<float>(length, 1)};
  std::iota(sample.positions.begin(), sample.positions.end(), 0);
  if (config.data.images) sample = largest_image_sample(config.data.images->format, length, true);
  for (int32_t& position : sample.positions) position = std::min(position, kLastPosition);
  if (config.model.retro) sample.neighbours = blank_neighbours(*config.model.retro, length);
  return sample;
}

int64_t longest_step(const RunSchedule& schedule) {
  const int64_t iterations = schedule.total_iterations();
  if (!schedule.curriculum || iterations == 0) return schedule.seq_length;
  return std::min(schedule.curriculum->length_at(iterations), schedule.seq_length);
}

std::vector<Sample> fullest_records(const TrainConfig& config) {
  constexpr auto kTrain = static_cast<size_t>(Part::train);
  if (!config.instructions || !config.instructions->parts[kTrain]) return {};
  const RunSchedule& schedule = config.schedule;
  const int64_t samples = schedule.requested_samples()[kTrain];
  const int64_t longest = config.instructions->parts[kTrain]->longest() - 1;
  MicrobatchSizes sizes{std::vector(schedule.micro_batch, longest), schedule.micro_batch * longest};
  if (samples > 0 && samples <= kMaxScannedSamples) {
    const auto sources =
        open_instruction_data(*config.instructions, config.data.order, config.data.seed);
    sizes = fullest_of(*sources[kTrain], samples, schedule.micro_batch);
  }

  std::vector<Sample> microbatch;
  int64_t untrained = sizes.tokens() - sizes.trained;
  for (const int64_t length : sizes.lengths) {
    Sample& sample = microbatch.emplace_back(largest_sample(config, length));
    const int64_t masked = std::min(untrained, length);
    std::fill_n(sample.loss_mask.begin(), masked, 0.0F);
    untrained -= masked;
  }
  return microbatch;
}

}  // namespace bevatron
