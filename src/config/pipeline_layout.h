#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bevatron {

/// A value of --pipeline-model-parallel-layout, such as "Et*3|(tt|)*6mL", written out.
struct WrittenLayout {
  /// Each has a letter for each of its parts: E (embedding), t (layer), m (depth of multi-token
  /// prediction) and L (loss).
  std::vector<std::string> stages;
  std::string fault;  ///< If not empty, what is wrong, and there are no stages.
};

/// Also checks that the parts are in a model's order.
WrittenLayout write_out_layout(std::string_view layout);

}  // namespace bevatron
