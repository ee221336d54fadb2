// The parsers of a line or less, which are small enough to share their inputs.

#include <algorithm>

#include "config/list_expression.h"
#include "config/pipeline_layout.h"
#include "fuzz/target.h"
#include "hub/name.h"
#include "launch/file_tests.h"
#include "serve/api_error.h"
#include "serve/guard.h"

namespace bevatron::test {
namespace {

/// Whether a good request stays one with the header "NAME:VALUE".
bool is_good_header(std::string_view line) {
  serve::HttpHead head{.headers = {{"host", "localhost"},
                                   {"authorization", "Bearer key"},
                                   {"content-type", "application/json"},
                                   {"content-length", "2"}}};
  const size_t colon = line.find(':');
  if (colon == line.npos) return false;
  head.headers[std::string(line.substr(0, colon))] = line.substr(colon + 1);
  try {
    serve::check_caller(head, "");
    serve::check_caller(head, "key");
    serve::check_body(head, 1000);
    return true;
  } catch (const serve::ApiError&) {
    return false;
  }
}

void parse_short_text(std::string_view text) {
  const std::string routed = with_file_tests_routed(text, {"pretrain_gpt.py"});
  require(std::ranges::count(routed, '\n') == std::ranges::count(text, '\n'),
          "a script's lines keep their numbers");
  const std::array accepted{routed != text, parse_list_expression(text).has_value(),
                            write_out_layout(text).fault.empty(), hub::parse_name(text).has_value(),
                            is_good_header(text)};
  if (std::ranges::count(accepted, true) == 0) fail("no parser takes it");
}

}  // namespace

FuzzTarget short_texts_target() {
  return {"short-texts",
          {"([1]*3+[0, 1])*2", "Et*3|(tt|)*6mL", "org/name@refs/pr/1", "host:[::1]:80",
           "authorization:bearer key", "content-length:12",
           "P=pretrain_gpt.py\n[[ -f \"${P}\" ]] && cat <<END\nEND\n"},
          parse_short_text};
}

}  // namespace bevatron::test
