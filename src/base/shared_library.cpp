#include "base/shared_library.h"

#include <dlfcn.h>

#include "base/error.h"

namespace bevatron {

SharedLibrary::SharedLibrary(std::initializer_list<std::string> candidates) {
  std::string reason;
  for (const std::string& candidate : candidates) {
    name_ = candidate;
    handle_ = ::dlopen(candidate.c_str(), RTLD_LAZY | RTLD_LOCAL);
    if (handle_ != nullptr) return;
    if (reason.empty()) reason = ::dlerror();
  }
  fail("{} (install it, or add its folder to LD_LIBRARY_PATH)", reason);
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = ::dlsym(handle_, name);
  if (address == nullptr) fail("{} has no function {}; install a newer version", name_, name);
  return address;
}

}  // namespace bevatron
