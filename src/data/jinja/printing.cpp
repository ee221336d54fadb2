#include "data/jinja/printing.h"

#include <unicode/uchar.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/text.h"
#include "data/jinja/operators.h"
#include "data/tokenizers/spelling.h"

namespace bevatron::jinja {
namespace {

std::string float_text(double number) {
  if (std::isnan(number)) return "nan";
  const std::string text = fmt::format("{}", number);
  return text.find_first_of(".en") == text.npos ? text + ".0" : text;
}

/// Appends `text` in quotes, with `escape(code point)` in place of each character for which that
/// is not empty.
void append_quoted(Run& run, const Text& text, char quote, const auto& escape, Text& out) {
  run.spend(text.bytes.size() / 4);
  std::string inner;
  for (std::string_view rest = text.bytes; !rest.empty();) {
    const auto [code_point, size] = first_character(rest);
    if (code_point == quote || code_point == '\\') inner += '\\';
    const std::string escaped = code_point >= ' ' && code_point <= '~' ? "" : escape(code_point);
    inner += escaped.empty() ? rest.substr(0, size) : escaped;
    rest.remove_prefix(size);
  }
  out.bytes += quote;
  run.append(out, text.rewritten(std::move(inner)));
  out.bytes += quote;
}

std::string python_escape(int32_t code_point) {
  if (code_point == '\n') return "\\n";
  if (code_point == '\r') return "\\r";
  if (code_point == '\t') return "\\t";
  if (code_point < 0 || (U_GET_GC_MASK(code_point) & (U_GC_C_MASK | U_GC_Z_MASK)) == 0) return "";
  if (code_point < 0x100) return fmt::format("\\x{:02x}", code_point);
  if (code_point < 0x10000) return fmt::format("\\u{:04x}", code_point);
  return fmt::format("\\U{:08x}", code_point);
}

std::string json_escape(int32_t code_point, bool ascii_only) {
  if (code_point >= '\b' && code_point <= '\r' && code_point != '\v') {
    return {'\\', "btn fr"[code_point - '\b']};
  }
  if (code_point < 0 || (code_point >= ' ' && !ascii_only)) return "";
  if (code_point < 0x10000) return fmt::format("\\u{:04x}", code_point);
  return fmt::format("\\u{:04x}\\u{:04x}", +U16_LEAD(code_point), +U16_TRAIL(code_point));
}

void append_repr(Run& run, const Value& value, Text& out) {
  run.spend(2);
  if (const Text* text = value.as_text()) {
    const auto has = [&](char letter) { return text->bytes.find(letter) != std::string::npos; };
    if (text->is_markup) out.bytes += "Markup(";
    append_quoted(run, *text, has('\'') && !has('"') ? '"' : '\'', python_escape, out);
    if (text->is_markup) out.bytes += ')';
  } else if (const List* list = value.as_list(); list != nullptr && list->kind <= ListKind::tuple) {
    const bool is_tuple = list->kind == ListKind::tuple;
    out.bytes += is_tuple ? '(' : '[';
    for (const Value& item : list->items) {
      if (&item != list->items.data()) out.bytes += ", ";
      append_repr(run, item, out);
    }
    out.bytes += !is_tuple ? "]" : list->items.size() == 1 ? ",)" : ")";
  } else if (const Dict* dict = value.as_dict()) {
    out.bytes += '{';
    for (const auto& entry : dict->entries) {
      if (&entry != dict->entries.data()) out.bytes += ", ";
      append_repr(run, entry.first, out);
      out.bytes += ": ";
      append_repr(run, entry.second, out);
    }
    out.bytes += '}';
  } else if (const bool* truth = value.as_bool()) {
    out.bytes += *truth ? "True" : "False";
  } else if (const auto number = value.as_integer()) {
    out.bytes += std::to_string(*number);
  } else if (const double* real = value.as_float()) {
    out.bytes += float_text(*real);
  } else if (value.is_none() || value.is_undefined()) {
    out.bytes += value.is_none() ? "None" : "Undefined";
  } else {
    refuse("the printing of " + value.described());
  }
}

class JsonDump {
 public:
  JsonDump(Run& run, const JsonStyle& style, Text& out) : run_(run), style_(style), out_(out) {}

  void add(const Value& value, size_t depth) {
    if (const Text* text = value.as_text()) return add_string(*text);
    if (const Dict* dict = value.as_dict()) return add_dict(dict->entries, depth);
    const List* list = value.as_list();
    if (list == nullptr || list->kind > ListKind::tuple) return write(scalar(value));
    write("[");
    for (const Value& item : list->items) {
      begin_item(&item == list->items.data(), depth + 1);
      add(item, depth + 1);
    }
    if (!list->items.empty()) begin_item(true, depth);
    write("]");
  }

 private:
  static std::string scalar(const Value& value) {
    if (value.is_none()) return "null";
    if (const bool* truth = value.as_bool()) return *truth ? "true" : "false";
    if (const auto number = value.as_integer()) return std::to_string(*number);
    const double* real = value.as_float();
    if (real == nullptr) fail("JSON has no form for {}", value.described());
    if (std::isfinite(*real)) return float_text(*real);
    return std::isnan(*real) ? "NaN" : *real > 0 ? "Infinity" : "-Infinity";
  }

  void add_string(const Text& text) {
    const auto escape = [&](int32_t code_point) {
      return json_escape(code_point, style_.ascii_only);
    };
    append_quoted(run_, text, '"', escape, out_);
  }

  void add_dict(Entries entries, size_t depth) {
    run_.spend(2 * entries.size());
    if (style_.sorted) {
      std::ranges::stable_sort(
          entries, [&](const auto& a, const auto& b) { return is_less(run_, a.first, b.first); });
    }
    write("{");
    for (const auto& entry : entries) {
      begin_item(&entry == entries.data(), depth + 1);
      const Text* key = entry.first.as_text();
      key != nullptr ? add_string(*key) : add_string({scalar(entry.first)});
      write(style_.after_key);
      add(entry.second, depth + 1);
    }
    if (!entries.empty()) begin_item(true, depth);
    write("}");
  }

  void begin_item(bool is_first, size_t depth) {
    if (!is_first) write(style_.between_items);
    if (!style_.indent) return;
    write("\n");
    for (; depth > 0; --depth) write(*style_.indent);
  }

  void write(std::string_view bytes) {
    run_.spend_bytes(bytes.size());
    out_.bytes += bytes;
  }

  Run& run_;
  const JsonStyle& style_;
  Text& out_;
};

/// `field` is what follows the percent sign, such as "s" or ".2f".
void append_field(Run& run, std::string_view field, const Value& value, Text& out) {
  if (field == "s") return print(run, value, out);
  if (field == "r") return append_repr(run, value, out);
  const char type = field.back();
  int digits = type == 'f' ? 6 : 0;
  const bool has_digits = field.size() == 3 && field[0] == (type == 'f' ? '.' : '0') &&
                          std::from_chars(&field[1], &field[2], digits).ec == std::errc();
  if ((type != 'f' && type != 'd' && type != 'i') || (field.size() > 1 && !has_digits)) {
    refuse("the format " + excerpt(fmt::format("%{}", field)));
  }
  const std::optional<double> number = value.as_number();
  if (!number) fail("%{} takes a number, not {}", field, value.described());
  run.spend(16);
  if (type == 'f') {
    out.bytes += fmt::format("{:.{}f}", *number, digits);
  } else if (value.as_integer()) {
    out.bytes += fmt::format("{:0{}}", *value.as_integer(), digits);
  } else {
    out.bytes += fmt::format("{:0{}.0f}", std::trunc(*number) + 0.0, digits);
  }
}

}  // namespace

void print(Run& run, const Value& value, Text& out) {
  if (const Text* text = value.as_text()) return run.append(out, *text);
  if (!value.is_undefined()) append_repr(run, value, out);
}

Text printed(Run& run, const Value& value) {
  Text text{.is_markup = value.as_text() != nullptr && value.as_text()->is_markup};
  print(run, value, text);
  return text;
}

Text dumped(Run& run, const Value& value, const JsonStyle& style) {
  Text text;
  JsonDump(run, style, text).add(value, 0);
  return text;
}

Text percent_format(Run& run, const Text& pattern, const Value& values) {
  const List* tuple = values.as_list();
  const std::vector<Value> given = tuple != nullptr && tuple->kind == ListKind::tuple
                                       ? items_of(run, values)
                                       : std::vector{values};
  const std::string_view bytes = pattern.bytes;
  Text text;
  size_t used = 0;
  size_t begin = 0;
  for (size_t at = bytes.find('%'); at != bytes.npos; at = bytes.find('%', begin)) {
    text.append(run.slice(pattern, begin, at));
    const size_t type = bytes.find_first_not_of("0123456789.+-# ", at + 1);
    if (type == bytes.npos) fail("a format ends within a field");
    begin = type + 1;
    if (bytes[at + 1] == '%') {
      text.bytes += '%';
      continue;
    }
    if (used == given.size()) fail("a format has more fields than values");
    append_field(run, bytes.substr(at + 1, type - at), given[used++], text);
  }
  if (used < given.size() && values.as_dict() == nullptr)
    fail("a format has more values than fields");
  text.append(run.slice(pattern, begin, bytes.size()));
  return text;
}

Text brace_format(Run& run, const Text& pattern, const Arguments& arguments) {
  const std::string_view bytes = pattern.bytes;
  Text text;
  size_t next = 0;
  size_t begin = 0;
  for (size_t at = bytes.find_first_of("{}"); at != bytes.npos;
       at = bytes.find_first_of("{}", begin)) {
    const bool is_doubled = at + 1 < bytes.size() && bytes[at + 1] == bytes[at];
    text.append(run.slice(pattern, begin, at + (is_doubled ? 1 : 0)));
    const size_t close = is_doubled ? at + 1 : bytes.find('}', at);
    if (close == bytes.npos || close == at) fail("a format has a lone brace");
    begin = close + 1;
    if (is_doubled) continue;
    const std::string_view field = bytes.substr(at + 1, close - at - 1);
    run.spend_bytes(field.size());
    if (field.find_first_of(":!.[") != field.npos) refuse("the format field " + excerpt(field));
    size_t place = field.empty() ? next++ : 0;
    const bool is_listed = std::from_chars(field.begin(), field.end(), place).ptr == field.end();
    const Value* value = !is_listed                        ? find_entry(run, arguments.named, field)
                         : place < arguments.listed.size() ? &arguments.listed[place]
                                                           : nullptr;
    if (value == nullptr) fail("the format field {} has no value", excerpt(field));
    print(run, *value, text);
  }
  text.append(run.slice(pattern, begin, bytes.size()));
  return text;
}

}  // namespace bevatron::jinja
