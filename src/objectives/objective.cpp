#include "objectives/objective.h"

#include <map>

namespace bevatron {

namespace objectives {
std::shared_ptr<const Objective> next_token();
}  // namespace objectives

std::shared_ptr<const Objective> make_objective(std::string_view name) {
  const std::map<std::string_view, std::shared_ptr<const Objective> (*)()> makers{
      {"next-token", objectives::next_token},
  };
  return makers.at(name)();
}

}  // namespace bevatron
