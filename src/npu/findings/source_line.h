#pragma once

#include <string>

namespace anypu::npu {

struct SourceLine {
  // Never freed. Null if there is none.
  const char* text = nullptr;
  // The innermost frame, which is not the one named, is PyTorch's own.
  bool through_pytorch = false;
};

// The line of the user's program that is calling: a Python line, else in backward the line of the forward
// operator, else a C++ frame. It may take the GIL, so hold no mutex.
SourceLine current_source_line();

// Set once, by the bindings.
void set_python_locator(SourceLine (*locator)());

// A copy of the text that is never freed. Equal texts share one. Thread-safe.
const char* intern(const std::string& text);

}  // namespace anypu::npu
