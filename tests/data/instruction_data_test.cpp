#include "data/sources/record_source.h"

#include "data/chat/record_files.h"
#include "data/microbatch.h"
#include "data/order/shuffle.h"
#include "data/rows/reader.h"
#include "support/files.h"
#include "support/messages.h"

namespace bevatron::test {
namespace {

std::string spelled(const Field& field) {
  std::string text = field.text;
  for (const Field& item : field.items) {
    text += (text.empty() ? "" : ",") + (field.is_object() ? item.key + "=" : "") + spelled(item);
  }
  return field.items.empty() ? text : "(" + text + ")";
}

/// Each turn as a letter for its role (in capitals if untrained), its content, its input and its
/// other keys; then the variables, and the unread keys after question marks.
std::string described(const ChatRecord& record) {
  std::string text = record.text.value_or("");
  for (const ChatTurn& turn : record.conversation) {
    const bool context = turn.role == Role::assistant && !turn.trained;
    text += context ? 'A' : "suat"[static_cast<int>(turn.role)];
    text += ":" + turn.content + (turn.input.empty() ? " " : "+" + turn.input + " ");
    for (const Field& other : turn.others) text += other.key + "=" + spelled(other) + " ";
  }
  for (const Field& variable : record.variables)
    text += variable.key + "=" + spelled(variable) + " ";
  for (const std::string& key : record.unread) text += "?" + key + " ";
  return text + "|";
}

std::string read(std::string_view contents, const Path& name = "records.json",
                 const ColumnChoice& columns = {}) {
  std::string text;
  const TempFolder folder;
  read_rows({folder.write(name, contents)}, {.threads = 1}, Log(), [&](RowChunk& chunk) {
    chunk.for_each([&](int64_t row) { text += described(read_record(chunk.json(row), columns)); });
    return InOrder();
  });
  return text;
}

TEST(Records, EveryFormBecomesAConversation) {
  EXPECT_EQ(read(R"({"instruction": "i", "input": "x", "output": "o"})"), "u:i+x a:o |");
  EXPECT_EQ(read(R"({"Instruction": "i", "input": null, "content": "o"})"), "u:i a:o |");
  EXPECT_EQ(read(R"({"instruction": "i", "context": "x", "response": "o"})"), "u:i+x a:o |");
  EXPECT_EQ(read(R"({"system": "S", "history": [["p", "q"]], "instruction": "i", "output": "o"})"),
            "s:S u:p a:q u:i a:o |");
  EXPECT_EQ(read(R"({"instruction": null, "messages": null, "prompt": "p", "completion": "c"})"),
            "u:p a:c |");
  EXPECT_EQ(read(R"({"prompt": [{"role": "assistant", "content": "p"}], )"
                 R"("completion": [{"role": "assistant", "content": "c"}]})"),
            "A:p a:c |");
  EXPECT_EQ(read(R"({"messages": [{"role": "user", "content": [{"text": "p"}, {"text": "q"}]}, )"
                 R"({"role": "assistant", "content": "o", "weight": 0}]})"),
            "u:pq A:o |");
  EXPECT_EQ(read(R"({"conversations": [{"from": "system", "value": "S"}, )"
                 R"({"from": "human", "value": "p"}, {"from": "gpt", "value": "o"}]})"),
            "s:S u:p a:o |");
}

TEST(Records, OtherTrainersMarksSayWhatIsLearned) {
  const auto answer_with = [](std::string_view mark) {
    return read(
        fmt::format(R"({{"messages": [{{"role": "assistant", "content": "o", {}}}]}})", mark));
  };
  for (const char* mark :
       {R"("train": false)", R"("training": false)", R"("loss": false)", R"("loss_weight": 0.0)",
        R"("masked": true)", R"("step_loss_mask": 0)", R"("trainable": false)"}) {
    EXPECT_EQ(answer_with(mark), "A:o |") << mark;
  }
  for (const char* mark : {R"("train": true)", R"("masked": false)", R"("loss": null)"}) {
    EXPECT_EQ(answer_with(mark), "a:o |") << mark;
  }
}

TEST(Records, CallsTakeOpenAisForm) {
  const std::string call =
      "tool_calls=((id=call00001,type=function,function=(name=f,arguments=(x=1)))) ";
  const std::string exchange =
      "u:p a: reasoning_content=r " + call + "t:7 tool_call_id=call00001 name=f ";
  const std::string tools = "tools=((type=function,function=(name=f))) |";
  EXPECT_EQ(
      read(
          R"({"tools": "[{\"name\": \"f\"}]", "conversations": [{"from": "human", "value": "p"}, )"
          R"({"from": "function_call", "value": "<think>\nr\n</think>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}"}, )"
          R"({"from": "observation", "value": "7"}]})"),
      exchange + tools);
  EXPECT_EQ(
      read(R"({"functions": [{"name": "f"}], "messages": [{"role": "user", "content": "p"}, )"
           R"({"role": "assistant", "content": [{"type": "reasoning", "value": "r"}, )"
           R"({"type": "tool_call", "value": "{\"name\": \"f\", \"arguments\": {\"x\": 1}}"}]}, )"
           R"({"role": "function", "content": [{"type": "text", "value": "7"}]}]})"),
      exchange + tools);
}

TEST(Records, ColumnsAreChosenAndTheRestNamed) {
  EXPECT_EQ(read(R"({"question": "q", "answer": "a", "system_prompt": "S", "id": 7, "tag": null})"),
            "s:S u:q a:a ?id |");
  EXPECT_EQ(read(R"({"text": "t", "url": "u"})"), "t?url |");
  EXPECT_EQ(read(R"({"de": "p", "en": "c", "completion": "x", "messages": [1], "id": 1})", "r.json",
                 {{{"prompt", "de"}, {"completion", "en"}}, {"id"}}),
            "u:p a:c ?completion ?messages |");
  EXPECT_EQ(read(R"({"prompt": "p", "rejected": "r", "chosen": [{"role": "user", "content": "p"}, )"
                 R"({"role": "assistant", "content": "c"}]})",
                 "r.json", {{{"completion", "chosen"}}, {"rejected"}}),
            "u:p a:c |");
}

TEST(Records, TheBetterAnswersOfPreferencesCanBeLearned) {
  const ColumnChoice better{{{"completion", "chosen"}}, {"rejected", "train"}};
  EXPECT_EQ(
      read(R"({"conversations": [{"from": "human", "value": "p", "train": true}], )"
           R"("chosen": {"from": "gpt", "value": "c"}, "rejected": {"from": "gpt", "value": "r"}})",
           "r.json", better),
      "u:p a:c |");
  EXPECT_EQ(
      read(
          R"({"chosen": [{"from": "human", "value": "p"}, {"from": "gpt", "value": "c"}], "rejected": [1]})",
          "r.json", better),
      "u:p a:c |");
}

TEST(Records, PartsKeepTheirMeaningOutsideMessages) {
  EXPECT_EQ(
      read(
          R"({"prompt": "p", "completion": [{"type": "reasoning", "value": "r"}, {"type": "text", "value": "c"}]})"),
      "u:p a:c reasoning_content=r |");
  EXPECT_EQ(
      read(R"({"messages": [{"role": "tool", "content": [{"type": "celsius", "value": 21}]}]})"),
      "t: content=((type=celsius,value=21)) |");
}

TEST(Records, NumbersKeepTheirSpelling) {
  for (const std::string number : {"42", "1.50", "-3e2", "123456789012345678901234567", "true"}) {
    EXPECT_EQ(read(R"({"instruction": "1, 2", "input": NaN, "output": )" + number + "}"),
              "u:1, 2 a:" + number + " |");
  }
}

TEST(Records, AreReadHoweverTheFileWasSaved) {
  const std::string one = R"({"prompt": "p", "completion": "c"})";
  const std::string lines = one + "\n" + one;
  std::string utf16 = "\xFF\xFE";
  for (const char letter : lines) utf16 += {letter, '\0'};
  for (const std::string& contents :
       {lines, utf16, fmt::format("[{0},{0}]", one), fmt::format("\n[\n {0},\n\n {0},\n]\n", one),
        fmt::format("\xEF\xBB\xBF{0}\r\n\r\n  \r\n{0}\r\n", one)}) {
    for (const char* name : {"a.json", "a.jsonl", "a.txt"}) {
      EXPECT_EQ(read(contents, name), "u:p a:c |u:p a:c |") << name << ": " << contents;
    }
  }
}

TEST(Records, AMalformedOneIsNamedByFileAndPosition) {
  for (const auto& [record, complaint] : std::initializer_list<std::pair<const char*, const char*>>{
           {R"({"prompt": "p" "completion": "c"})", "not valid JSON"},
           {"7", "not an object"},
           {R"({"prompt": "p", "completion": nul})", "not valid JSON"},
           {R"({"body": "t"})", "it has 'body', but"},
           {R"({"instruction": "i", "reply": "o"})", "no 'output' beside 'instruction', 'reply'"},
           {R"({"prompt": "p", "chosen": "c", "rejected": "r"})", "preference record"},
           {R"({"prompt": "p", "completion": "c", "label": false})", "preference record"},
           {R"({"prompt": "p", "completion": "c", "text": "t", "label": 0.0})",
            "preference record"},
           {R"({"prompt": [{"type": "image_url", "value": "u"}], "completion": "c"})", "not text"},
           {R"({"system": [{"type": "audio", "value": "u"}], "messages": []})", "not text"},
           {R"({"messages": [], "kto_tag": true})", "preference record"},
           {R"({"messages": [], "images": ["a.png"]})", "'images'"},
           {R"({"messages": [{"role": "user", "content": "", "train": true}]})",
            "only an assistant's"},
           {R"({"messages": [{"role": "gpt", "content": "", "train_detail": [1]}]})",
            "'train_detail'"},
           {R"({"instruction": "i", "output": {"a": 1}})", "'output' is not text"},
           {R"({"instruction": "i", "output": "o", "history": [["p"]]})", "pairs"},
           {R"({"messages": "hello"})", "list of messages"},
           {R"({"messages": [{"role": "judge", "content": ""}]})", "message 1 of 'messages'"},
           {R"({"messages": [{"role": "user", "content": [{"type": "image"}]}]})", "not text"},
           {R"({"messages": [{"role": "assistant", "tool_calls": 1}]})", "'tool_calls'"},
           {R"({"messages": [{"role": "gpt", "content": "", "weight": 0.5}]})", "0 or 1"}}) {
    const std::string text =
        R"({"prompt": "p", "completion": "c"})" + fmt::format("\n\n{}", record);
    EXPECT_TRUE(mentions(error_of([&] { read(text); }), {"records.json, line 3", complaint}));
  }
  EXPECT_TRUE(mentions(error_of([] { read("\n{\"prompt\": \"\xE9\"}"); }),
                       {"records.json, line 2", "not UTF-8"}));
  EXPECT_TRUE(mentions(error_of([] { read(R"([{"prompt": "p")"); }), {"line 1", "cut short"}));
}

TEST(Records, LongAndEmptyOnesAreCountedAndTheRestShifted) {
  const TempFolder folder;
  const Path file = folder.write("r.jsonl", R"({"prompt": "ab", "completion": "c"}
    {"prompt": "ab", "completion": "cd"}
    {"prompt": "a", "completion": null}
    {"prompt": "a", "completion": " "}
    {"messages": []})");
  const auto bytes = make_tokenizer({});
  const RecordFiles files = encode_record_files({file, file}, {{}, *bytes}, {4});
  EXPECT_EQ(files.kept.size(), 2);
  EXPECT_EQ(files.too_long.count, 2);
  EXPECT_EQ(files.too_long.longest, 5);
  EXPECT_EQ(files.unanswered.count, 6);
  EXPECT_TRUE(mentions(files.unanswered.first, {"r.jsonl, line 3"}));
  const Sample sample = files.kept.sample(1);
  EXPECT_EQ(sample.tokens, (std::vector<int32_t>{'a', 'b', 'c'}));
  EXPECT_EQ(sample.labels, (std::vector<int32_t>{'b', 'c', 256}));
  EXPECT_EQ(sample.positions, (std::vector<int32_t>{0, 1, 2}));
  EXPECT_EQ(sample.loss_mask, (std::vector<float>{0, 1, 1}));
}

TEST(Records, ALongTextIsCutSoThatEachTokenIsLearnedOnce) {
  const TempFolder folder;
  const auto bytes = make_tokenizer({});
  const RecordFiles files =
      encode_record_files({folder.write("r.jsonl", R"({"text": "abcdefg"})")}, {{}, *bytes}, {4});
  std::vector<int32_t> labels;
  for (int64_t record = 0; record < files.kept.size(); ++record) {
    std::ranges::copy(files.kept.sample(record).labels, std::back_inserter(labels));
  }
  EXPECT_EQ(labels, (std::vector<int32_t>{'b', 'c', 'd', 'e', 'f', 'g', 256}));
  EXPECT_EQ(files.kept.longest(), 4);
  EXPECT_EQ(files.kept.trained_count(), 7);
}

TEST(Records, ASplitKeepsEachRowInOnePartWhateverIsDropped) {
  std::string lines;
  for (int row = 0; row < 100; ++row) {
    lines += fmt::format(R"({{"prompt": "{:02}", "completion": "{}"}})", row,
                         row % 2 == 0 ? "a" : "long") +
             '\n';
  }
  const TempFolder folder;
  const auto bytes = make_tokenizer({});
  const auto rows_of = [&](int64_t max_tokens, Part part) {
    const auto files =
        encode_record_files({folder.write("r.jsonl", lines)}, {{}, *bytes}, {max_tokens});
    const EncodedRecords records = split_records(files, {85, 10, 5})[static_cast<size_t>(part)];
    std::set<std::string> rows;
    for (int64_t at = 0; at < records.size(); ++at)
      rows.insert(bytes->decode(records[at].ids).substr(0, 2));
    return rows;
  };
  std::set<std::string> all;
  for (const Part part : kParts) {
    std::set<std::string> rows = rows_of(9, part);
    EXPECT_EQ(rows.size(), (PerPart<size_t>{85, 10, 5}[static_cast<size_t>(part)]));
    EXPECT_TRUE(std::ranges::includes(rows, rows_of(4, part)));
    all.merge(rows);
  }
  EXPECT_EQ(all.size(), 100);
}

/// Seven records, each of which begins with its number.
InstructionData seven_records(int64_t global_batch, bool keep_last) {
  const auto records = std::make_shared<EncodedRecords>();
  for (int32_t number = 0; number < 7; ++number) records->add(std::array{number, 9}, {false, true});
  return {.parts = {records, records},
          .layout = {.records = 7, .global_batch = global_batch, .keep_last = keep_last}};
}

/// The first token of each sample, or -1 for an empty one.
std::vector<int64_t> numbers(const BatchSource& source, int64_t first, int64_t count) {
  std::vector<int64_t> found;
  for (int64_t number = first; number < first + count; ++number) {
    const Sample sample = source.sample(number);
    found.push_back(sample.tokens.empty() ? -1 : sample.tokens[0]);
  }
  return found;
}

TEST(Epochs, RanksTakeTurnsInAShuffleThatIsExtendedByItsHead) {
  const auto sources = record_source(seven_records(6, true))
                           ->open({.seed = 5, .order = {.micro_batch = 3, .dp_size = 2}}, {}, {});
  for (const auto& [part, epoch, seed] : {std::array{0, 0, 5}, {0, 2, 7}, {1, 0, 0}, {1, 2, 0}}) {
    const std::vector<uint32_t> p = torch_permutation(7, seed);
    EXPECT_EQ(
        numbers(*sources[part], 12 * epoch, 12),
        (std::vector<int64_t>{p[0], p[2], p[4], p[1], p[3], p[5], p[6], -1, -1, p[0], -1, -1}));
  }
  EXPECT_EQ(sources[2], nullptr);
}

TEST(Epochs, WithoutKeepLastTheShortBatchIsLeftOut) {
  const auto sources = record_source(seven_records(3, false))->open({.seed = 5}, {}, {});
  const std::vector<uint32_t> next = torch_permutation(7, 6);
  EXPECT_EQ(numbers(*sources[0], 6, 6), std::vector<int64_t>(next.begin(), next.end() - 1));
}

TEST(Epochs, AMicrobatchOfUnusedPlacesIsOnlyFilling) {
  const WholePart whole = record_source(seven_records(1, true))->open_whole({}, Part::valid, {});
  const std::vector<Microbatch> batch = load_microbatches(
      *whole.source, {.first_sample = 6, .global_batch = 4, .micro_batch = 2, .token_multiple = 2});
  EXPECT_EQ(batch[0].tokens, (std::vector<int32_t>{6, 0}));
  EXPECT_EQ(batch[0].real_tokens, 1);
  EXPECT_EQ(batch[1].samples, 0);
  EXPECT_EQ(batch[1].loss_mask, (std::vector<float>{0, 0}));
}

}  // namespace
}  // namespace bevatron::test
