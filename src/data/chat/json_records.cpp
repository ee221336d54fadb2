#include "data/chat/json_records.h"

#include <algorithm>
#include <charconv>

#include "data/rows/json_faults.h"
#include "data/rows/row_file.h"

namespace bevatron::json_records {
namespace {

bool is_number(std::string_view word) {
  double value = 0;
  return word.find_first_not_of("0123456789+-.eE") == word.npos &&
         std::from_chars(word.begin(), word.end(), value).ptr == word.end();
}

/// Quotes numbers and truth values, so that an answer keeps its spelling: 1.50 is not 1.5. NaN is
/// how pandas writes an empty cell.
std::string with_scalars_quoted(std::string_view record) {
  std::string result;
  while (!record.empty()) {
    const std::string_view word = record.substr(0, first_lexeme_size(record));
    if (is_number(word) || word == "true" || word == "false" || word.ends_with("Infinity")) {
      result.append("\"").append(word).append("\"");
    } else {
      result += word == "NaN" ? "null" : word;
    }
    record.remove_prefix(word.size());
  }
  return result;
}

dom::object parse_record(dom::parser& parser, std::string_view text, std::string_view forms) {
  dom::element root;
  if (const auto error = parser.parse(with_scalars_quoted(text)).get(root)) {
    fail_parsing(text, error);
  }
  if (!root.is_object()) fail("{} is not an object; {}", excerpt(text), forms);
  return root.get_object().value_unsafe();
}

}  // namespace

bool equal_ignoring_case(std::string_view text, std::string_view lower) {
  return std::ranges::equal(text, lower, {}, [](char letter) {
    return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  });
}

std::optional<Member> find(dom::object object, std::initializer_list<std::string_view> names) {
  std::optional<Member> found;
  for (const std::string_view name : names) {
    for (const auto field : object) {
      if (equal_ignoring_case(field.key, name)) found = {field.key, field.value};
    }
    if (found && !found->value.is_null()) break;
  }
  return found;
}

std::string keys_of(dom::object object) {
  std::string keys;
  for (const auto field : object) {
    if (keys.size() < 200) keys += (keys.empty() ? "" : ", ") + excerpt(field.key);
  }
  return keys.empty() ? "no keys" : keys;
}

Member required(dom::object object, std::initializer_list<std::string_view> names) {
  if (const auto member = find(object, names)) return *member;
  fail("there is no '{}' beside {}; add it", *names.begin(), keys_of(object));
}

std::string text_of(const std::optional<Member>& member) {
  if (!member || member->value.is_null()) return {};
  if (member->value.is_string()) return std::string(member->value.get_string().value_unsafe());
  std::string text;
  dom::array parts;
  bool is_text = member->value.get(parts) == simdjson::SUCCESS;
  if (is_text) {
    for (const dom::element part : parts) {
      std::string_view piece;
      is_text = is_text && part["text"].get(piece) == simdjson::SUCCESS;
      text += piece;
    }
  }
  if (!is_text) fail("'{}' is not text; write it as one string", member->key);
  return text;
}

dom::array list_of(const Member& member, std::string_view items) {
  if (!member.value.is_array()) fail("'{}' must be a list of {}", member.key, items);
  return member.value.get_array().value_unsafe();
}

void read(const Path& file, std::string_view forms,
          const std::function<void(dom::object, const RecordPlace&)>& take) {
  const RowOptions options;
  const std::unique_ptr<RowFile> reader = open_rows(file, options);
  dom::parser parser;
  RecordPlace place;
  while (const std::unique_ptr<RowChunk> chunk = reader->next()) {
    if (chunk->form() == RowForm::text) {
      fail("{} is neither a JSON array nor JSON Lines; save it as one of them, where {}",
           file.string(), forms);
    }
    for (int64_t row = 0; row < chunk->size(); ++row) {
      place = {place.number + 1, chunk->place(row).line};
      try {
        take(parse_record(parser, chunk->json(row), forms), place);
      } catch (const Error& error) {
        fail("{}, {}: {}", file.string(), place.text(), error.what());
      }
    }
  }
}

}  // namespace bevatron::json_records
