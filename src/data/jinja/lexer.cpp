#include "data/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/text.h"
#include "data/jinja/value.h"
#include "data/tokenizers/spelling.h"

namespace bevatron::jinja {
namespace {

using Kind = Token::Kind;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }
bool is_name_letter(char letter) {
  return is_digit(letter) || letter == '_' || ((letter | 0x20) >= 'a' && (letter | 0x20) <= 'z');
}

std::string_view without_leading_space(std::string_view text) {
  while (!text.empty() && is_space(text.substr(0, first_character(text).size))) {
    text.remove_prefix(first_character(text).size);
  }
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  const std::string_view core = trimmed(text);
  return core.empty() ? core : text.substr(0, core.data() + core.size() - text.data());
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> read() && {
    while (!rest_.empty()) {
      const size_t open = find_opening(0);
      add_data(open);
      if (rest_.empty()) break;
      const char type = rest_[1];
      skip(rest_.size() > 2 && (rest_[2] == '-' || rest_[2] == '+') ? 3 : 2);
      if (type == '#') {
        skip_comment();
      } else if (type == '%' && takes_lone_word("raw", false)) {
        read_raw();
      } else {
        read_tag(type == '%');
      }
    }
    add(Kind::end, "");
    return std::move(tokens_);
  }

 private:
  [[noreturn]] void reject(std::string_view what) const { fail("line {}: {}", line_, what); }

  void add(Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  void skip(size_t size) {
    line_ += static_cast<int>(std::count(rest_.begin(), rest_.begin() + size, '\n'));
    rest_.remove_prefix(size);
  }

  void skip_space() { skip(rest_.size() - without_leading_space(rest_).size()); }

  size_t find_opening(size_t from) const {
    for (size_t at = rest_.find('{', from); at < rest_.size() - 1; at = rest_.find('{', at + 1)) {
      if (rest_[at + 1] == '{' || rest_[at + 1] == '%' || rest_[at + 1] == '#') return at;
    }
    return rest_.size();
  }

  /// Adds the text before the tag that opens at `open`.
  void add_data(size_t open) {
    std::string_view text = rest_.substr(0, open);
    const std::string_view tag = rest_.substr(open, 3);
    if (tag.ends_with('-')) {
      text = without_trailing_space(text);
    } else if (!tag.empty() && tag[1] != '{' && !tag.ends_with('+')) {
      const size_t line = text.rfind('\n') + 1;
      const bool begins_line =
          line > 0 || rest_.data() == source_.data() || rest_.data()[-1] == '\n';
      if (begins_line && is_space(text.substr(line))) text = text.substr(0, line);
    }
    if (!text.empty()) add(Kind::data, text);
    skip(open);
  }

  /// Takes a tag's end, such as "%}" with a sign before it, and the white space that it strips.
  bool takes_end(std::string_view end, bool trims_line) {
    const bool has_sign = rest_.starts_with('-') || (end != "}}" && rest_.starts_with('+'));
    if (!rest_.substr(has_sign ? 1 : 0).starts_with(end)) return false;
    const bool strips = rest_.starts_with('-');
    skip(has_sign ? 3 : 2);
    if (strips) skip_space();
    if (!has_sign && trims_line && rest_.starts_with('\n')) skip(1);
    return true;
  }

  /// Takes the rest of a tag that holds only `word`, or else nothing.
  bool takes_lone_word(std::string_view word, bool trims_line) {
    const std::pair start{rest_, line_};
    skip_space();
    if (rest_.starts_with(word)) {
      skip(word.size());
      skip_space();
      if (takes_end("%}", trims_line)) return true;
    }
    std::tie(rest_, line_) = start;
    return false;
  }

  void skip_comment() {
    while (!takes_end("#}", true)) {
      if (rest_.empty()) reject("a comment is not closed");
      skip(1);
    }
  }

  void read_raw() {
    for (size_t open = find_opening(0); open < rest_.size(); open = find_opening(open + 1)) {
      const size_t sign = rest_.substr(open + 2, 1).find_first_of("+-") == 0 ? 1 : 0;
      if (rest_[open + 1] != '%' ||
          !Lexer(rest_.substr(open + 2 + sign)).takes_lone_word("endraw", false)) {
        continue;
      }
      add_data(open);
      skip(2 + sign);
      takes_lone_word("endraw", true);
      return;
    }
    reject("{% raw %} is not closed");
  }

  void read_tag(bool is_statement) {
    add(is_statement ? Kind::open_tag : Kind::open_print, "");
    for (int brackets = 0;;) {
      skip_space();
      if (rest_.empty()) reject("a tag is not closed");
      if (brackets <= 0 && takes_end(is_statement ? "%}" : "}}", is_statement)) break;
      const char first = rest_[0];
      if (is_digit(first)) {
        read_number();
      } else if (is_name_letter(first)) {
        take(Kind::name, std::ranges::find_if_not(rest_, is_name_letter) - rest_.begin());
      } else if (first == '"' || first == '\'') {
        read_string();
      } else {
        read_mark();
        if (first == '(' || first == '[' || first == '{') ++brackets;
        if (first == ')' || first == ']' || first == '}') --brackets;
      }
    }
    add(Kind::close, "");
  }

  void take(Kind kind, size_t size) {
    add(kind, rest_.substr(0, size));
    skip(size);
  }

  void read_mark() {
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(pair)) return take(Kind::mark, 2);
    }
    if (std::string_view("+-*/%~[](){}<>=.:|,").find(rest_[0]) == rest_.npos) {
      reject(excerpt(rest_.substr(0, first_character(rest_).size)) + " cannot stand in a tag");
    }
    take(Kind::mark, 1);
  }

  void read_number() {
    const auto letter = [&](size_t at) { return at < rest_.size() ? rest_[at] : ' '; };
    const auto after_digits = [&](size_t at) {
      while (is_digit(letter(at)) || (letter(at) == '_' && is_digit(letter(at + 1)))) ++at;
      return at;
    };
    const size_t whole = after_digits(0);
    size_t end = whole;
    if (rest_.data()[-1] != '.') {  // In x.0.1 they are two indices.
      if (letter(end) == '.' && is_digit(letter(end + 1))) end = after_digits(end + 1);
      const size_t digits = end + (letter(end + 1) == '+' || letter(end + 1) == '-' ? 2 : 1);
      if ((letter(end) | 0x20) == 'e' && is_digit(letter(digits))) end = after_digits(digits);
    }
    take(end == whole ? Kind::integer : Kind::real, end);
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    std::string text;
    size_t at = 1;
    while (at < rest_.size() && rest_[at] != rest_[0]) {
      if (rest_[at] == '\\' && at + 1 < rest_.size()) {
        at += 1 + unescape(rest_.substr(at + 1), text);
      } else {
        text += rest_[at++];
      }
    }
    if (at >= rest_.size()) reject("a string is not closed");
    add(Kind::string, text);
    skip(at + 1);
  }

  /// Appends what a backslash before `escape` stands for, and gives the length of the escape.
  size_t unescape(std::string_view escape, std::string& text) const {
    if (const size_t known = std::string_view("\\'\"abfnrtv").find(escape[0]);
        known != escape.npos) {
      text += "\\'\"\a\b\f\n\r\t\v"[known];
      return 1;
    }
    if (escape[0] == '\n') return 1;
    if (escape[0] == 'N') reject("bevatron cannot run the escape \\N");
    const bool is_octal = escape[0] >= '0' && escape[0] <= '7';
    const size_t width = escape[0] == 'x' ? 2 : escape[0] == 'u' ? 4 : escape[0] == 'U' ? 8 : 0;
    if (!is_octal && width == 0) {
      text += '\\';
      return 0;
    }
    const std::string_view digits = is_octal ? escape.substr(0, 3) : escape.substr(1, width);
    uint32_t code_point = 0;
    const char* end =
        std::from_chars(digits.begin(), digits.end(), code_point, is_octal ? 8 : 16).ptr;
    const auto size = static_cast<size_t>(end - escape.data());
    if ((!is_octal && size != width + 1) || code_point > 0x10FFFF || code_point >> 11 == 0x1B) {
      reject("a string has an escape that is no character");
    }
    append_utf8(code_point, text);
    return size;
  }

  std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  std::string text = replace_all(replace_all(source, "\r\n", "\n"), "\r", "\n");
  if (text.ends_with('\n')) text.pop_back();
  return Lexer(text).read();
}

}  // namespace bevatron::jinja
