#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bevatron::jinja {

struct Token {
  enum class Kind {
    data,        ///< Text outside tags, with the white space that tags strip already gone.
    open_print,  ///< {{
    open_tag,    ///< {%
    close,       ///< Either of their ends.
    name,
    string,  ///< With its escapes resolved.
    integer,
    real,
    mark,  ///< An operator, bracket or other punctuation.
    end,
  };

  Kind kind;
  std::string text;
  int line;
};

/// As Jinja does it with trim_blocks and lstrip_blocks. The last token is `end`.
std::vector<Token> tokenize(std::string_view source);

}  // namespace bevatron::jinja
