#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/numbers.h"
#include "data/order/part_files.h"
#include "data/pretraining_data.h"
#include "data/questions/question_data.h"
#include "data/row_source.h"

namespace bevatron {
namespace {

constexpr int64_t kMockSamples = 64;

TokenStream in_file_order(const SequenceRange& range) {
  if (range.size() > kMaxRows) {
    fail("{} has more than 2^32 sequences; cut it into several sets",
         range.dataset->prefix().string());
  }
  const auto table = std::make_shared<std::vector<uint32_t>>(TokenStream::table_size(range.size()));
  std::iota(table->begin(), table->begin() + range.size(), 0U);
  TokenStream::mark_places(range, range.size(), *table);
  return {range, range.size(), {table, *table}};
}

class FileOrderSource final : public BatchSource {
 public:
  FileOrderSource(const std::vector<SequenceRange>& ranges, const PretrainingDataConfig& config)
      : rules_(config), seq_length_(config.seq_length) {
    for (const SequenceRange& range : ranges) {
      files_.push_back({in_file_order(range), range.tokens, count_});
      count_ += ceil_div(range.tokens - 1, seq_length_);
    }
  }

  int64_t count() const { return count_; }

  Sample sample(int64_t number) const override {
    const Member& file = *(std::ranges::upper_bound(files_, number, {}, &Member::first_sample) - 1);
    const int64_t place = (number - file.first_sample) * seq_length_;
    std::vector<int32_t> row(std::min(seq_length_ + 1, file.tokens - place));
    SampleOrigin origin = file.stream.read(place, row);
    Sample sample = rules_.make_sample(row);
    sample.origin = std::move(origin);
    return sample;
  }

 private:
  struct Member {
    TokenStream stream;
    int64_t tokens;
    int64_t first_sample;
  };

  EodRules rules_;
  int64_t seq_length_;
  std::vector<Member> files_;
  int64_t count_ = 0;
};

class MaskedPastEnd final : public BatchSource {
 public:
  MaskedPastEnd(std::unique_ptr<BatchSource> source, int64_t count)
      : source_(std::move(source)), count_(count) {}

  Sample sample(int64_t number) const override {
    if (number < count_) return source_->sample(number);
    return {.tokens = {0}, .labels = {0}, .positions = {0}, .loss_mask = {0}};
  }

 private:
  std::unique_ptr<BatchSource> source_;
  int64_t count_;
};

WholePart ending_at(int64_t count, std::unique_ptr<BatchSource> source) {
  return {std::make_unique<MaskedPastEnd>(std::move(source), count), count};
}

}  // namespace

WholePart open_whole_part(const PretrainingDataConfig& config, Part part) {
  require(config.seq_length > 0, "samples have a length");
  if (config.questions) return open_whole_questions(config, part);
  PartFiles files(config);
  if (!files.has_share(part)) {
    fail<UsageError>("the {0} part has no data; give it a share in --split, or --{0}-data-path",
                     part_name(part));
  }
  if (config.mock) {
    return ending_at(kMockSamples,
                     std::make_unique<RowSource>(mock_rows(config, part, kMockSamples), config));
  }
  auto source = std::make_unique<FileOrderSource>(files.ranges(part), config);
  const int64_t count = source->count();
  if (count == 0) {
    fail("the {} part of {} is a single token, so there is nothing to predict; give it more data",
         part_name(part), files.blend(part).prefixes[0].string());
  }
  return ending_at(count, std::move(source));
}

}  // namespace bevatron
