#pragma once

#include <string>
#include <string_view>

namespace bevatron {

/// `text` as PCRE2 should see it in order to cut it where Hugging Face's engine does. Characters
/// that the two class differently are swapped for ones of the right class and the same size, and so
/// are bytes that are not UTF-8. The result is `text` itself, or lies in `storage`.
std::string_view with_substitutes(std::string_view text, std::string& storage);

}  // namespace bevatron
