#pragma once

#include <memory>

// Debian installs Gloo's tcp/pair.h without this header, which it includes. These names let it
// compile; they are found only where the real ones are absent, and nothing of ours uses them.

namespace gloo {

template <class T>
class NonOwningPtr;

template <class T>
class WeakNonOwningPtr {
  std::weak_ptr<T> target_;
};

}  // namespace gloo
