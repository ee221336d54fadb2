#include "data/chat/packs.h"

#include <algorithm>

#include "base/error.h"
#include "base/random.h"
#include "data/rows/reader.h"

namespace bevatron {
namespace {

struct EncodedPack {
  std::vector<MarkedText> conversations;
  int64_t uncut_length = 0;
  std::set<std::string> omitted;
  RowPlace place;
};

void choose_labels(MarkedText& text, const PackFormat& format) {
  if (format.learns_all) text.trained.assign(text.ids.size(), true);
  int64_t into_answer = 0;
  for (size_t at = 0; at < text.ids.size(); ++at) {
    into_answer = text.trained[at] ? into_answer + 1 : 0;
    text.trained[at] = into_answer > format.unlearned_opening && text.ids[at] != format.padding;
  }
}

EncodedPack encode_pack(std::string_view json, const PackFormat& format,
                        const ConversationEncoder& encoder, const RecordSettings& settings) {
  const ChatRecord record = read_record(json, settings.columns);
  if (record.text) fail("--sft reads conversations, but it has only a 'text'; give it 'messages'");
  const Conversation& turns = record.conversation;
  const auto is_context = [](const ChatTurn& turn) {
    return turn.role == Role::assistant && !turn.trained;
  };
  if (format.learns_all && std::ranges::any_of(turns, is_context)) {
    fail(
        "an answer is not to be learned, but --sft-tokenizer-prompt-format default learns every "
        "token; choose another format, or give the file to --train-data without --sft");
  }
  EncodedPack pack{.omitted = record.unread};
  for (auto begin = turns.begin(); begin != turns.end();) {
    const auto end = std::ranges::find(begin + 1, turns.end(), Role::system, &ChatTurn::role);
    MarkedText text = encoder.encode({begin, end}, record.variables, &pack.omitted);
    begin = end;
    const int64_t kept = std::min(std::ssize(text.ids), settings.max_tokens - pack.uncut_length);
    pack.uncut_length += std::ssize(text.ids);
    if (kept <= 0) continue;
    choose_labels(text, format);
    text.ids.resize(kept);
    text.trained.resize(kept);
    text.ids.push_back(encoder.tokenizer().eod());
    text.trained.push_back(false);
    pack.conversations.push_back(std::move(text));
  }
  if (pack.conversations.empty()) fail("its messages give no tokens; remove it");
  return pack;
}

}  // namespace

Packs::Packs(const std::vector<Path>& files, const PackFormat& format, const Tokenizer& tokenizer,
             const RecordSettings& settings, const Log& log) {
  const ConversationEncoder encoder(format.chat, tokenizer);
  const auto add = [&](const EncodedPack& pack) {
    const auto count_as = [&](FaultyRecords& faulty) {
      if (faulty.count++ == 0) faulty.first = pack.place.text();
      faulty.longest = std::max(faulty.longest, pack.uncut_length);
    };
    const int64_t trained = conversations_.trained_count();
    for (const MarkedText& text : pack.conversations) conversations_.add(text.ids, text.trained);
    ends_.push_back(conversations_.size());
    digest_ = RandomKey{digest_}.with(conversations_.digest()).value;
    if (pack.uncut_length > settings.max_tokens) count_as(faults_.cut);
    if (conversations_.trained_count() == trained) count_as(faults_.unlearned);
    for (const std::string& key : pack.omitted) count_as(faults_.omitted[key]);
  };
  read_rows(files, {.threads = settings.threads}, log, [&](RowChunk& chunk) -> InOrder {
    auto packs = std::make_shared<std::vector<EncodedPack>>();
    chunk.for_each([&](int64_t row) {
      packs->push_back(encode_pack(chunk.json(row), format, encoder, settings));
      packs->back().place = chunk.place(row);
    });
    return [&add, packs] { std::ranges::for_each(*packs, add); };
  });
}

Sample Packs::sample(int64_t row) const {
  const int64_t first = row == 0 ? 0 : ends_[row - 1];
  Sample pack = conversations_.sample(first);
  const auto append = [](auto& all, const auto& more) {
    all.insert(all.end(), more.begin(), more.end());
  };
  for (int64_t text = first + 1; text < ends_[row]; ++text) {
    const Sample next = conversations_.sample(text);
    pack.segment_starts.push_back(static_cast<int32_t>(pack.tokens.size()));
    append(pack.tokens, next.tokens);
    append(pack.labels, next.labels);
    append(pack.positions, next.positions);
    append(pack.loss_mask, next.loss_mask);
  }
  return pack;
}

}  // namespace bevatron
