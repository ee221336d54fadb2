#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/json.h"
#include "data/chat/conversation.h"
#include "data/energon/tar.h"

namespace bevatron {

/// In a field map, it stands for every image of the sample, in the order of the tar.
inline constexpr std::string_view kAllImages = "*";

/// A sample's members under the names of a field map, whose entries are an extension, keys into its
/// JSON, and fallbacks: "jpg,png" or "json[0][value]". What is missing or unreadable is an Error.
class SampleFields {
 public:
  /// Both must outlive this.
  SampleFields(const TarSample& sample, const std::map<std::string, std::string>& field_map)
      : sample_(sample), field_map_(field_map) {}

  bool is_mapped(const std::string& field) const { return field_map_.contains(field); }
  Json value(const std::string& field) const;
  std::string text(const std::string& field) const;
  /// The files of an image field; none for a sample that has no images at all.
  std::vector<std::string_view> images(const std::string& field) const;

 private:
  const TarMember* member(std::string_view extension) const;
  [[noreturn]] void fail_missing(const std::string& field) const;

  const TarSample& sample_;
  const std::map<std::string, std::string>& field_map_;
};

/// A string as it is, and a number or truth value as Python prints it. `what` names it in errors.
std::string text_of(const Json& value, std::string_view what);

/// A list of {"from", "value"} or {"role", "content"} objects.
Conversation conversation_of(const Json& turns);

}  // namespace bevatron
