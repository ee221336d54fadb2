#pragma once

#include <initializer_list>
#include <string>

namespace bevatron {

/// A library that is opened only by the runs that need it, so that the program starts without it.
/// It is never closed: its threads and exit handlers may outlive any owner.
class SharedLibrary {
 public:
  /// Opens the first of these names or paths that loads, or throws with the loader's reason.
  SharedLibrary(std::initializer_list<std::string> candidates);

  /// Throws if the library has no such symbol.
  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  std::string name_;
  void* handle_ = nullptr;
};

}  // namespace bevatron

/// The library's own version of a function that its header declares.
#define BEVATRON_SYMBOL(library, name) (library).function<decltype(name)>(#name)
