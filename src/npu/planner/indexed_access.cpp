#include "npu/planner/indexed_access.h"

#include <map>

#include "npu/launch/selection.h"

namespace anypu::npu {
namespace {

// The operator that reads the same elements.
enum class Indexing { kIndexSelect, kIndex, kGather, kTake, kMaskedSelect };

const std::map<std::string_view, Indexing> kIndexingOperators{
    {"aten::index_select", Indexing::kIndexSelect},
    {"aten::index_copy_", Indexing::kIndexSelect},
    {"aten::index_add_", Indexing::kIndexSelect},
    {"aten::index_fill_", Indexing::kIndexSelect},
    {"aten::index_reduce_", Indexing::kIndexSelect},
    {"aten::index", Indexing::kIndex},
    {"aten::_index_put_impl_", Indexing::kIndex},
    {"aten::gather", Indexing::kGather},
    {"aten::scatter_", Indexing::kGather},
    {"aten::scatter_add_", Indexing::kGather},
    {"aten::scatter_reduce_", Indexing::kGather},
    {"aten::take", Indexing::kTake},
    {"aten::put_", Indexing::kTake},
    {"aten::masked_select", Indexing::kMaskedSelect},
    {"aten::masked_fill_", Indexing::kMaskedSelect},
    {"aten::masked_scatter_", Indexing::kMaskedSelect}};

at::Tensor pick_elements(Indexing indexing, int64_t dim, const at::Tensor& from,
                         const std::vector<at::Tensor>& indices) {
  switch (indexing) {
    case Indexing::kIndexSelect:
      return from.index_select(dim, indices[0]);
    case Indexing::kGather:
      return from.gather(dim, indices[0]);
    case Indexing::kTake:
      return from.take(indices[0]);
    case Indexing::kMaskedSelect:
      return from.masked_select(indices[0]);
    case Indexing::kIndex:
      break;
  }
  c10::List<std::optional<at::Tensor>> list;
  for (const at::Tensor& index : indices) list.push_back(index);
  return from.index(list);
}

}  // namespace

std::shared_ptr<runtime::Selection> select_indexed_elements(const Invocation& invocation,
                                                            const runtime::Stream& stream) {
  const auto found = kIndexingOperators.find(invocation.info.schema.name());
  if (found == kIndexingOperators.end() || invocation.operands[0].on_host) return nullptr;
  const bool has_dim = invocation.arguments[1].isInt();
  const int64_t dim = has_dim ? invocation.arguments[1].toInt() : 0;
  const c10::IValue& given = invocation.arguments[has_dim ? 2 : 1];
  std::vector<at::Tensor> indices;
  for (const c10::IValue& index : given.isList() ? given.toListRef() : c10::ArrayRef(given))
    indices.push_back(index.isTensor() ? index.toTensor() : at::Tensor());
  return select_elements(
      stream, *invocation.operands[0].tensor, std::move(indices),
      [indexing = found->second, dim](const at::Tensor& from, const std::vector<at::Tensor>& copies) {
        return pick_elements(indexing, dim, from, copies);
      });
}

}  // namespace anypu::npu
