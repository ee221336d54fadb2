#include "data/sources/data_history.h"

#include <fmt/core.h>

#include <utility>

#include "data/order/rows.h"
#include "data/sources/image_source.h"

namespace bevatron {
namespace {

const DataFact* find_fact(const std::vector<DataFact>& facts, std::string_view name) {
  const auto fact = std::ranges::find(facts, name, &DataFact::name);
  return fact == facts.end() ? nullptr : &*fact;
}

bool is_of_kind(const DataHistory& history, std::string_view name) {
  const DataFact* kind = find_fact(history.facts, kKindFact);
  return kind != nullptr && kind->value == name;
}

bool is_of_images(const DataHistory& history) { return is_of_kind(history, kImageKind); }

bool facts_differ(const std::vector<DataFact>& one, const std::vector<DataFact>& other,
                  std::string_view name) {
  const DataFact* first = find_fact(one, name);
  const DataFact* second = find_fact(other, name);
  return first != nullptr && second != nullptr && first->value != second->value;
}

bool is_part(const DataFact& fact) { return std::ranges::count(kPartFacts, fact.name) > 0; }

/// The digests of the training sets in use, in their order, of which pieces count once.
std::vector<uint64_t> digests_in_use(const DataHistory& history) {
  std::vector<uint64_t> digests;
  for (const SetPlace& set : history.sets) {
    if (set.weight > 0 && std::ranges::count(digests, set.digest) == 0)
      digests.push_back(set.digest);
  }
  return digests;
}

/// Whether the part that `name` means is a share of the training sets. Images' sets have a digest
/// for each part.
bool shares_training_sets(const DataHistory& history, std::string_view name) {
  const DataFact* training = find_fact(history.facts, kPartFacts[0]);
  const DataFact* part = find_fact(history.facts, name);
  return training != nullptr && part != nullptr && !is_of_images(history) &&
         part->files.substr(0, part->files.find(kWeightsNote)) == training->files;
}

/// The sets of `saved`, each with all its rows up to `consumed` counted as read, and out of use.
std::vector<SetPlace> places_after(const DataHistory& saved, int64_t consumed, uint32_t seed) {
  std::vector<SetPlace> sets = saved.sets;
  std::vector<double> weights;
  for (const SetPlace& set : sets) {
    if (set.weight > 0) weights.push_back(set.weight);
  }
  if (weights.empty()) return {};
  const int64_t samples = saved.since_change(consumed);
  const std::vector<int64_t> taken = is_of_images(saved) ? count_image_draws(weights, seed, samples)
                                                         : count_blended(weights, samples);
  for (size_t k = 0; k < taken.size(); ++k) {
    SetPlace& set = sets[k];
    set.first_row += taken[k];
    set.weight = 0;
    // The cyclic loader has drawn from all over a blend, so any planned row may have been read.
    if (set.cyclic && taken.size() > 1 && !saved.changed_at) {
      set.first_row = std::max(set.first_row, set.planned_rows);
      set.cyclic.reset();
    }
  }
  return sets;
}

/// Takes the earlier places of the set of `wanted` out of `earlier`: one for each run of sequences,
/// in their order. Where a blend named the set twice, the one that has come further counts.
std::vector<SetPlace> take_pieces(std::vector<SetPlace>& earlier, const SetPlace& wanted) {
  const auto others = std::ranges::stable_partition(
      earlier, [&](const SetPlace& set) { return set.digest != wanted.digest; });
  std::vector<SetPlace> pieces(others.begin(), others.end());
  earlier.erase(others.begin(), others.end());
  std::ranges::sort(pieces, {},
                    [](const SetPlace& set) { return std::pair(set.begin, -set.first_row); });
  pieces.erase(std::ranges::unique(pieces, {}, &SetPlace::begin).begin(), pieces.end());
  return pieces;
}

/// Shares the weight of `wanted` among the pieces that its sequences reach, by their tokens.
/// Sequences that a larger split adds become a piece of their own.
void spread_over_pieces(SetPlace wanted, std::vector<SetPlace>& pieces) {
  const double weight_per_token = wanted.weight / static_cast<double>(wanted.tokens);
  for (SetPlace& piece : pieces) {
    const int64_t tokens = std::min(piece.tokens, wanted.tokens);
    piece.source = wanted.source;
    piece.weight = weight_per_token * static_cast<double>(tokens);
    wanted.begin = piece.end;
    wanted.tokens -= tokens;
  }
  if (wanted.tokens == 0) return;
  wanted.weight = weight_per_token * static_cast<double>(wanted.tokens);
  if (!pieces.empty()) wanted.planned_rows = 1;  // Whole epochs, one after the other.
  wanted.cyclic.reset();
  pieces.push_back(wanted);
}

std::vector<SetPlace> carry_text(std::vector<SetPlace> earlier, std::vector<SetPlace> wanted) {
  std::vector<SetPlace> sets;
  for (auto set = wanted.begin(); set != wanted.end(); ++set) {
    if (set->weight == 0) continue;
    for (auto again = set + 1; again != wanted.end(); ++again) {
      if (again->digest == set->digest) set->weight += std::exchange(again->weight, 0);
    }
    std::vector<SetPlace> pieces = take_pieces(earlier, *set);
    spread_over_pieces(*set, pieces);
    sets.insert(sets.end(), pieces.begin(), pieces.end());
  }
  sets.insert(sets.end(), earlier.begin(), earlier.end());
  std::ranges::stable_partition(sets, [](const SetPlace& set) { return set.weight > 0; });
  return sets;
}

std::vector<SetPlace> carry_images(std::vector<SetPlace> earlier, std::vector<SetPlace> sets) {
  for (SetPlace& set : sets) {
    const auto same = std::ranges::find(earlier, set.digest, &SetPlace::digest);
    if (same == earlier.end()) continue;
    set.seed = same->seed;
    set.first_row = same->first_row;
    earlier.erase(same);
  }
  sets.insert(sets.end(), earlier.begin(), earlier.end());
  return sets;
}

}  // namespace

bool differ_in(const DataHistory& one, const DataHistory& other, std::string_view name) {
  return facts_differ(one.facts, other.facts, name);
}

std::string fact_differences(const std::vector<DataFact>& first, std::string_view one,
                             const std::vector<DataFact>& second, std::string_view other) {
  std::string lines;
  for (const DataFact& right : second) {
    const DataFact* left = find_fact(first, right.name);
    if (left == nullptr || left->value == right.value) continue;
    if (right.files.empty()) {
      lines +=
          fmt::format("\n  {}: {} {}, {} {}", right.name, one, left->value, other, right.value);
    } else if (left->files.empty() || left->files == right.files) {
      // A part's digest also covers its bounds.
      const bool may_be_split = is_part(right) && facts_differ(first, second, kSplitFact);
      lines += fmt::format("\n  {}: {} {}has other contents", right.name, right.files,
                           may_be_split ? "is split otherwise or " : "");
    } else {
      lines +=
          fmt::format("\n  {}: {} {}, {} {}", right.name, one, left->files, other, right.files);
    }
  }
  return lines;
}

std::string data_differences(const DataHistory& saved, const DataHistory& given) {
  const std::vector<uint64_t> digests = digests_in_use(given);
  const bool same_sets = !digests.empty() && digests == digests_in_use(saved);
  const bool is_explained =
      differ_in(saved, given, kSplitFact) || differ_in(saved, given, kWeightsFact);
  std::vector<DataFact> others;
  std::string lines;
  for (const DataFact& fact : given.facts) {
    if (!same_sets || !is_part(fact) || !shares_training_sets(saved, fact.name) ||
        !shares_training_sets(given, fact.name)) {
      others.push_back(fact);
    } else if (!is_explained && differ_in(saved, given, fact.name)) {
      lines += fmt::format("\n  {}: another share of {}", fact.name, fact.files);
    }
  }
  return fact_differences(saved.facts, "saved", others, "given") + lines;
}

DataHistory continue_history(const DataHistory& saved, DataHistory fresh, int64_t consumed) {
  const bool reorders = std::ranges::any_of(fresh.facts, [&](const DataFact& fact) {
    return fact.name != kPartFacts[1] && fact.name != kPartFacts[2] &&
           differ_in(saved, fresh, fact.name);
  });
  if (!reorders) {
    if (saved.planned_samples == 0) {  // Only a few facts of the saved run are known.
      if (is_of_kind(fresh, kQuestionKind)) fresh.megatron_questions = true;
      return fresh;
    }
    DataHistory history = saved;
    history.facts = std::move(fresh.facts);
    return history;
  }
  const bool same_rows =
      std::ranges::none_of(std::array{kKindFact, kSeedFact, kLengthFact},
                           [&](std::string_view name) { return differ_in(saved, fresh, name); });
  std::vector<SetPlace> earlier;
  if (same_rows) {
    const auto seed = static_cast<uint32_t>(std::stoul(find_fact(fresh.facts, kSeedFact)->value));
    earlier = places_after(saved, consumed, seed);
  }
  fresh.sets =
      (is_of_images(fresh) ? carry_images : carry_text)(std::move(earlier), std::move(fresh.sets));
  fresh.changed_at = consumed;
  return fresh;
}

}  // namespace bevatron
