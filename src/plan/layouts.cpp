#include "plan/layouts.h"

#include <algorithm>
#include <bit>
#include <map>

#include "comm/placement.h"
#include "plan/layout_flags.h"
#include "plan/prospects.h"
#include "train/largest_batch.h"

namespace bevatron {
namespace {

/// Once it has enough layouts, the search rehearses more only up to this rehearsal_cost() in all.
constexpr int64_t kSearchBudget = 20'000;
/// The search for the fewest ranks gives up after this much.
constexpr int64_t kFewestRanksBudget = 500'000;
/// A rehearsal is not expected to take less than this share of its sketch's time.
constexpr double kLeastOfASketch = 0.95;
/// Where a layout that fits turns out slower than others' sketches, so many of a family are tried.
constexpr int kFitsPerFamily = 3;

/// Every count within a host, then whole hosts, and from 32 hosts on in steps of about 5%.
int next_rank_count(int ranks, int ranks_per_host) {
  constexpr int kStepsPerDoubling = 16;
  if (ranks < ranks_per_host) return ranks + 1;
  const auto hosts = static_cast<unsigned>(ranks / ranks_per_host);
  return ranks +
         ranks_per_host * std::max(static_cast<int>(std::bit_floor(hosts)) / kStepsPerDoubling, 1);
}

class LayoutSearch {
 public:
  LayoutSearch(const Flags& flags, const TrainConfig& run, std::span<const Sample> samples,
               const Hardware& hardware)
      : flags_(flags), run_(run), hardware_(hardware), prospector_(flags, run, samples, hardware) {}

  std::vector<Layout> find(int ranks, int64_t wanted, Reach furthest) {
    for (const Reach reach : {Reach::usual, Reach::short_contexts, Reach::offloading}) {
      if (reach > furthest) break;
      std::vector<Layout> layouts = rehearse(prospector_.prospects(ranks, reach), wanted);
      if (!layouts.empty()) return layouts;
    }
    return {};
  }

  /// See LayoutAdvice. `tried` ranks are known not to fit within `furthest`.
  std::vector<Layout> on_fewest_ranks(int tried, Reach furthest) {
    std::vector<Layout> found;
    for (int ranks = 1; ranks <= kMaxWorldSize && spent_ < kFewestRanksBudget;
         ranks = next_rank_count(ranks, hardware_.network.ranks_per_host)) {
      if (ranks == tried) continue;
      for (Layout& layout : find(ranks, 1, furthest)) found.push_back(std::move(layout));
      if (found.empty()) continue;
      if (!adds_offloading(found.back())) break;
      furthest = Reach::short_contexts;
    }
    return found;
  }

  bool adds_offloading(const Layout& layout) const {
    return layout.config.optimizer.storage.offloaded > run_.optimizer.storage.offloaded;
  }

 private:
  /// What the rehearsals of one family have shown.
  struct Family {
    std::optional<Layout> best;
    int fits = 0;
    double underrated = 0;  ///< How much more memory than its sketch the last one took.
  };

  bool is_promising(const Prospect& prospect, const Family& family) const {
    const std::optional<Sketch>& sketch = prospect.sketch;
    if (!sketch) return !family.best;
    if (sketch->peak_bytes + family.underrated > static_cast<double>(hardware_.usable_bytes) &&
        family.underrated > 0)
      return false;
    return !family.best ||
           (family.fits < kFitsPerFamily &&
            sketch->seconds < kLeastOfASketch * family.best->forecast.estimated_seconds);
  }

  /// Rehearses prospects in order, until the rest cannot be among the `wanted` fastest.
  std::vector<Layout> rehearse(const std::vector<Prospect>& prospects, int64_t wanted) {
    const int64_t limit = spent_ + kSearchBudget;
    std::map<std::tuple<int, int, int>, Family> families;
    for (const Prospect& prospect : prospects) {
      Family& family = families[prospect.family()];
      if (!is_promising(prospect, family)) continue;
      const double least = prospect.sketch ? kLeastOfASketch * prospect.sketch->seconds : 0;
      const bool in_budget = spent_ <= limit || !prospect.sketch;
      const auto beats_it = [&](const auto& entry) {
        const std::optional<Layout>& best = entry.second.best;
        return best && (!in_budget || best->forecast.estimated_seconds <= least);
      };
      if (std::ranges::count_if(families, beats_it) >= wanted) break;
      try_out(prospect, family);
    }
    std::vector<Layout> layouts;
    for (auto& [sizes, family] : families) {
      if (family.best) layouts.push_back(std::move(*family.best));
    }
    std::ranges::stable_sort(layouts, {}, [](auto& one) { return one.forecast.estimated_seconds; });
    if (std::ssize(layouts) > wanted) layouts.resize(wanted);
    for (auto& [config, flags, forecast] : layouts)
      discount_imbalance(forecast, config, prospector_.samples_for(config.schedule.micro_batch));
    return layouts;
  }

  void try_out(const Prospect& prospect, Family& family) {
    const LayoutChoice& choice = prospect.choice;
    std::optional<TrainConfig> config = configure(choice, flags_, run_);
    if (!config) return;
    spent_ += rehearsal_cost(*config);
    Forecast forecast = forecast_run(*config, prospector_.samples_for(choice.micro_batch),
                                     hardware_, Coverage::one_pipeline);
    if (prospect.sketch) {
      family.underrated =
          static_cast<double>(forecast.bytes_on(hardware_)) - prospect.sketch->peak_bytes;
    }
    if (!forecast.fits(hardware_)) return;
    ++family.fits;
    if (family.best && family.best->forecast.estimated_seconds <= forecast.estimated_seconds)
      return;
    family.best = {std::move(*config), flags_of(choice, flags_, run_), std::move(forecast)};
  }

  const Flags& flags_;
  const TrainConfig& run_;
  const Hardware& hardware_;
  Prospector prospector_;
  int64_t spent_ = 0;
};

bool fits_with_single_samples(const Flags& flags, TrainConfig run, const Hardware& hardware,
                              int ranks) {
  if (run.schedule.micro_batch == 1 || !depends_on_micro_batch(flags, run)) return false;
  run.schedule.micro_batch = run.data.order.micro_batch = 1;
  LayoutSearch search(flags, run, fullest_microbatch(run), hardware);
  return !search.find(ranks, 1, Reach::offloading).empty();
}

}  // namespace

LayoutAdvice advise_layouts(const Flags& flags, const TrainConfig& run,
                            std::span<const Sample> samples, const Hardware& hardware, int ranks,
                            int64_t wanted) {
  LayoutSearch search(flags, run, samples, hardware);
  LayoutAdvice advice{.layouts = search.find(ranks, wanted, Reach::offloading)};
  if (advice.layouts.empty()) {
    advice.fits_with_single_samples = fits_with_single_samples(flags, run, hardware, ranks);
    if (hardware.is_gpu())
      advice.on_fewest_ranks = search.on_fewest_ranks(ranks, Reach::offloading);
  } else if (search.adds_offloading(advice.layouts.front())) {
    advice.on_fewest_ranks = search.on_fewest_ranks(ranks, Reach::short_contexts);
  }
  return advice;
}

}  // namespace bevatron
