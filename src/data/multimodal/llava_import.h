#pragma once

#include "data/sources/text_source.h"

namespace bevatron {

struct LlavaImport {
  /// JSON or JSON Lines records of "conversations" and, if any, an "image" or a list of them.
  std::vector<Path> inputs;
  Path image_folder;  ///< What the records' file names are relative to.
  Path output;
  PerPart<double> split{1, 0, 0};  ///< Shares, dealt out evenly along the records.
  bool overwrite = false;          ///< Whether a data set at `output` may be replaced.
};

/// Packs the records and their image files, unchanged, into an Energon data set. A record whose
/// images are missing or do not match its markers is left out and named; if most are, or one is
/// malformed, nothing is written.
void import_llava(const LlavaImport& config, const Log& log);

}  // namespace bevatron
