#pragma once

#include <span>
#include <string_view>

namespace anypu::runtime {

// What anypu supplies for a part of another project that needs the vendor's toolkit. It computes the real
// result, changes no result, or raises when called.
struct Substitute {
  // Its calls are counted as NAME::FUNCTION, which is also how an operator of that namespace is named.
  std::string_view name;
  // It is a package in python/anypu/_substitutes, which `import NAME` finds if no other has the name.
  bool is_package = false;
  // Or it is a module there, whose `supply` gets this module of the project once that has been imported.
  std::string_view supplied_to;
  // What a run that has used it says nothing about.
  std::string_view untested;
};

std::span<const Substitute> all_substitutes();
// Null unless the operation is a substitute's.
const Substitute* substitute_of(std::string_view operation);

}  // namespace anypu::runtime
