#include "data/sources/mock_source.h"

#include <algorithm>

#include "base/error.h"
#include "base/random.h"
#include "data/order/rows.h"
#include "data/sources/data_survey.h"
#include "data/sources/row_source.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxAlphabet = 256;  // Few enough to be learned in a short run.
constexpr int64_t kWholePartSamples = 64;
constexpr double kEndChance = 1.0 / 64;
constexpr double kJumpChance = 1.0 / 16;

class MockRows final : public Rows {
 public:
  MockRows(const DataSettings& config, Part part, int64_t size)
      : key_(RandomKey{config.seed}.with("mock data").with(static_cast<uint64_t>(part))),
        size_(size),
        eod_(config.eod) {
    // Spread over the vocabulary, so that every tensor-parallel shard of it is used.
    const int64_t text_ids = config.vocab_size - 1;
    const int64_t count = std::min(text_ids, kMaxAlphabet);
    for (int64_t letter = 0; letter < count; ++letter) {
      const auto id = static_cast<int32_t>(letter * text_ids / count);
      alphabet_.push_back(id < eod_ ? id : id + 1);
    }
  }

  int64_t size() const override { return size_; }

  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    const RandomKey events = key_.with(number).with("event");
    const RandomKey jumps = key_.with(number).with("jump");
    size_t letter = 0;
    for (uint32_t place = 0; place < row.size(); ++place) {
      const double event = random_unit(events, place);
      const bool jumps_here = place == 0 || event < kEndChance + kJumpChance;
      letter = (jumps_here ? random_bits(jumps, place) : letter + 1) % alphabet_.size();
      row[place] = event < kEndChance ? eod_ : alphabet_[letter];
    }
    return as_row(number, {});
  }

 private:
  RandomKey key_;
  int64_t size_;
  int32_t eod_;
  std::vector<int32_t> alphabet_;
};

class MockText final : public DataSource {
 public:
  explicit MockText(const PerPart<double>& split) : split_(split) {}

  OpenParts open(const DataSettings& settings, const PerPart<int64_t>& requested,
                 const Log& /*log*/) const override {
    OpenParts sources;
    for (const Part part : kParts) {
      const auto index = static_cast<size_t>(part);
      if (requested[index] > 0 && split_[index] > 0)
        sources[index] = samples(settings, part, requested[index]);
    }
    return sources;
  }

  WholePart open_whole(const DataSettings& settings, Part part, const Log& /*log*/) const override {
    if (split_[static_cast<size_t>(part)] <= 0) {
      fail<UsageError>("the {} part has no data; give it a share in --split", part_name(part));
    }
    return ending_at(kWholePartSamples, samples(settings, part, kWholePartSamples));
  }

  void survey(DataSurvey& survey) const override {
    survey.begin("mock data", survey.settings().seq_length, std::nullopt);
  }

 private:
  /// The rows are independent draws, so no loader need shuffle them.
  static std::unique_ptr<BatchSource> samples(const DataSettings& settings, Part part,
                                              int64_t count) {
    require(settings.seq_length > 0, "samples have a length");
    check_sample_count(part, count, settings.seq_length);
    if (settings.vocab_size < 2) {
      fail<UsageError>("--mock-data needs a vocabulary of at least 2 ids, not {}",
                       settings.vocab_size);
    }
    return std::make_unique<RowSource>(std::make_unique<MockRows>(settings, part, count), settings);
  }

  PerPart<double> split_;
};

}  // namespace

std::shared_ptr<const DataSource> mock_source(const PerPart<double>& split) {
  return std::make_shared<MockText>(split);
}

}  // namespace bevatron
