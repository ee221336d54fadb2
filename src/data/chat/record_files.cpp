#include "data/chat/record_files.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "base/error.h"
#include "data/order/shuffle.h"
#include "data/rows/reader.h"

namespace bevatron {
namespace {

bool asks_something(const ChatTurn& turn) {
  return turn.role == Role::user && !(turn.content.empty() && turn.input.empty());
}

bool has_label(const MarkedText& text) {
  return text.ids.size() > 1 &&
         std::find(text.trained.begin() + 1, text.trained.end(), true) != text.trained.end();
}

void merge_into(FaultyRecords& all, const FaultyRecords& more) {
  if (all.count == 0) all.first = more.first;
  all.count += more.count;
  all.longest = std::max(all.longest, more.longest);
}

/// What follows the last trained token changes no probability.
void end_with_answer(MarkedText& text) {
  while (!text.trained.back()) text.trained.pop_back();
  text.ids.resize(text.trained.size());
}

std::string mixed_kinds(RecordKind found, RecordKind before) {
  constexpr std::array kNames{"an example to imitate", "a preference record with a pair of answers",
                              "a preference record with a label"};
  return fmt::format(
      "it is {}, but the first record is {}; keep to one kind, or hide a column with "
      "--ignore-columns",
      kNames[static_cast<size_t>(found)], kNames[static_cast<size_t>(before)]);
}

/// The work on one chunk of rows.
class ChunkEncoder {
 public:
  ChunkEncoder(const ConversationEncoder& encoder, const RecordSettings& settings)
      : encoder_(encoder), settings_(settings) {}

  void add(RowChunk& chunk, int64_t row) {
    const auto [kind, answers] =
        read_record_answers(chunk.json(row), settings_.columns, settings_.kind);
    if (tally_.rows == 0) {
      kind_ = kind;
      first_place_ = chunk.place(row).text();
    }
    if (kind != kind_) fail("{}", mixed_kinds(kind, kind_));
    const ChatRecord& record = answers[0];
    std::set<std::string> unwritten;
    std::vector<MarkedText> texts;
    int64_t length = 0;
    for (const ChatRecord& answer : answers) {
      texts.push_back(encode(answer, unwritten));
      length = std::max(length, std::ssize(texts.back().ids));
    }
    const bool is_document = record.text && kind == RecordKind::examples;
    if (record.text && !is_document)
      mask_prompt(record.text->substr(0, record.prompt_bytes), texts);
    const auto count_as = [&](FaultyRecords& faulty) {
      if (faulty.count++ == 0) faulty.first = chunk.place(row).text();
      faulty.longest = std::max(faulty.longest, length);
    };
    for (const std::string& key : record.unread) count_as(tally_.unread[key]);
    for (const std::string& key : unwritten) count_as(tally_.unwritten[key]);
    tally_.found_columns.insert(record.found_columns.begin(), record.found_columns.end());
    ++tally_.rows;
    if (length > settings_.max_tokens) {
      if (!is_document) return count_as(tally_.too_long);
      count_as(tally_.cut);
    }
    if (!std::ranges::all_of(texts, has_label)) return count_as(tally_.unanswered);
    if (record.text ? !is_document && record.prompt_bytes == 0
                    : std::ranges::none_of(record.conversation, asks_something)) {
      count_as(tally_.unasked);
    }
    for (size_t at = 0; at < texts.size(); ++at) {
      if (kind != RecordKind::examples) end_with_answer(texts[at]);
      tally_.kept_rows.push_back(row);
      texts_.push_back(std::move(texts[at]));
      verdicts_.push_back(answers[at].verdict);
    }
  }

  void move_to(RecordFiles& all) const {
    if (tally_.rows == 0) return;
    if (all.rows == 0) all.kept = EncodedRecords(kind_);
    if (kind_ != all.kept.kind()) fail("{}: {}", first_place_, mixed_kinds(kind_, all.kept.kind()));
    for (size_t at = 0; at < texts_.size(); ++at) {
      const auto& [ids, trained] = texts_[at];
      // The pieces of a long document overlap by one token, so that each token is a label once.
      for (int64_t begin = 0; begin + 1 < std::ssize(ids); begin += settings_.max_tokens - 1) {
        const int64_t end = std::min(begin + settings_.max_tokens, std::ssize(ids));
        all.kept.add(std::span(ids).subspan(begin, end - begin),
                     {trained.begin() + begin, trained.begin() + end}, verdicts_[at]);
        all.kept_rows.push_back(all.rows + tally_.kept_rows[at]);
      }
    }
    all.rows += tally_.rows;
    all.found_columns.insert(tally_.found_columns.begin(), tally_.found_columns.end());
    for (const auto kind : {&RecordFiles::too_long, &RecordFiles::unanswered, &RecordFiles::unasked,
                            &RecordFiles::cut}) {
      merge_into(all.*kind, tally_.*kind);
    }
    for (const auto& [key, records] : tally_.unread) merge_into(all.unread[key], records);
    for (const auto& [key, records] : tally_.unwritten) merge_into(all.unwritten[key], records);
  }

 private:
  MarkedText encode(const ChatRecord& record, std::set<std::string>& unwritten) const {
    if (record.text) return encode_document(*record.text);
    if (std::ranges::count(record.conversation, Role::assistant, &ChatTurn::role) == 0) return {};
    return encoder_.encode(record.conversation, record.variables, &unwritten);
  }

  /// Takes the tokens that the prompt shares with all texts out of the loss.
  void mask_prompt(const std::string& prompt, std::vector<MarkedText>& texts) const {
    std::vector<int32_t> ids = encode_document(prompt).ids;
    if (!ids.empty()) ids.pop_back();  // The end token.
    for (const MarkedText& text : texts)
      ids.erase(std::ranges::mismatch(ids, text.ids).in1, ids.end());
    for (MarkedText& text : texts) std::fill_n(text.trained.begin(), ids.size(), false);
  }

  /// As `preprocess --append-eod` does, but a text that ends with the end token gets no second one.
  MarkedText encode_document(const std::string& document) const {
    if (document.empty() || settings_.max_tokens < 2) return {};
    const Tokenizer& tokenizer = encoder_.tokenizer();
    const Framing framing = tokenizer.framing();
    MarkedText text;
    tokenizer.encode(document, text.ids);
    if (!std::ranges::equal(
            std::span(text.ids).first(std::min(framing.before.size(), text.ids.size())),
            framing.before)) {
      text.ids.insert(text.ids.begin(), framing.before.begin(), framing.before.end());
    }
    if (text.ids.empty() || text.ids.back() != tokenizer.eod()) text.ids.push_back(tokenizer.eod());
    text.trained.assign(text.ids.size(), true);
    return text;
  }

  const ConversationEncoder& encoder_;
  const RecordSettings& settings_;
  RecordFiles tally_;  ///< All but its `kept`.
  std::vector<MarkedText> texts_;
  std::vector<Verdict> verdicts_;
  RecordKind kind_ = RecordKind::examples;
  std::string first_place_;
};

}  // namespace

RecordFiles encode_record_files(const std::vector<Path>& files, const ConversationEncoder& encoder,
                                const RecordSettings& settings, const Log& log) {
  RecordFiles all;
  read_rows(files, {.threads = settings.threads}, log, [&](RowChunk& chunk) -> InOrder {
    auto encoded = std::make_shared<ChunkEncoder>(encoder, settings);
    chunk.for_each([&](int64_t row) { encoded->add(chunk, row); });
    return [&all, encoded] { encoded->move_to(all); };
  });
  return all;
}

PerPart<EncodedRecords> split_records(const RecordFiles& files, const PerPart<double>& shares) {
  const double total = std::accumulate(shares.begin(), shares.end(), 0.0);
  const std::vector<uint32_t> order = torch_permutation(files.rows, 0);
  std::vector<Part> parts(files.rows, shares[0] > 0   ? Part::train
                                      : shares[1] > 0 ? Part::valid
                                                      : Part::test);
  int64_t dealt = 0;
  for (const Part part : {Part::valid, Part::test}) {
    const double share = shares[static_cast<size_t>(part)];
    if (share == 0) continue;
    const int64_t count =
        std::max<int64_t>(std::llround(share / total * static_cast<double>(files.rows)), 1);
    for (const int64_t end = std::min(dealt + count, files.rows); dealt < end; ++dealt)
      parts[order[dealt]] = part;
  }
  const EncodedRecords none(files.kept.kind());
  PerPart<EncodedRecords> records{none, none, none};
  for (int64_t at = 0; at < files.kept.text_count(); ++at) {
    const MarkedText text = files.kept[at];
    records[static_cast<size_t>(parts[files.kept_rows[at]])].add(text.ids, text.trained,
                                                                 files.kept.verdict(at));
  }
  return records;
}

}  // namespace bevatron
