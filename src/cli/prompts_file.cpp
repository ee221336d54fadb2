#include "cli/prompts_file.h"

#include <nlohmann/json.hpp>

#include <fmt/ranges.h>

#include <charconv>
#include <cmath>
#include <deque>
#include <set>

#include "base/json.h"
#include "base/numbers.h"
#include "base/standard_output.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "data/chat/message_reader.h"
#include "data/rows/inputs.h"
#include "data/rows/reader.h"

namespace bevatron {
namespace {

struct PromptRecord {
  std::optional<Field> id;
  TokenRequest request;
  /// Kept only if it has images, whose tiles are made again when their turn comes.
  std::optional<TextRequest> with_images;
};

/// Leaves `value` as it is if the record has none. A table's cell may hold a number as text.
template <class Number>
void take_number(Field& record, std::initializer_list<std::string_view> names, Number& value) {
  const Field field = record.take(names);
  if (!field.has_value()) return;
  std::string_view text = field.text;
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  text = text.substr(0, text.find_last_not_of(' ') + 1);
  // Tables with gaps write whole numbers as 12.0.
  if (std::is_integral_v<Number> && text.ends_with(".0")) text.remove_suffix(2);
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error == std::errc() && end == text.data() + text.size()) return;
  fail("{} is {}, but must be {}", field.key, excerpt(field.text),
       std::is_integral_v<Number> ? "a whole number, 0 or more" : "a number such as 0.5");
}

void take_turns(Field& record, const Engine& engine, TextRequest& request,
                std::set<std::string>& unread) {
  Conversation& turns = request.conversation;
  if (const Field system = record.take({"system"}); system.has_value()) {
    if (turns.front().role != Role::system) turns.insert(turns.begin(), {Role::system});
    turns.front().content = system.as_text();
  }
  if (const Field input = record.take({"input"}); input.has_value())
    turns.back().input = input.as_text();
  if (Field tools = record.take({"tools"}); tools.has_value()) {
    request.variables.push_back(std::move(tools).unpacked());
    request.variables.back().key = "tools";
  }
  const std::string keys = record.keys();
  const bool names_prompt = record.find({"prompt", "instruction", "text"}) != nullptr;
  Field prompt = record.take({"prompt", "instruction", "text"});
  Field messages = record.take({"messages", "conversations"});
  if (messages.has_value() && prompt.has_value())
    fail("it has both {} and {}; keep one", prompt.key, messages.key);
  if (prompt.is_list() && holds_messages(prompt)) std::swap(prompt, messages);
  const bool is_plain = !messages.has_value() && turns.size() == 1 && turns.back().input.empty() &&
                        request.variables.empty();
  if (!is_plain && !engine.config().converses()) {
    fail(
        "messages, system, input and tools need a chat format, and the model has none; name one "
        "with --sft-template");
  }
  if (!messages.has_value()) {
    if (!names_prompt) fail(R"(it has neither "prompt" nor "messages"; its keys are {})", keys);
    turns.back().content = prompt.as_text();
    return;
  }
  if (!turns.back().input.empty()) fail("an input goes with a prompt, not with messages");
  Conversation given;
  read_messages(std::move(messages), given, unread);
  if (given.empty() || given.back().role == Role::assistant || given.back().role == Role::system)
    fail("its messages must end with a turn of the user's or a tool's, to be answered");
  turns.resize(given.front().role == Role::system ? 0 : turns.size() - 1);
  turns.insert(turns.end(), given.begin(), given.end());
}

void take_images(Field& record, const Engine& engine, const Path& folder, TextRequest& request) {
  Field images = record.take({"images", "image"});
  if (!images.has_value()) return;
  if (!engine.config().image_format)
    fail("it has {}, but the model has no vision tower", images.key);
  request.images.clear();
  for (const Field& image : images.is_list() ? images.items : std::vector{images})
    request.images.push_back(folder / image.as_text());
}

PromptRecord read_prompt_record(std::string_view json, const Path& folder, TextRequest request,
                                const Engine& engine, std::set<std::string>& unread) {
  Field record = parse_field(json);
  if (!record.is_object()) fail(R"(it is no JSON object; write {{"prompt": "..."}})");
  PromptRecord result;
  if (Field id = record.take({"id"}); id.has_value()) result.id = std::move(id);
  if (result.id && !result.id->items.empty()) fail("its id must be a string or a number");
  take_turns(record, engine, request, unread);
  take_images(record, engine, folder, request);
  take_number(record, {"max_tokens", "tokens"}, request.max_tokens);
  take_number(record, {"temperature"}, request.sampling.temperature);
  take_number(record, {"top_k"}, request.sampling.top_k);
  take_number(record, {"top_p"}, request.sampling.top_p);
  take_number(record, {"seed"}, request.seed);
  for (const Field& other : record.items) {
    if (other.has_value()) unread.insert(other.key);
  }
  result.request = engine.encode(request);
  if (const auto what = engine.left_out(request, result.request))
    fail("the chat format has no place for {}; remove that, or give another --sft-template", *what);
  engine.batcher().check(result.request, "its prompt");
  if (!request.images.empty()) {
    result.request = {};
    result.with_images = std::move(request);
  }
  return result;
}

std::deque<PromptRecord> read_prompt_records(const std::string& file, const TextRequest& defaults,
                                             const Engine& engine, const Log& log) {
  std::deque<PromptRecord> records;
  std::set<std::string> unread;
  read_rows(expand_inputs({file}, Part::test, log), {.text_unit = TextUnit::line}, log,
            [&](RowChunk& chunk) -> InOrder {
              auto read = std::make_shared<std::vector<PromptRecord>>();
              std::set<std::string> keys;
              chunk.for_each([&](int64_t row) {
                read->push_back(read_prompt_record(
                    chunk.json(row), chunk.place(row).file.parent_path(), defaults, engine, keys));
              });
              return [&records, &unread, read, keys] {
                std::ranges::move(*read, std::back_inserter(records));
                unread.insert(keys.begin(), keys.end());
              };
            });
  if (records.empty()) fail("--prompts-file {} has no prompts", file);
  if (!unread.empty())
    log.warn("--prompts-file {}: these keys have no effect: {}", file, fmt::join(unread, ", "));
  return records;
}

std::string line_for(const std::optional<Field>& id, const Reply& reply) {
  std::string finish = reply.finish == Finish::stop ? "stop" : "length";
  if (reply.finish == Finish::context) finish = "context";
  const std::string rest =
      json_text({{"text", reply.text}, {"token_ids", reply.ids}, {"finish", finish}});
  if (!id) return rest + '\n';
  return fmt::format("{{\"id\": {}, {}\n",
                     id->kind == Field::Kind::string ? json_quoted(id->text) : id->text,
                     rest.substr(1));
}

}  // namespace

void answer_prompts_file(const std::string& file, const TextRequest& defaults, Engine& engine,
                         const std::function<void()>& load, const Log& log) {
  std::deque<PromptRecord> records = read_prompt_records(file, defaults, engine, log);
  load();
  const Stopwatch stopwatch;
  size_t started = 0;
  size_t answered = 0;
  int64_t tokens = 0;
  int64_t overfull = 0;
  engine.generate_all(
      [&]() -> std::optional<TokenRequest> {
        if (started == records.size()) return std::nullopt;
        PromptRecord& record = records[started++];
        return record.with_images ? engine.encode(*record.with_images) : std::move(record.request);
      },
      [&](const Reply& reply) {
        tokens += std::ssize(reply.ids);
        overfull += reply.filled_context ? 1 : 0;
        print_result(line_for(records[answered++].id, reply));
      });
  const double seconds = stopwatch.seconds();
  if (overfull > 0) {
    log.warn("{} of the texts {}, because the model sees only {} tokens", format_count(overfull),
             engine.config().converses() ? "ended early" : "went on without their start",
             engine.batcher().context());
  }
  log.info("generated {} tokens in {:.3f} s, for {} prompts", tokens, seconds,
           format_count(std::ssize(records)));
}

}  // namespace bevatron
