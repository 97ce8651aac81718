#pragma once

#include <vector>

#include <ATen/core/Tensor.h>

// Runs of rows that belong to one expert each. They may leave rows over at the end.
namespace anypu::vendor_ops {

// The values of `group_list_type`.
enum GroupListType : int64_t { kTotals, kSizes, kGroupAndSize };

struct RowGroup {
  int64_t index;
  int64_t begin;
  int64_t size;
};
using RowGroups = std::vector<RowGroup>;

std::vector<int64_t> integers_in(const at::Tensor& tensor);

// Throws unless the list, which is the argument `name`, divides at most `length` rows.
RowGroups read_groups(const char* name, c10::IntArrayRef list, int64_t type, int64_t length);
// Without a list, all rows are one group.
RowGroups read_groups(const char* name, const at::Tensor& list, int64_t type, int64_t length);

inline int64_t rows_in(const RowGroups& groups) {
  return groups.empty() ? 0 : groups.back().begin + groups.back().size;
}

// For each of `length` rows, its group's row of the table, or zeros. The table may have any rank.
at::Tensor for_each_row(const at::Tensor& table, const RowGroups& groups, int64_t length);

}  // namespace anypu::vendor_ops
