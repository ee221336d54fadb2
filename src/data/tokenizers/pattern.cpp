#include "data/tokenizers/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <new>
#include <string>

#include "base/error.h"
#include "base/text.h"
#include "data/tokenizers/spelling.h"
#include "data/tokenizers/substitutes.h"

namespace bevatron {
namespace {

std::string pcre2_message(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

/// Whether a piece becomes part of the one before it. Of a run of matches, only one joins its
/// neighbour.
bool joins_previous(Cut::Matches rule, bool previous_matches, bool matches) {
  switch (rule) {
    case Cut::Matches::with_previous: return matches && !previous_matches;
    case Cut::Matches::with_next: return previous_matches && !matches;
    case Cut::Matches::contiguous: return previous_matches == matches;
    default: return false;
  }
}

}  // namespace

Pattern::Pattern(std::string_view expression, Cut cut) : cut_(cut) {
  int error = 0;
  PCRE2_SIZE place = 0;
  // In Hugging Face's dialect, ^ and $ match at every line.
  code_ = {pcre2_compile(reinterpret_cast<PCRE2_SPTR>(expression.data()), expression.size(),
                         PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE, &error, &place, nullptr),
           pcre2_code_free};
  if (!code_) {
    fail("the pattern {} is not supported: {} at place {}", excerpt(expression),
         pcre2_message(error), place);
  }
  // Where executable memory is forbidden this fails, and the interpreter finds the same matches.
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);
}

void Pattern::split(std::string_view text, std::vector<std::string_view>& pieces) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  if (!match) throw std::bad_alloc();
  const PCRE2_SIZE* bounds = pcre2_get_ovector_pointer(match.get());
  std::string storage;
  const auto* subject = reinterpret_cast<PCRE2_SPTR>(with_substitutes(text, storage).data());

  size_t done = 0;
  bool previous_matches = false;
  const auto cut_at = [&](size_t end, bool is_match) {
    if (end <= done) return;
    const bool matches = is_match != cut_.invert;
    if (done > 0 && joins_previous(cut_.matches, previous_matches, matches)) {
      pieces.back() = {pieces.back().data(), pieces.back().size() + end - done};
    } else if (!matches || cut_.matches != Cut::Matches::removed) {
      pieces.push_back(text.substr(done, end - done));
    }
    previous_matches = matches;
    done = end;
  };
  for (size_t from = 0; from < text.size();) {
    const int result = pcre2_match(code_.get(), subject, text.size(), from, PCRE2_NO_UTF_CHECK,
                                   match.get(), nullptr);
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) {
      fail("the tokenizer's pattern cannot cut the text at {}: {}", excerpt(text.substr(from)),
           pcre2_message(result));
    }
    cut_at(bounds[0], false);
    cut_at(bounds[1], true);
    const bool is_stuck = done <= from;  // An empty match.
    from = is_stuck ? from + first_character(text.substr(from)).size : done;
  }
  cut_at(text.size(), false);
}

}  // namespace bevatron
