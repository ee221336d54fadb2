#pragma once

#include <map>
#include <memory>

#include "backend/cpu/onednn/plugin.h"

namespace bevatron::cpu::onednn {

/// Opens the plug-in, or throws.
std::unique_ptr<Library> open_library();

/// Generating code takes milliseconds, so the primitives that were used last are kept, and so are
/// the refusals. It is for one thread.
class PrimitiveCache {
 public:
  explicit PrimitiveCache(std::unique_ptr<Library> library, size_t capacity = 1024)
      : library_(std::move(library)), capacity_(capacity) {}

  /// Null if the library has no fast code for the form.
  std::shared_ptr<const Primitive> get(const TileForm& form);

 private:
  struct Entry {
    std::shared_ptr<const Primitive> primitive;
    int64_t last_use = 0;
  };

  std::unique_ptr<Library> library_;
  size_t capacity_;
  std::map<TileForm, Entry> entries_;
  int64_t uses_ = 0;
};

}  // namespace bevatron::cpu::onednn
