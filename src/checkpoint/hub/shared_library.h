#pragma once

#include <dlfcn.h>

#include "base/error.h"

namespace bellows::hub {

/// A library that only downloading needs, so that the program starts, and runs local models, without it. It
/// is never unloaded.
class SharedLibrary {
 public:
  explicit SharedLibrary(const char* name) : name_(name), handle_(::dlopen(name, RTLD_NOW | RTLD_LOCAL)) {
    require(
        handle_ != nullptr,
        "downloading needs {}, which did not load; install it, or fetch the model another way and name its "
        "folder",
        name);
  }

  template <typename Function>
  Function* find(const char* symbol) const {
    void* address = ::dlsym(handle_, symbol);
    require(address != nullptr, "{} lacks {}; install a newer version", name_, symbol);
    return reinterpret_cast<Function*>(address);
  }

 private:
  const char* name_;
  void* handle_;
};

// Declares a member that points to the function of the same name in the member `library`.
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is the name being declared
#define BELLOWS_IMPORT(symbol) decltype(&::symbol) symbol = library.find<decltype(::symbol)>(#symbol)

}  // namespace bellows::hub
