#include "data/sources/question_source.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/numbers.h"
#include "data/order/shares.h"
#include "data/sources/data_history.h"
#include "data/sources/data_survey.h"
#include "data/sources/row_source.h"

namespace bevatron {
namespace {

using Members = std::vector<QuestionData::Member>;

/// Rows that hold no tokens but a set's and a record's number, so that they can be blended and
/// shuffled as text is.
class RecordNumbers final : public Rows {
 public:
  RecordNumbers(int64_t set, int64_t records) : set_(set), records_(records) {}

  int64_t size() const override { return records_; }
  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    row[0] = static_cast<int32_t>(set_);
    row[1] = static_cast<int32_t>(number % records_);
    return {};
  }

 private:
  int64_t set_;
  int64_t records_;
};

/// Rows that have nothing but their number.
class Slots final : public Rows {
 public:
  explicit Slots(int64_t count) : count_(count) {}

  int64_t size() const override { return count_; }
  SampleOrigin read(int64_t number, std::span<int32_t> /*row*/) const override {
    return as_row(number, {});
  }

 private:
  int64_t count_;
};

/// The cyclic loader, of which each pass shuffles the next `pass` rows of `rows`, not the same.
class OnwardPasses final : public Rows {
 public:
  OnwardPasses(std::unique_ptr<Rows> rows, int64_t pass, const LoaderOrder& order)
      : rows_(std::move(rows)) {
    // With a remainder, the unsharded loader would leave out slots at random.
    const int64_t round = order.micro_batch * order.dp_size;
    slots_ = cycle_rows(std::make_unique<Slots>(pass / round * round), order);
  }

  int64_t size() const override { return rows_->size(); }
  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    return rows_->read(number - number % slots_->size() + slots_->read(number, {}).row, row);
  }

 private:
  std::unique_ptr<Rows> rows_;
  std::unique_ptr<Rows> slots_;
};

bool follows_megatron(const DataSettings& config) {
  return config.history && config.history->megatron_questions.value_or(false);
}

bool learns_padding(const QuestionData& data, const DataSettings& config) {
  return follows_megatron(config) && !data.answer_loss_only && !config.eod_mask_loss;
}

/// The sets of a part that have records, as the run reads them.
Members members_of(const QuestionData& data, const DataSettings& config, Part part) {
  Members sets = data.of(part);
  if (follows_megatron(config)) {
    for (auto& set : sets) set.records = set.records.with_cut_records();
  }
  std::erase_if(sets, [](const auto& set) { return set.records.size() == 0; });
  return sets;
}

int64_t record_count(const Members& sets) {
  int64_t count = 0;
  for (const auto& set : sets) count += set.records.size();
  return count;
}

class QuestionSamples final : public BatchSource {
 public:
  /// Without `order`, the sets follow one another, once.
  QuestionSamples(const QuestionData& data, const DataSettings& config, Part part, Members sets,
                  std::unique_ptr<Rows> order)
      : answer_loss_only_(data.answer_loss_only),
        neighbour_tokens_(data.neighbour_tokens),
        sets_(std::move(sets)),
        order_(std::move(order)),
        history_(part == Part::train ? config.history : nullptr),
        rules_(config),
        seq_length_(config.seq_length),
        eod_(config.eod),
        padding_has_loss_(learns_padding(data, config)) {}

  Sample sample(int64_t number) const override {
    if (order_) {
      std::array<int32_t, 2> place{};
      order_->read(history_ ? history_->since_change(number) : number, place);
      return sample_of(sets_[place[0]].records[place[1]]);
    }
    for (const auto& set : sets_) {
      if (number < set.records.size()) return sample_of(set.records[number]);
      number -= set.records.size();
    }
    return {};
  }

 private:
  Sample sample_of(const QuestionSet::Record& record) const {
    std::vector<int32_t> row(record.ids.begin(), record.ids.end());
    if (padding_has_loss_) row.resize(seq_length_ + 1, eod_);
    Sample sample = rules_.make_sample(row);
    if (answer_loss_only_) std::fill_n(sample.loss_mask.begin(), record.prompt_length - 1, 0);
    sample.neighbours = {std::vector<int32_t>(neighbour_tokens_), record.prompt_length,
                         static_cast<int32_t>(seq_length_)};
    return sample;
  }

  bool answer_loss_only_;
  int64_t neighbour_tokens_;
  Members sets_;
  std::unique_ptr<Rows> order_;
  std::shared_ptr<const DataHistory> history_;
  EodRules rules_;
  int64_t seq_length_;
  int32_t eod_;
  bool padding_has_loss_;
};

std::unique_ptr<Rows> order_records(const DataSettings& config, Part part, const Members& sets,
                                    int64_t requested, const Log& log) {
  std::vector<std::unique_ptr<Rows>> sources;
  std::vector<double> weights;
  for (const auto& [records, weight] : sets) {
    sources.push_back(std::make_unique<RecordNumbers>(std::ssize(sources), records.size()));
    weights.push_back(weight.value_or(records.size()));
  }
  weights = normalized(normalized(weights));
  for (size_t set = 0; set < sets.size(); ++set) {
    const QuestionSet& records = sets[set].records;
    const double samples = weights[set] * static_cast<double>(requested);
    log.info("{} data: {} samples from {}, {:.2f} epochs of its {} records", part_name(part),
             format_count(std::llround(samples)), records.name(), samples / records.size(),
             format_count(records.size()));
  }
  const int64_t pass = record_count(sets);
  const bool repeats = follows_megatron(config);
  std::unique_ptr<Rows> rows =
      blend_rows(std::move(sources), {weights, config.order.cyclic}, repeats ? pass : INT64_MAX);
  // Fewer records than one microbatch for each rank are all read at once, so need no shuffle.
  if (!config.order.cyclic || pass < config.order.micro_batch * config.order.dp_size) return rows;
  if (repeats) return cycle_rows(std::move(rows), config.order);
  return std::make_unique<OnwardPasses>(std::move(rows), pass, config.order);
}

class QuestionSets final : public DataSource {
 public:
  explicit QuestionSets(QuestionData data) : data_(std::move(data)) {}

  OpenParts open(const DataSettings& settings, const PerPart<int64_t>& requested,
                 const Log& log) const override {
    if (follows_megatron(settings)) {
      log.info(
          "this run began in Megatron's order, and keeps it: a pass over the sets may leave out "
          "the "
          "same records as the last. A new run, with --finetune and another --save, reads them "
          "all");
    }
    if (learns_padding(data_, settings)) {
      log.warn(
          "this run has learned the end tokens that pad its records, and goes on so; "
          "--eod-mask-loss "
          "ends that");
    }
    OpenParts sources;
    for (const Part part : kParts) {
      const Members sets = members_of(data_, settings, part);
      const int64_t count = requested[static_cast<size_t>(part)];
      if (count <= 0 || sets.empty()) continue;
      sources[static_cast<size_t>(part)] = std::make_unique<QuestionSamples>(
          data_, settings, part, sets, order_records(settings, part, sets, count, log));
    }
    return sources;
  }

  WholePart open_whole(const DataSettings& settings, Part part, const Log& /*log*/) const override {
    const Members sets = members_of(data_, settings, part);
    return {std::make_unique<QuestionSamples>(data_, settings, part, sets, nullptr),
            record_count(sets)};
  }

  void survey(DataSurvey& survey) const override {
    survey.begin(kQuestionKind, 0, survey.settings().order);
    for (const Part part : survey.parts()) {
      RandomKey contents;
      std::vector<std::string> names;
      std::vector<double> weights;
      for (const auto& [whole, weight] : data_.of(part)) {
        const QuestionSet records = whole.with_cut_records();  // Which holds those of any run.
        for (int64_t at = 0; at < records.size(); ++at) {
          const QuestionSet::Record record = records[at];
          contents =
              contents.with(fingerprint(std::as_bytes(record.ids))).with(record.prompt_length);
        }
        names.push_back(records.name());
        weights.push_back(weight.value_or(records.size()));
      }
      survey.add_part(part, contents, names, weights);
    }
  }

  DataTraits traits() const override {
    return {.has_answers = true, .chat_template = data_.format};
  }

  ScanLimit scan_limit(int64_t samples) const override {
    return {std::min(samples, kMaxScannedRecords)};
  }

 private:
  QuestionData data_;
};

}  // namespace

std::shared_ptr<const DataSource> question_source(QuestionData data) {
  return std::make_shared<QuestionSets>(std::move(data));
}

}  // namespace bevatron
