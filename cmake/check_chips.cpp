// Run by the build, so that a mistake in data/chips stops it with the file and the line.

#include <cstdio>

#include "chip/rulebook.h"

int main() {
  try {
    anypu::chip::check_folders(anypu::chip::Folders(anypu::chip::built_in_files()));
  } catch (const anypu::chip::DataError& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
