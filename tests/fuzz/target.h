#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace bevatron::test {

/// One parser, as both libFuzzer and the seeded test feed it.
struct FuzzTarget {
  std::string name;
  std::vector<std::string> seeds;  ///< Inputs that it accepts.
  /// Parses an input and uses all of the result. It may throw an Error that is meant for users.
  std::function<void(std::string_view input)> parse;

  /// False if the input is refused. Any failure but an Error for users escapes.
  bool accepts(std::string_view input) const;
};

/// The targets may keep files in `scratch`, an empty folder that outlives them.
std::vector<FuzzTarget> fuzz_targets(const Path& scratch);

std::vector<FuzzTarget> checkpoint_targets(const Path& scratch);
std::vector<FuzzTarget> image_data_targets(const Path& scratch);
std::vector<FuzzTarget> row_targets(const Path& scratch);
std::vector<FuzzTarget> chat_targets();
std::vector<FuzzTarget> serving_targets(const Path& scratch);
std::vector<FuzzTarget> model_folder_targets(const Path& scratch);
FuzzTarget metrics_target(const Path& scratch);
FuzzTarget short_texts_target();
FuzzTarget index_target(const Path& scratch);
FuzzTarget rendezvous_target();
FuzzTarget flags_target(const Path& scratch);
FuzzTarget deepspeed_target(const Path& scratch);

void replace_file(const Path& file, std::string_view contents);
/// A file of tests/fixtures.
Path fixture_path(const Path& relative);
std::string bytes_of_file(const Path& file);

}  // namespace bevatron::test
