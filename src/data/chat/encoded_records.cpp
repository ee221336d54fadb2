#include "data/chat/encoded_records.h"

#include <xxhash.h>

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "data/chat/record_reader.h"

namespace bevatron {
namespace {

bool asks_something(const ChatTurn& turn) {
  return turn.role == Role::user && !(turn.content.empty() && turn.input.empty());
}

}  // namespace

void EncodedRecords::add(std::span<const int32_t> ids, const std::vector<bool>& trained) {
  require(ids.size() > 1 && trained.size() == ids.size(), "a record has a label, and a mask");
  ids_.insert(ids_.end(), ids.begin(), ids.end());
  trained_.insert(trained_.end(), trained.begin(), trained.end());
  offsets_.push_back(std::ssize(ids_));
  trained_count_ += std::count(trained.begin() + 1, trained.end(), true);
  longest_ = std::max(longest_, std::ssize(ids));

  const std::vector<uint8_t> mask(trained.begin(), trained.end());
  digest_ = XXH64(mask.data(), mask.size(), XXH64(ids.data(), ids.size_bytes(), digest_));
}

Sample EncodedRecords::sample(int64_t record) const {
  const int64_t begin = offsets_[record];
  const int64_t end = offsets_[record + 1];
  Sample sample{.tokens = {ids_.begin() + begin, ids_.begin() + end - 1},
                .labels = {ids_.begin() + begin + 1, ids_.begin() + end},
                .positions = std::vector<int32_t>(end - begin - 1),
                .loss_mask = {trained_.begin() + begin + 1, trained_.begin() + end}};
  std::iota(sample.positions.begin(), sample.positions.end(), 0);
  return sample;
}

RecordFiles encode_record_files(const std::vector<Path>& files, const ConversationEncoder& encoder,
                                int64_t max_tokens) {
  RecordFiles result;
  for (const Path& file : files) {
    read_conversations(file, [&](const Conversation& conversation, const RecordPlace& place) {
      const std::vector<int32_t> ids = encoder.encode(conversation);
      const auto count_as = [&](FaultyRecords& faulty) {
        if (faulty.count++ == 0) faulty.first = file.string() + ", " + place.text();
        faulty.longest = std::max(faulty.longest, std::ssize(ids));
      };
      if (std::ssize(ids) > max_tokens) return count_as(result.too_long);
      const std::vector<bool> trained = encoder.trained_tokens(conversation, ids);
      const bool has_label =
          ids.size() > 1 && std::find(trained.begin() + 1, trained.end(), true) != trained.end();
      if (!has_label) return count_as(result.unanswered);
      if (std::ranges::none_of(conversation, asks_something)) count_as(result.unasked);
      result.kept.add(ids, trained);
    });
  }
  return result;
}

}  // namespace bevatron
