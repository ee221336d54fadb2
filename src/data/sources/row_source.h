#pragma once

#include <memory>
#include <span>

#include "data/order/rows.h"
#include "data/sources/data_source.h"

namespace bevatron {

/// What the end of a document does to a sample.
class EodRules {
 public:
  explicit EodRules(const DataSettings& config);

  /// The inputs are all of `row` but its last token, and the labels all but its first.
  Sample make_sample(std::span<const int32_t> row) const;

 private:
  int32_t eod_;
  bool masks_loss_;
  bool resets_positions_;
  bool resets_attention_;
};

/// Sample n is made from row n.
class RowSource final : public BatchSource {
 public:
  RowSource(std::unique_ptr<Rows> rows, const DataSettings& config);

  Sample sample(int64_t number) const override;

 private:
  std::unique_ptr<Rows> rows_;
  EodRules rules_;
  int64_t seq_length_;
};

/// Fails if so many samples have more tokens than can be counted.
void check_sample_count(Part part, int64_t count, int64_t seq_length);

/// The first `count` samples of `source`, and then samples without a loss.
WholePart ending_at(int64_t count, std::unique_ptr<BatchSource> source);

}  // namespace bevatron
