#pragma once

#include <cstdint>
#include <string>

#include "base/files.h"
#include "comm/placement.h"

namespace bevatron::hub {

/// What the variables of huggingface_hub ask for.
struct Settings {
  std::string endpoint;  ///< Without a closing slash.
  Path cache;
  std::string offline_by;  ///< The variable that forbids the network, if one does.
  std::string token;       ///< Empty for none. It must never be printed or stored.
  std::string token_source;
  int64_t answer_seconds = 0;
  int64_t download_seconds = 0;
  bool shows_progress = true;
  bool links_files = true;
  std::string certificate_file;
  std::string certificate_folder;
  std::string http_proxy;  ///< From HTTP_PROXY, which libcurl reads only in lower case.
};

Settings read_settings(const Environment& environment);

}  // namespace bevatron::hub
