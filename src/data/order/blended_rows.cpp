#include <mutex>

#include "base/error.h"
#include "data/order/blend_turns.h"
#include "data/order/rows.h"

namespace bevatron {
namespace {

class Blender final : public Rows {
 public:
  Blender(std::vector<std::unique_ptr<Rows>> sources, BlendTurns::Setup turns, int64_t size)
      : sources_(std::move(sources)), turns_(std::move(turns)), size_(size) {}

  int64_t size() const override { return size_; }

  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    auto [source, within] = turns_.at(number % size_);
    // A later pass reads on in each source, and so uses the rest of its epochs before repeating.
    if (number >= size_) {
      std::call_once(counted_, [&] { taken_ = turns_.counts_before(size_); });
      within += number / size_ * taken_[source];
    }
    SampleOrigin origin = sources_[source]->read(within, row);
    origin.set = source;
    return as_row(number, std::move(origin));
  }

 private:
  std::vector<std::unique_ptr<Rows>> sources_;
  BlendTurns turns_;
  int64_t size_;
  mutable std::once_flag counted_;
  mutable std::vector<int64_t> taken_;  ///< From each source in one pass.
};

}  // namespace

std::unique_ptr<Rows> blend_rows(std::vector<std::unique_ptr<Rows>> sources,
                                 BlendTurns::Setup turns, int64_t size) {
  require(sources.size() == turns.weights.size() && size > 0,
          "a blend has rows, and a weight per source");
  return std::make_unique<Blender>(std::move(sources), std::move(turns), size);
}

std::vector<int64_t> count_blended(const std::vector<double>& weights, int64_t count) {
  return weights.size() == 1 ? std::vector{count} : BlendTurns({weights}).counts_before(count);
}

}  // namespace bevatron
