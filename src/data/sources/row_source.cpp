#include "data/sources/row_source.h"

#include "base/error.h"

namespace bevatron {
namespace {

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

}  // namespace

EodRules::EodRules(const DataSettings& config)
    : eod_(config.eod),
      masks_loss_(config.eod_mask_loss),
      resets_positions_(config.reset_position_ids),
      resets_attention_(config.reset_attention_mask) {}

Sample EodRules::make_sample(std::span<const int32_t> row) const {
  const auto length = static_cast<int32_t>(row.size() - 1);
  Sample sample{.tokens = {row.begin(), row.end() - 1},
                .labels = {row.begin() + 1, row.end()},
                .positions = std::vector<int32_t>(length),
                .loss_mask = std::vector<float>(length, 1)};
  int32_t position = 0;
  for (int32_t place = 0; place < length; ++place) {
    sample.positions[place] = position++;
    if (row[place] != eod_) continue;
    if (masks_loss_) sample.loss_mask[place] = 0;
    if (resets_positions_) position = 0;
    if (resets_attention_ && place + 1 < length) sample.segment_starts.push_back(place + 1);
  }
  return sample;
}

RowSource::RowSource(std::unique_ptr<Rows> rows, const DataSettings& config)
    : rows_(std::move(rows)), rules_(config), seq_length_(config.seq_length) {}

Sample RowSource::sample(int64_t number) const {
  require(number >= 0, "samples are counted from 0");
  std::vector<int32_t> row(seq_length_ + 1);
  SampleOrigin origin = rows_->read(number, row);
  Sample sample = rules_.make_sample(row);
  sample.origin = std::move(origin);
  return sample;
}

void check_sample_count(Part part, int64_t count, int64_t seq_length) {
  if (count <= (int64_t{1} << 60) / seq_length) return;
  fail<UsageError>("the {} part would have {} samples of {} tokens; shorten the run",
                   part_name(part), format_count(count), seq_length);
}

WholePart ending_at(int64_t count, std::unique_ptr<BatchSource> source) {
  return {std::make_unique<MaskedPastEnd>(std::move(source), count), count};
}

}  // namespace bevatron
