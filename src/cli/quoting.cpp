#include "cli/quoting.h"

#include <nlohmann/json.hpp>

#include "base/json.h"

namespace bevatron {

std::string json_quoted(std::string_view bytes) {
  return Json(bytes).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace bevatron
