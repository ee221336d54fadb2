#include "data/sources/pack_source.h"

#include <algorithm>

#include "base/error.h"
#include "data/order/rows.h"
#include "data/order/shares.h"
#include "data/sources/data_survey.h"
#include "data/sources/row_source.h"

namespace bevatron {
namespace {

/// Lets the stages of text's order arrange packs: in place of tokens, a row holds the number of a
/// set and of one of its packs.
class PackNumbers final : public Rows {
 public:
  PackNumbers(const SetPlace& place, int64_t size) : place_(place), size_(size) {}

  int64_t size() const override { return size_; }

  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    row[0] = static_cast<int32_t>(place_.source);
    row[1] = static_cast<int32_t>(place_.begin +
                                  (place_.first_row + number) % (place_.end - place_.begin));
    return as_row(number, {});
  }

 private:
  SetPlace place_;
  int64_t size_;
};

class OrderedPacks final : public BatchSource {
 public:
  /// Sample `first_sample` is the first of `order`.
  OrderedPacks(std::vector<PackRange> sets, std::unique_ptr<Rows> order, int64_t first_sample = 0)
      : sets_(std::move(sets)), order_(std::move(order)), first_sample_(first_sample) {}

  Sample sample(int64_t number) const override {
    std::array<int32_t, 2> place{};
    order_->read(std::max<int64_t>(number - first_sample_, 0), place);
    Sample sample = sets_[place[0]].packs->sample(place[1]);
    sample.origin.set = place[0];
    return sample;
  }

 private:
  std::vector<PackRange> sets_;
  std::unique_ptr<Rows> order_;
  int64_t first_sample_;
};

class PacksInTurn final : public BatchSource {
 public:
  explicit PacksInTurn(std::vector<PackRange> sets) : sets_(std::move(sets)) {}

  Sample sample(int64_t number) const override {
    int64_t set = 0;
    for (; number >= sets_[set].size(); ++set) number -= sets_[set].size();
    Sample sample = sets_[set].packs->sample(sets_[set].begin + number);
    sample.origin.set = set;
    return sample;
  }

 private:
  std::vector<PackRange> sets_;
};

/// Rows count as the tokens of a place, by which a later split shares out its weight.
std::vector<SetPlace> places_of(const PackBlend& blend) {
  std::vector<double> weights = blend.weights;
  for (size_t k = weights.size(); k < blend.sets.size(); ++k)
    weights.push_back(static_cast<double>(blend.sets[k].size()));
  weights = normalized(normalized(weights));  // Megatron does normalise twice.
  std::vector<SetPlace> places;
  for (int64_t k = 0; const PackRange& set : blend.sets) {
    places.push_back({.digest = set.packs->digest(),
                      .source = k,
                      .weight = weights[k],
                      .begin = set.begin,
                      .end = set.end,
                      .tokens = set.size()});
    ++k;
  }
  return places;
}

std::unique_ptr<Rows> order_of_packs(const PackBlend& blend, const std::vector<SetPlace>& places,
                                     int64_t size, const LoaderOrder& order) {
  size = std::max(size, order.micro_batch * order.dp_size);
  std::vector<std::unique_ptr<Rows>> sources;
  std::vector<double> weights;
  for (SetPlace place : places) {
    if (place.weight == 0) continue;
    place.end = std::min(place.end, blend.sets.at(place.source).end);
    sources.push_back(std::make_unique<PackNumbers>(place, size));
    weights.push_back(place.weight);
  }
  if (blend.weights.size() > 1) size = plan_blend(blend.weights, size, false).size;
  std::unique_ptr<Rows> rows = sources.size() == 1
                                   ? std::move(sources.front())
                                   : blend_rows(std::move(sources), {weights, order.cyclic}, size);
  return order.cyclic ? cycle_rows(std::move(rows), order) : std::move(rows);
}

class PackedConversations final : public DataSource {
 public:
  PackedConversations(PerPart<PackBlend> parts, ChatTemplate format)
      : parts_(std::move(parts)), format_(std::move(format)) {}

  OpenParts open(const DataSettings& settings, const PerPart<int64_t>& requested,
                 const Log& /*log*/) const override {
    OpenParts sources;
    for (const Part part : kParts) {
      const auto index = static_cast<size_t>(part);
      const PackBlend& blend = parts_[index];
      if (requested[index] <= 0 || blend.sets.empty()) continue;
      const DataHistory* history = part == Part::train ? settings.history.get() : nullptr;
      if (history == nullptr) {
        sources[index] = std::make_unique<OrderedPacks>(
            blend.sets, order_of_packs(blend, places_of(blend), requested[index], settings.order));
        continue;
      }
      // Only a shuffle depends on the length, so it keeps the one that it was made for.
      const int64_t size = settings.order.cyclic ? history->planned_samples : requested[index];
      sources[index] = std::make_unique<OrderedPacks>(
          blend.sets, order_of_packs(blend, history->sets, size, settings.order),
          history->changed_at.value_or(0));
    }
    return sources;
  }

  WholePart open_whole(const DataSettings& /*settings*/, Part part,
                       const Log& /*log*/) const override {
    const std::vector<PackRange>& sets = parts_[static_cast<size_t>(part)].sets;
    int64_t count = 0;
    for (const PackRange& set : sets) count += set.size();
    return ending_at(count, std::make_unique<PacksInTurn>(sets));
  }

  void survey(DataSurvey& survey) const override {
    survey.begin("packed conversations", survey.settings().seq_length, survey.settings().order);
    for (const Part part : survey.parts()) {
      const PackBlend& blend = parts_[static_cast<size_t>(part)];
      RandomKey contents;
      std::vector<std::string> names;
      for (const PackRange& set : blend.sets) {
        contents = contents.with(set.packs->digest()).with(set.begin).with(set.end);
        names.push_back(set.name);
      }
      survey.add_part(part, contents, names, blend.weights);
    }
    if (survey.planned_samples() == 0) return;
    for (const SetPlace& place : places_of(parts_[static_cast<size_t>(Part::train)]))
      survey.add_set(place);
  }

  DataTraits traits() const override { return {.has_answers = true, .chat_template = format_}; }

 private:
  PerPart<PackBlend> parts_;
  ChatTemplate format_;
};

}  // namespace

std::shared_ptr<const DataSource> pack_source(PerPart<PackBlend> parts, ChatTemplate format) {
  return std::make_shared<PackedConversations>(std::move(parts), std::move(format));
}

}  // namespace bevatron
