#pragma once

#include <cstdint>
#include <string>

#include "retrieval/project.h"

namespace bevatron {

struct SearchConfig {
  retrieval::Project project;
  Path model_folder;  ///< If the embedder is no longer where it was.
  std::string index = "Flat";
  int64_t cells = 65536;  ///< nprobe
  int64_t breadth = 256;  ///< efSearch
  int64_t hits = 200;     ///< To fetch before any are excluded.
  int threads = 0;
};

}  // namespace bevatron
