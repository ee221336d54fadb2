#pragma once

#include <memory>
#include <span>

#include "data/batch_source.h"
#include "data/order/rows.h"
#include "data/pretraining_data.h"

namespace bevatron {

/// What the end of a document does to a sample.
class EodRules {
 public:
  explicit EodRules(const PretrainingDataConfig& config);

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
  RowSource(std::unique_ptr<Rows> rows, const PretrainingDataConfig& config);

  Sample sample(int64_t number) const override;

 private:
  std::unique_ptr<Rows> rows_;
  EodRules rules_;
  int64_t seq_length_;
};

}  // namespace bevatron
