#include "vendor_ops/cores/communication.h"

#include <c10/util/accumulate.h>

#include "vendor_ops/cores/codes.h"

namespace anypu::vendor_ops::communication {
namespace {

using at::Tensor;
using collectives::DataType;

collectives::Communicator& engine_of(const Group& group) {
  group.engine->set_timeout(group.timeout);
  return *group.engine;
}

std::vector<int64_t> for_each_rank(const Group& group, int64_t count) {
  return std::vector<int64_t>(group.engine->group().size(), count);
}

// Runs of rows of a contiguous CPU tensor, measured in units of so many bytes.
std::vector<collectives::Block> blocks_of(const Tensor& rows, c10::IntArrayRef counts, size_t unit = 1) {
  const size_t row = c10::multiply_integers(rows.sizes().slice(1)) * rows.element_size();
  auto* next = static_cast<std::byte*>(rows.data_ptr());
  std::vector<collectives::Block> blocks;
  for (const int64_t count : counts) {
    blocks.push_back({next, count * row / unit});
    next += count * row;
  }
  return blocks;
}

Tensor rows_like(const Tensor& model, int64_t count) {
  c10::DimVector shape(model.sizes());
  shape[0] = count;
  return model.new_empty(shape);
}

}  // namespace

Tensor sum_over_ranks(const Group& group, const Tensor& values) {
  const Tensor sums = values.to(at::kCPU, at::kFloat).contiguous();
  engine_of(group).all_reduce({sums.data_ptr(), static_cast<size_t>(sums.numel())}, sums.data_ptr(),
                              DataType::kFloat32, collectives::Reduction::kSum);
  return sums.to(values.device());
}

Tensor sum_of_own_rows(const Group& group, const Tensor& values) {
  const Tensor parts = values.to(at::kCPU, at::kFloat).contiguous();
  const Tensor sums = rows_like(parts, parts.size(0) / group.engine->group().size());
  engine_of(group).reduce_scatter(blocks_of(parts, for_each_rank(group, sums.size(0)), sizeof(float)),
                                  {sums.data_ptr(), static_cast<size_t>(sums.numel())}, DataType::kFloat32,
                                  collectives::Reduction::kSum);
  return sums.to(values.device());
}

Tensor gather_rows(const Group& group, const Tensor& rows) {
  const Tensor own = codes::as_plain(rows).cpu().contiguous();
  const Tensor all = rows_like(own, own.size(0) * group.engine->group().size());
  engine_of(group).all_gather({own.data_ptr(), own.nbytes()},
                              blocks_of(all, for_each_rank(group, own.size(0))), DataType::kUInt8);
  return all.to(rows.device()).view(rows.scalar_type());
}

Tensor exchange_rows(const Group& group, const Tensor& rows, c10::IntArrayRef sent,
                     c10::IntArrayRef received) {
  const Tensor outgoing = codes::as_plain(rows).cpu().contiguous();
  const Tensor incoming = rows_like(outgoing, c10::sum_integers(received));
  engine_of(group).all_to_all(blocks_of(outgoing, sent), blocks_of(incoming, received), DataType::kUInt8);
  return incoming.to(rows.device()).view(rows.scalar_type());
}

Tensor exchange_rows(const Group& group, const Tensor& rows) {
  const std::vector<int64_t> ones = for_each_rank(group, 1);
  return exchange_rows(group, rows, ones, ones);
}

}  // namespace anypu::vendor_ops::communication
