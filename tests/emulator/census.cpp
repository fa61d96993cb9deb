#include "census.h"

#include <cxxabi.h>

#include <cstdlib>
#include <map>
#include <string>
#include <utility>

namespace emulator {
namespace {

// By mangled name.
auto& kernels() {
  static std::map<std::string, bool> all;
  return all;
}

}  // namespace

bool& enter_kernel(const std::type_info& body) { return kernels()[body.name()]; }

// For ctypes: a name on each line.
extern "C" __attribute__((visibility("default"))) const char* emulator_take_idle_kernels() {
  static std::string names;
  names.clear();
  for (auto& [mangled, was_launched] : kernels()) {
    if (std::exchange(was_launched, false)) continue;
    char* const name = abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr);
    names += (name ? name : mangled) + "\n";
    free(name);
  }
  return names.c_str();
}

}  // namespace emulator
