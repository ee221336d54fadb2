#include "data/multimodal/prompt_book.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace bevatron {

PromptBook::PromptBook(Path file) : file_(std::move(file)) {
  if (file_.empty()) return;
  const Json groups = read_json_file(file_);
  if (!groups.is_object()) {
    fail("--prompt-path {} must hold {{GROUP: {{LIST: [TEXT, ...]}}}}", file_.string());
  }
  for (const auto& [group, lists] : groups.items()) {
    if (!lists.is_object()) continue;  // A comment.
    for (const auto& [list, entries] : lists.items()) {
      const std::string name = fmt::format("{}.{}", group, list);
      for (const Json& entry : entries) {
        if (!entry.is_string()) fail("{}: {} must be a list of texts", file_.string(), name);
        lists_[name].push_back(entry.get<std::string>());
      }
    }
  }
}

PromptBook PromptBook::wordless() {
  PromptBook book{Path()};
  book.wordless_ = true;
  return book;
}

std::string PromptBook::draw(const std::string& list, RandomKey key) const {
  if (wordless_) return "{}";
  const auto found = lists_.find(list);
  if (found != lists_.end()) return found->second[draw_index(key, found->second.size())];
  const size_t dot = list.find('.');
  fail<UsageError>(R"(the data needs the prompts {}; {} {{"{}": {{"{}": ["...", "..."]}}}})", list,
                   file_.empty() ? "give --prompt-path a JSON file that holds"
                                 : "--prompt-path " + file_.string() + " lacks",
                   list.substr(0, dot), list.substr(dot + 1));
}

}  // namespace bevatron
