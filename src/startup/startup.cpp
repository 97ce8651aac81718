// A library of its own that C++ programs link, so that `anypu run` can switch their device on before main().

#include <cstdio>
#include <cstdlib>
#include <exception>

#include "anypu/npu.h"

namespace {

const bool kSwitchedOn = [] {
  const char* devices = std::getenv("ANYPU_DEVICES");
  if (devices == nullptr || *devices == '\0') return false;
  try {
    anypu::npu::enable();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "anypu: %s\n", error.what());
    std::_Exit(2);
  }
  return true;
}();

}  // namespace
