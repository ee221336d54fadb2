#pragma once

#include "config/findings.h"
#include "config/vocabulary.h"
#include "data/sources/text_source.h"

namespace bevatron {

inline constexpr PerPart<std::string_view> kPartFlags{"--train-data-path", "--valid-data-path",
                                                      "--test-data-path"};
inline constexpr PerPart<std::string_view> kPartNames{"training", "validation", "test"};

PerPart<double> read_split(const Flags& flags, Findings& findings);

/// Where the data is and how it becomes samples. The order's batch and rank counts are left to the
/// caller.
PretrainingDataConfig read_data(const Flags& flags, const Vocabulary& vocabulary,
                                int64_t seq_length, Findings& findings);

/// Those files, or mock data in their place.
std::shared_ptr<const DataSource> text_source(const Flags& flags, const TextFiles& files);

/// Whether the flags give `part` any data. The files may still have too little for it.
bool has_part(const PretrainingDataConfig& data, Part part);

/// A problem unless has_part.
void require_part(const PretrainingDataConfig& data, Part part, Findings& findings);

}  // namespace bevatron
