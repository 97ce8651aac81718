#pragma once

#include <string>

#include "distributed/named_groups.h"
#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops {

// A trace may name a group that does not exist, and a real call is then refused anyway.
inline void expect_group_size(const char* argument, int64_t given, std::string_view group) {
  const int size = distributed::size_of_group(std::string(group));
  ANYPU_EXPECT(given > 0 && (size == 0 || size == given), argument, " is ", given, ", but the group has ",
               size, " ranks");
}

}  // namespace anypu::vendor_ops
