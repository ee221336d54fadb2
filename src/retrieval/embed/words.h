#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace bevatron::retrieval {

struct WordRules {
  bool lower_case = true;
  bool strip_accents = true;
  bool split_ideographs = true;
};

/// BERT's first step: the runs between white space, in which each punctuation mark is a word of its
/// own. Control characters and bytes that are not UTF-8 are dropped.
std::vector<std::string> words_of(std::string_view text, const WordRules& rules = {});

}  // namespace bevatron::retrieval
