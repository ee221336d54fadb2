#include "backend/cpu/onednn/primitives.h"

#include <sched.h>

#include <algorithm>

#include "base/error.h"
#include "base/shared_library.h"

namespace bevatron::cpu::onednn {
namespace {

/// Under OMP_PROC_BIND, an OpenMP runtime pins the thread that loads it to one core.
class KeptAffinity {
 public:
  KeptAffinity() : known_(::sched_getaffinity(0, sizeof cores_, &cores_) == 0) {}
  KeptAffinity(const KeptAffinity&) = delete;
  KeptAffinity& operator=(const KeptAffinity&) = delete;
  ~KeptAffinity() {
    if (known_) ::sched_setaffinity(0, sizeof cores_, &cores_);
  }

 private:
  cpu_set_t cores_{};
  bool known_;
};

}  // namespace

std::unique_ptr<Library> open_library() {
  const KeptAffinity kept;
  decltype(bevatron_make_onednn_library)* make = nullptr;
  try {
    make = BEVATRON_SYMBOL(SharedLibrary{kPlugin}, bevatron_make_onednn_library);
  } catch (const Error& error) {
    fail(
        "the plug-in {} does not load ({}). It is built where oneDNN is installed (on Debian, "
        "libdnnl-dev), and belongs in lib/bevatron beside the program's bin",
        kPlugin, error.what());
  }
  try {
    return std::unique_ptr<Library>(make());
  } catch (const std::exception& error) {
    fail("oneDNN cannot be used: {}", error.what());
  }
}

std::shared_ptr<const Primitive> PrimitiveCache::get(const TileForm& form) {
  auto found = entries_.find(form);
  if (found == entries_.end()) {
    if (entries_.size() >= capacity_) {
      entries_.erase(std::ranges::min_element(
          entries_, {}, [](const auto& entry) { return entry.second.last_use; }));
    }
    try {
      found = entries_.emplace(form, Entry{library_->generate(form)}).first;
    } catch (const std::exception& error) {
      fail("oneDNN cannot generate a product's code: {}", error.what());
    }
  }
  found->second.last_use = ++uses_;
  return found->second.primitive;
}

}  // namespace bevatron::cpu::onednn
