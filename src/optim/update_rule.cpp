#include "optim/update_rule.h"

#include <algorithm>

namespace bevatron {

namespace rules {
UpdateRule adamw();
UpdateRule sgd();
}  // namespace rules

std::span<const UpdateRule> update_rules() {
  static const std::vector<UpdateRule> all{rules::adamw(), rules::sgd()};
  return all;
}

const UpdateRule* find_update_rule(std::string_view name) {
  const auto rule = std::ranges::find(update_rules(), name, &UpdateRule::name);
  return rule != update_rules().end() ? &*rule : nullptr;
}

std::string_view without_state_prefix(std::string_view name) {
  for (const UpdateRule& rule : update_rules()) {
    for (const std::string_view prefix : rule.states) {
      if (name.starts_with(prefix)) return name.substr(prefix.size());
    }
  }
  return name;
}

}  // namespace bevatron
