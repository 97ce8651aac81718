#include "vendor_ops/cores/row_groups.h"

#include <array>

#include "vendor_ops/framework/checks.h"

namespace anypu::vendor_ops {

std::vector<int64_t> integers_in(const at::Tensor& tensor) {
  const at::Tensor values = tensor.to(at::kCPU, at::kLong).contiguous();
  return {values.const_data_ptr<int64_t>(), values.const_data_ptr<int64_t>() + values.numel()};
}

RowGroups read_groups(const char* name, c10::IntArrayRef list, int64_t type, int64_t length) {
  const bool pairs = type == kGroupAndSize;
  const int64_t count = std::ssize(list) / (pairs ? 2 : 1);
  RowGroups groups;
  for (int64_t i = 0, begin = 0; i < count; ++i) {
    const int64_t value = list[pairs ? 2 * i + 1 : i];
    const int64_t base = type == kTotals ? begin : 0;
    const int64_t index = pairs ? list[2 * i] : i;
    ANYPU_EXPECT_VALUE(value >= base && value - base <= length - begin && index >= 0 && index < count, name,
                       " ", list, ", read as ",
                       std::array{"running totals", "sizes", "(group, size) pairs"}[type],
                       ", does not divide ", length, " rows among ", count, " groups");
    groups.push_back({index, begin, value - base});
    begin += value - base;
  }
  return groups;
}

RowGroups read_groups(const char* name, const at::Tensor& list, int64_t type, int64_t length) {
  return list.defined() ? read_groups(name, integers_in(list), type, length) : RowGroups{{0, 0, length}};
}

at::Tensor for_each_row(const at::Tensor& table, const RowGroups& groups, int64_t length) {
  if (groups.empty()) return table.new_zeros({length, 1});
  const at::Tensor rows = table.reshape({std::ssize(groups), table.numel() / std::ssize(groups)});
  const at::Tensor result = rows.new_zeros({length, rows.size(1)});
  for (const auto [index, begin, size] : groups) result.narrow(0, begin, size).copy_(rows[index]);
  return result;
}

}  // namespace anypu::vendor_ops
