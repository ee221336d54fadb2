#include "train/largest_batch.h"

#include <algorithm>
#include <numeric>

#include "data/multimodal/image_data.h"
#include "data/multimodal/image_prompt.h"
#include "models/retro/chunks.h"
#include "train/run_data.h"

namespace bevatron {
namespace {

/// A rotary table takes time to compute and next to no memory, so positions stop here.
constexpr int32_t kLastPosition = 2047;
constexpr int64_t kMaxScannedSamples = int64_t{1} << 17;
/// Images must be decoded to be sized, so only a very short run's are.
constexpr int64_t kMaxScannedImages = 2048;
constexpr int64_t kMaxScannedPixels = int64_t{1} << 25;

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

/// How many of the run's first samples to look at; 0 where the flags must do.
int64_t samples_to_scan(const TrainConfig& config) {
  const int64_t samples = config.skip_training ? 0 : config.schedule.requested_samples()[kTrain];
  if (const auto& images = config.data.images) {
    const Tiling& tiling = images->format.tiling;
    const int64_t pixels = tiling.tile_height * tiling.tile_width * tiling.max_tiles;
    return samples <= std::min(kMaxScannedImages, kMaxScannedPixels / pixels) ? samples : 0;
  }
  const bool has_records =
      config.data.questions || (config.instructions && config.instructions->parts[kTrain]);
  return has_records ? std::min(samples, kMaxScannedSamples) : 0;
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

std::vector<Sample> fullest_microbatch(const TrainConfig& config) {
  const int64_t samples = samples_to_scan(config);
  if (samples == 0) return {};
  PretrainingDataConfig data = config.data;
  data.cache_folder.clear();
  std::vector<Sample> fullest;
  try {
    const auto sources = open_run_data(data, config.instructions, {samples, 0, 0}, {});
    if (sources[kTrain])
      fullest = fullest_of(*sources[kTrain], samples, config.schedule.micro_batch);
  } catch (const Error&) {
    return {};  // A forecast needs no data, and training will say what is wrong with it.
  }
  // A longer run still meets its longest record.
  if (config.instructions && samples == kMaxScannedSamples) {
    const int64_t longest = config.instructions->parts[kTrain]->longest() - 1;
    if (longest > tokens_of(fullest)) return {largest_sample(config, longest)};
  }
  return fullest;
}

}  // namespace bevatron
