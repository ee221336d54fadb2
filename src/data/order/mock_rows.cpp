#include <algorithm>

#include "base/error.h"
#include "base/random.h"
#include "data/order/rows.h"

namespace bevatron {
namespace {

constexpr int64_t kMaxAlphabet = 256;  // Few enough to be learned in a short run.
constexpr double kEndChance = 1.0 / 64;
constexpr double kJumpChance = 1.0 / 16;

class MockRows final : public Rows {
 public:
  MockRows(const PretrainingDataConfig& config, Part part, int64_t size)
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

}  // namespace

std::unique_ptr<Rows> mock_rows(const PretrainingDataConfig& config, Part part, int64_t size) {
  if (config.vocab_size < 2) {
    fail<UsageError>("--mock-data needs a vocabulary of at least 2 ids, not {}", config.vocab_size);
  }
  return std::make_unique<MockRows>(config, part, size);
}

}  // namespace bevatron
