#pragma once

#include <cstdint>
#include <map>

#include "backend/cuda/stand_ins/refusal.h"

namespace bevatron::stand_in {

/// Objects behind opaque pointers. No handle is given twice, so a stale one is always noticed.
template <class Handle, class Object>
class Handles {
 public:
  explicit Handles(const char* kind) : kind_(kind) {}

  Handle add(Object object) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): it is never followed.
    const auto handle = reinterpret_cast<Handle>(next_ += 16);
    objects_.emplace(handle, std::move(object));
    return handle;
  }

  Object& at(Handle handle, const char* call) {
    const auto found = objects_.find(handle);
    if (found == objects_.end()) refuse("{}: the {} was destroyed, or never made", call, kind_);
    return found->second;
  }

  void remove(Handle handle, const char* call) {
    at(handle, call);
    objects_.erase(handle);
  }

 private:
  const char* kind_;
  uintptr_t next_ = 0;
  std::map<Handle, Object> objects_;
};

}  // namespace bevatron::stand_in
