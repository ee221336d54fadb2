#include <mutex>

#include "base/error.h"
#include "data/order/rows.h"
#include "data/order/shuffle.h"

namespace bevatron {
namespace {

class CyclicRows final : public Rows {
 public:
  CyclicRows(std::unique_ptr<Rows> source, const LoaderOrder& order)
      : source_(std::move(source)), order_(order), round_(order.micro_batch * order.dp_size) {
    require(round_ > 0 && source_->size() >= round_, "every rank has a microbatch");
  }

  /// Whole rounds only, so that all ranks change epoch together.
  int64_t size() const override { return source_->size() / round_ * round_; }

  SampleOrigin read(int64_t number, std::span<int32_t> row) const override {
    const int64_t epoch = number / size();
    const int64_t round = number % size() / round_;
    const int64_t rank = number % round_ / order_.micro_batch;
    const int64_t drawn = round * order_.micro_batch + number % order_.micro_batch;  // By the rank.
    if (order_.sharded) {
      const int64_t shard = size() / order_.dp_size;
      return source_->read(rank * shard + permuted(drawn, shard, epoch), row);
    }
    const int64_t count = source_->size() / order_.micro_batch * order_.micro_batch;
    return source_->read(permuted(drawn * order_.dp_size + rank, count, epoch), row);
  }

 private:
  int64_t permuted(int64_t place, int64_t count, int64_t epoch) const {
    const std::scoped_lock lock(mutex_);
    if (epoch != epoch_) {
      permutation_ = {};
      permutation_ = IndexCache({}, {}).get("", count, [&](std::span<uint32_t> order) {
        fill_torch_permutation(order, static_cast<uint32_t>(epoch));
      });
      epoch_ = epoch;
    }
    return permutation_.words[place];
  }

  std::unique_ptr<Rows> source_;
  LoaderOrder order_;
  int64_t round_;  ///< One microbatch on every rank.
  mutable std::mutex mutex_;
  mutable int64_t epoch_ = -1;
  mutable IndexTable permutation_;
};

}  // namespace

std::unique_ptr<Rows> cycle_rows(std::unique_ptr<Rows> source, const LoaderOrder& order) {
  return std::make_unique<CyclicRows>(std::move(source), order);
}

}  // namespace bevatron
