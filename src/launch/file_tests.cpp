#include "launch/file_tests.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "config/flags/words.h"

namespace bevatron {
namespace {

bool is_name_letter(char letter) {
  return letter == '_' || std::isalnum(static_cast<unsigned char>(letter)) != 0;
}

std::string_view leading_name(std::string_view text) {
  return {text.begin(), std::ranges::find_if_not(text, is_name_letter)};
}

/// Whether `text` has one of the `signs`, or a variable to which the script assigns such a text.
bool leads_to(std::string_view text, const Words& signs, std::string_view script, int depth = 2) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto has = [&](const std::string& sign) {
    return text.find(sign) != text.npos || lower.find(sign) != lower.npos;
  };
  if (std::ranges::any_of(signs, has)) return true;
  for (size_t at = 0; depth > 0 && (at = text.find('$', at)) != text.npos;) {
    at += text.substr(at).starts_with("${") ? 2 : 1;
    const std::string_view name = leading_name(text.substr(at));
    const size_t assigned = name.empty() ? script.npos : script.find(std::string(name) + "=");
    if (assigned == script.npos) continue;
    const std::string_view line = script.substr(assigned, script.find('\n', assigned) - assigned);
    if (leads_to(line, signs, script, depth - 1)) return true;
  }
  return false;
}

/// The length of the shell word that `text` begins with; 0 unless it is a plain one.
size_t plain_word_length(std::string_view text) {
  char quote = 0;
  int depth = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '\\' || letter == '`') return 0;
    if (quote != '\'' && letter == '(') ++depth;
    if (depth > 0) {
      depth -= letter == ')' ? 1 : 0;
    } else if (quote != 0) {
      quote = letter == quote ? '\0' : quote;
    } else if (letter == '"' || letter == '\'') {
      quote = letter;
    } else if (std::string_view(" \t)&|").find(letter) != std::string_view::npos) {
      return at;
    }
  }
  return 0;
}

/// The word that ends the here-document which `line` opens, if it opens one.
std::string_view here_document_end(std::string_view line) {
  const size_t at = line.find("<<");
  if (at == line.npos || line.substr(at).starts_with("<<<")) return {};
  const std::string_view name =
      leading_name(line.substr(std::min(line.find_first_not_of("<- '\"\\", at), line.size())));
  return name.empty() || std::isdigit(static_cast<unsigned char>(name[0])) != 0 ? "" : name;
}

std::string routed_line(std::string line, int number, const Words& signs, std::string_view script) {
  for (size_t at = line.find("[[ "); at != line.npos && at < line.size(); ++at) {
    const std::string_view rest = std::string_view(line).substr(at);
    if (rest.starts_with("]]")) {
      at = std::min(line.find("[[ ", at), line.size());
    } else if (rest.size() > 4 && rest.starts_with(" -") && rest[3] == ' ' &&
               std::string_view("defrsx").find(rest[2]) != std::string_view::npos) {
      const std::string word(rest.substr(4, plain_word_length(rest.substr(4))));
      if (word.empty() || !leads_to(word, signs, script)) continue;
      const std::string routed =
          fmt::format("$(_bevatron_path={} _bevatron_tested {} {})", word, number, at);
      line.replace(at + 4, word.size(), routed);
      at += 3 + routed.size();
    }
  }
  return line;
}

}  // namespace

std::string with_file_tests_routed(std::string_view script, const Words& entry_points) {
  Words signs = entry_points;
  signs.insert(signs.end(), {"megatron", "python", "torchrun"});
  std::string result;
  std::string_view document_end;
  int number = 1;
  for (std::string_view rest = script; !rest.empty(); ++number) {
    const std::string_view line = rest.substr(0, std::min(rest.find('\n'), rest.size() - 1) + 1);
    rest.remove_prefix(line.size());
    const std::vector<std::string_view> words = split_words(line, " \t\n");
    if (!document_end.empty() || words.empty() || words[0].starts_with('#')) {
      if (words.size() == 1 && words[0] == document_end) document_end = {};
      result += line;
    } else {
      result += routed_line(std::string(line), number, signs, script);
      document_end = here_document_end(line);
    }
  }
  return result;
}

}  // namespace bevatron
