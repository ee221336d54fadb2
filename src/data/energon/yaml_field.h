#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/files.h"

namespace YAML {  // NOLINT(readability-identifier-naming)
class Node;
}

namespace bevatron {

inline constexpr int64_t kMaxYamlFileBytes = int64_t{4} << 20;
inline constexpr int64_t kMaxYamlEntries = 250'000;
inline constexpr int kMaxYamlDepth = 32;

/// A value in a YAML or JSON file. Errors name the file, the line and the key.
class YamlField {
 public:
  static YamlField read(const Path& file);
  static YamlField parse(const std::string& text, const Path& file);
  /// Of a whole file: about how many steps a walk over it takes, through all aliases.
  int64_t extent() const { return extent_; }

  /// Nothing if the key is absent or null.
  std::optional<YamlField> find(std::string_view key) const;
  YamlField operator[](std::string_view key) const;
  /// Of a mapping, with those that "<<" merges in.
  std::vector<std::pair<std::string, YamlField>> members() const;
  std::vector<YamlField> items() const;
  void allow_only(std::initializer_list<std::string_view> keys) const;

  bool is_list() const;
  bool is_text() const;
  std::string text() const;
  double number() const;
  int64_t count() const;
  /// As Python would take the value in a condition.
  bool is_true() const;

  [[noreturn]] void refuse(std::string_view reason) const;

 private:
  YamlField(const YAML::Node& node, std::shared_ptr<const Path> file, std::string key);

  std::shared_ptr<const YAML::Node> node_;
  std::shared_ptr<const Path> file_;
  std::string key_;
  int64_t extent_ = 0;
};

}  // namespace bevatron
