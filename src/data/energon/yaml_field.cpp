#include "data/energon/yaml_field.h"

#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "base/numbers.h"
#include "base/text.h"

namespace bevatron {
namespace {

/// No fewer than the text has items and members, since each begins with one of these marks. The
/// parser takes about a kilobyte for each.
int64_t count_entry_marks(std::string_view text) {
  int64_t marks = 0;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool is_dash = text[at] == '-' && text.substr(at + 1, 1) <= " ";
    marks += is_dash || std::string_view(",:?[{").find(text[at]) != text.npos ? 1 : 0;
  }
  return marks;
}

[[noreturn]] void fail_too_deep(const Path& file) {
  fail("{} nests lists and mappings more than {} deep, or has an alias inside its own anchor",
       file.string(), kMaxYamlDepth);
}

/// The size of a document with every alias written out, which bounds all work on it.
struct Expansion {
  int64_t values = 0;
  int64_t bytes = 0;

  void add(const YAML::Node& node, int depth, const Path& file) {
    if (depth > kMaxYamlDepth) fail_too_deep(file);
    values += 1;
    bytes += node.IsScalar() ? std::ssize(node.Scalar()) : 0;
    if (values > 4 * kMaxYamlEntries || bytes > 4 * kMaxYamlFileBytes) {
      fail("the aliases in {} stand for more than {} values or {} of text; use fewer",
           file.string(), format_count(4 * kMaxYamlEntries), format_bytes(4 * kMaxYamlFileBytes));
    }
    for (const auto& child : node) {
      if (node.IsSequence()) {
        add(child, depth + 1, file);
      } else {
        add(child.first, depth + 1, file);
        add(child.second, depth + 1, file);
      }
    }
  }
};

/// Names a character that an editor shows as a space, but that YAML does not take for one.
std::string false_space_in(std::string_view text) {
  for (const auto& [bytes, name] :
       {std::pair<const char*, const char*>{"\t", "tab"}, {"\xC2\xA0", "no-break space"}}) {
    if (const size_t at = text.find(bytes); at != std::string_view::npos) {
      return fmt::format("; line {} has a {}, where YAML may need a plain space",
                         std::count(text.begin(), text.begin() + at, '\n') + 1, name);
    }
  }
  return "";
}

}  // namespace

YamlField::YamlField(const YAML::Node& node, std::shared_ptr<const Path> file, std::string key)
    : node_(std::make_shared<YAML::Node>(node)), file_(std::move(file)), key_(std::move(key)) {}

YamlField YamlField::read(const Path& file) {
  return parse(read_text_file(file, kMaxYamlFileBytes), file);
}

YamlField YamlField::parse(const std::string& text, const Path& file) {
  if (count_entry_marks(text) > kMaxYamlEntries) {
    fail(
        "{} has more than the limit of {} items, members and brackets; divide its data among "
        "several data sets",
        file.string(), format_count(kMaxYamlEntries));
  }
  try {
    YamlField root(YAML::Load(text), std::make_shared<Path>(file), "");
    Expansion expansion;
    expansion.add(*root.node_, 0, file);
    root.extent_ = expansion.values + expansion.bytes / 16;
    return root;
  } catch (const YAML::DeepRecursion&) {
    fail_too_deep(file);
  } catch (const YAML::Exception& error) {
    fail("{}, line {}: not valid YAML: {}{}", file.string(), error.mark.line + 1, error.msg,
         false_space_in(text));
  }
}

void YamlField::refuse(std::string_view reason) const {
  fail("{}, line {}: {} {}", file_->string(), std::max(node_->Mark().line, 0) + 1,
       key_.empty() ? "the file" : "`" + key_ + "`", reason);
}

std::vector<std::pair<std::string, YamlField>> YamlField::members() const {
  if (!node_->IsMap()) refuse("must be a mapping of KEY: VALUE lines");
  std::vector<std::pair<std::string, YamlField>> members;
  std::vector<YamlField> merged;
  for (const auto& member : *node_) {
    YamlField value(member.second, file_, member.first.Scalar());
    if (value.key_ != "<<") {
      members.emplace_back(member.first.Scalar(), std::move(value));
    } else {
      merged = member.second.IsSequence() ? value.items() : std::vector{value};
    }
  }
  if (merged.empty()) return members;
  std::set<std::string> keys;
  for (const auto& member : members) keys.insert(member.first);
  for (const YamlField& other : merged) {
    for (auto& member : other.members()) {
      if (keys.insert(member.first).second) members.push_back(std::move(member));
    }
  }
  return members;
}

std::optional<YamlField> YamlField::find(std::string_view key) const {
  std::optional<YamlField> found;
  for (auto& [name, value] : members()) {
    if (name == key && !value.node_->IsNull()) found = std::move(value);
  }
  return found;
}

YamlField YamlField::operator[](std::string_view key) const {
  if (auto found = find(key)) return std::move(*found);
  refuse(fmt::format("has no `{}`; add it", key));
}

std::vector<YamlField> YamlField::items() const {
  if (!node_->IsSequence()) refuse("must be a list");
  std::vector<YamlField> items;
  for (const auto& item : *node_) items.push_back({item, file_, key_});
  return items;
}

void YamlField::allow_only(std::initializer_list<std::string_view> keys) const {
  for (const auto& [name, value] : members()) {
    if (std::ranges::count(keys, name) > 0 || value.node_->IsNull()) continue;
    std::string known;
    for (const std::string_view key : keys) known.append(known.empty() ? "" : ", ").append(key);
    value.refuse("is not supported; the keys here are " + known);
  }
}

bool YamlField::is_list() const { return node_->IsSequence(); }

bool YamlField::is_text() const { return node_->IsScalar(); }

std::string YamlField::text() const {
  if (!node_->IsScalar()) refuse("must be one value");
  return node_->Scalar();
}

double YamlField::number() const {
  double value = 0;
  if (!YAML::convert<double>::decode(*node_, value) || !std::isfinite(value)) {
    refuse(fmt::format("is {}, but must be a number", excerpt(text())));
  }
  return value;
}

int64_t YamlField::count() const {
  const double value = number();
  if (value < 0 || value > 0x1p40 || value != std::floor(value)) {
    refuse(fmt::format("is {}, but must be a count", excerpt(text())));
  }
  return static_cast<int64_t>(value);
}

bool YamlField::is_true() const {
  if (!node_->IsScalar()) return node_->size() > 0;
  if (bool truth = false; YAML::convert<bool>::decode(*node_, truth)) return truth;
  if (double value = 0; YAML::convert<double>::decode(*node_, value)) return value != 0;
  return !node_->Scalar().empty();
}

}  // namespace bevatron
