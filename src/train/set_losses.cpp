#include "train/set_losses.h"

#include <utility>

namespace bevatron {

Sample SetLosses::sample(int64_t number) const {
  Sample sample = source_.sample(number);
  require(sample.origin.set < sets_, "every set of the blend has a name");
  const std::scoped_lock lock(mutex_);
  set_of_sample_[sample.key.value_or(number)] = sample.origin.set;
  return sample;
}

void SetLosses::add_loss(const Prediction& prediction, const Tensor& totals,
                         float gradient_scale) const {
  const Microbatch& whole = prediction.batch;
  std::map<int64_t, std::vector<float>> masks;
  for (int64_t token = 0; token < whole.token_count(); ++token) {
    if (whole.loss_mask[token] == 0) continue;
    std::vector<float>& mask = masks[set_of_sample_.at(whole.sample_of(token))];
    mask.resize(whole.loss_mask.size());
    mask[token] = whole.loss_mask[token];
  }
  const int64_t count = objective_.traits().totals;
  for (auto& [set, mask] : masks) {
    const Microbatch part{
        .tokens = whole.tokens, .labels = whole.labels, .loss_mask = std::move(mask)};
    objective_.add_loss({prediction.backend, prediction.pass, part, prediction.output,
                         prediction.states, prediction.lesson},
                        totals.slice_rows(set * count, count), gradient_scale);
    weights_[set] += objective_.weight(part);
  }
}

std::vector<double> SetLosses::take_weights() {
  set_of_sample_.clear();
  return std::exchange(weights_, std::vector<double>(sets_));
}

}  // namespace bevatron
