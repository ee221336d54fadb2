#include "data/microbatch.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "base/numbers.h"
#include "data/parallel_for.h"

namespace bevatron {
namespace {

constexpr int kPlaceBits = 24;

template <class T>
void append_start(std::vector<T>& packed, const std::vector<T>& values, int64_t count) {
  packed.insert(packed.end(), values.begin(), values.begin() + count);
}

void append_sample(Microbatch& batch, Sample sample, int64_t number, int64_t max_length) {
  const int64_t full_length = std::ssize(sample.tokens);
  require(std::ssize(sample.labels) == full_length && std::ssize(sample.positions) == full_length &&
              std::ssize(sample.loss_mask) == full_length,
          "a sample's per-token lists have one length");
  number = sample.key.value_or(number);
  const bool cuts = max_length > 0 && sample.answers.empty();
  const int64_t length = cuts ? std::min(full_length, max_length) : full_length;
  const int64_t start = batch.token_count();
  if (length > (1 << kPlaceBits) || start + length > std::numeric_limits<int32_t>::max()) {
    fail(
        "a sample may have 2^24 tokens and a microbatch 2^31; lower --seq-length ({}) or "
        "--micro-batch-size",
        length);
  }
  append_start(batch.tokens, sample.tokens, length);
  append_start(batch.labels, sample.labels, length);
  append_start(batch.positions, sample.positions, length);
  append_start(batch.loss_mask, sample.loss_mask, length);
  for (int64_t place = 0; place < length; ++place) {
    batch.token_keys.push_back((number << kPlaceBits) + place);
  }
  for (const int32_t restart : sample.segment_starts) {
    if (restart < length) batch.segment_offsets.push_back(static_cast<int32_t>(start + restart));
  }
  if (length == 0) return;
  batch.segment_offsets.push_back(static_cast<int32_t>(start + length));
  batch.sample_offsets.push_back(static_cast<int32_t>(start + length));
  int32_t& uncut_length = sample.neighbours.uncut_length;
  uncut_length = std::max(uncut_length, static_cast<int32_t>(full_length));
  batch.neighbours.push_back(std::move(sample.neighbours));
  for (ImageTile& tile : sample.tiles) {
    if (tile.first_token >= length) break;
    tile.token_count = std::min(tile.token_count, static_cast<int32_t>(length) - tile.first_token);
    tile.first_token += static_cast<int32_t>(start);
    batch.tiles.push_back(std::move(tile));
  }
  for (const Answer& answer : sample.answers)
    batch.answers.emplace_back(answer).end += static_cast<int32_t>(start);
  for (Sample& companion : sample.companion) {
    if (batch.companion.empty())
      batch.companion.push_back({.segment_offsets = {0}, .sample_offsets = {0}});
    append_sample(batch.companion.front(), std::move(companion), number, max_length);
  }
  batch.samples += 1;
  batch.real_tokens += length;
}

void pad(Microbatch& batch, int64_t multiple) {
  for (Microbatch& companion : batch.companion) pad(companion, multiple);
  const int64_t count = round_up(std::max<int64_t>(batch.token_count(), 1), multiple);
  if (count == batch.token_count()) return;
  batch.tokens.resize(count);
  batch.labels.resize(count);
  batch.positions.resize(count);
  batch.loss_mask.resize(count);
  batch.token_keys.resize(count);
  batch.segment_offsets.push_back(static_cast<int32_t>(count));
}

}  // namespace

int64_t Microbatch::sample_of(int64_t token) const { return token_keys[token] >> kPlaceBits; }

double Microbatch::loss_weight() const {
  return std::accumulate(loss_mask.begin(), loss_mask.end(), 0.0);
}

std::vector<Microbatch> load_microbatches(const BatchSource& source, const BatchRequest& request) {
  const int64_t round = request.micro_batch * request.dp_size;
  require(round > 0 && request.global_batch % round == 0,
          "every rank has a whole number of microbatches");
  std::vector<Microbatch> batches(request.global_batch / round);
  const auto number_of = [&](int64_t row) {
    return request.first_sample + row / request.micro_batch * round +
           request.dp_rank * request.micro_batch + row % request.micro_batch;
  };
  std::vector<Sample> rows(request.global_batch / request.dp_size);
  parallel_for(std::ssize(rows), source.loading_threads(),
               [&](int64_t row) { rows[row] = source.sample(number_of(row)); });
  int64_t row = 0;
  for (Microbatch& batch : batches) {
    batch.segment_offsets = batch.sample_offsets = {0};
    for (const int64_t end = row + request.micro_batch; row < end; ++row) {
      append_sample(batch, std::move(rows[row]), number_of(row), request.max_length);
    }
    pad(batch, request.token_multiple);
  }
  return batches;
}

}  // namespace bevatron
