#include "data/chat/record_files.h"

#include <algorithm>
#include <cmath>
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

/// The work on one chunk of rows.
class ChunkEncoder {
 public:
  ChunkEncoder(const ConversationEncoder& encoder, const RecordSettings& settings)
      : encoder_(encoder), settings_(settings) {}

  void add(RowChunk& chunk, int64_t row) {
    const ChatRecord record = read_record(chunk.json(row), settings_.columns);
    std::set<std::string> unwritten;
    MarkedText text;
    if (record.text) {
      text = encode_document(*record.text);
    } else if (std::ranges::count(record.conversation, Role::assistant, &ChatTurn::role) > 0) {
      text = encoder_.encode(record.conversation, record.variables, &unwritten);
    }
    const auto count_as = [&](FaultyRecords& faulty) {
      if (faulty.count++ == 0) faulty.first = chunk.place(row).text();
      faulty.longest = std::max(faulty.longest, std::ssize(text.ids));
    };
    for (const std::string& key : record.unread) count_as(tally_.unread[key]);
    for (const std::string& key : unwritten) count_as(tally_.unwritten[key]);
    tally_.found_columns.insert(record.found_columns.begin(), record.found_columns.end());
    ++tally_.rows;
    if (std::ssize(text.ids) > settings_.max_tokens) {
      if (!record.text) return count_as(tally_.too_long);
      count_as(tally_.cut);
    }
    if (!has_label(text)) return count_as(tally_.unanswered);
    if (!record.text && std::ranges::none_of(record.conversation, asks_something))
      count_as(tally_.unasked);
    tally_.kept_rows.push_back(row);
    texts_.push_back(std::move(text));
  }

  void move_to(RecordFiles& all) const {
    for (size_t at = 0; at < texts_.size(); ++at) {
      const auto& [ids, trained] = texts_[at];
      // The pieces of a long document overlap by one token, so that each token is a label once.
      for (int64_t begin = 0; begin + 1 < std::ssize(ids); begin += settings_.max_tokens - 1) {
        const int64_t end = std::min(begin + settings_.max_tokens, std::ssize(ids));
        all.kept.add(std::span(ids).subspan(begin, end - begin),
                     {trained.begin() + begin, trained.begin() + end});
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
  PerPart<EncodedRecords> records;
  for (int64_t record = 0; record < files.kept.size(); ++record) {
    const MarkedText text = files.kept[record];
    records[static_cast<size_t>(parts[files.kept_rows[record]])].add(text.ids, text.trained);
  }
  return records;
}

}  // namespace bevatron
