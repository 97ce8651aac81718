#include "npu/planner/dry_plan.h"

#include <ATen/ExpandUtils.h>

#include "npu/dry/footprint.h"
#include "npu/planner/meta_plan.h"

namespace anypu::npu {
namespace {

using torch::jit::Stack;

bool is_mask(const c10::IValue& value) {
  if (!value.isTensor() || !value.toTensor().defined()) return false;
  return value.toTensor().scalar_type() == at::kBool || value.toTensor().scalar_type() == at::kByte;
}

// Operators without a Meta kernel, and the argument that their result is like.
const std::map<std::string_view, int> kResultIsLike{{"aten::_ctc_loss_backward", 1},
                                                    {"aten::_dirichlet_grad", 0},
                                                    {"aten::_masked_softmax", 0},
                                                    {"aten::_masked_softmax_backward", 0},
                                                    {"aten::_sample_dirichlet", 0},
                                                    {"aten::_standard_gamma_grad", 0},
                                                    {"aten::binomial", 0},
                                                    {"aten::multi_margin_loss_backward", 1},
                                                    {"aten::multilabel_margin_loss_backward", 1}};

// Gives the results of those, and of the operators whose shapes depend on values. The stack holds Meta
// tensors.
class ShapeGuesser {
 public:
  ShapeGuesser(const Invocation& invocation, bool counts_masks)
      : info_(invocation.info), real_(invocation.arguments), counts_masks_(counts_masks) {}

  void operator()(Stack& stack) const {
    const std::string& name = info_.schema.name();
    if (name == "aten::index") replace_masks(stack);
    if (name == "aten::_index_put_impl_") return stack.resize(1);
    if (name == "aten::equal" || name == "aten::allclose") return void(stack = {true});
    const Stack results = largest_results(name, stack);
    if (results.empty()) return info_.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
    for (size_t i = 0; i < results.size(); ++i) {
      if (const int given = info_.returned_argument[i]; given >= 0)
        stack[given].toTensor().resize_(results[i].toTensor().sizes());
    }
    stack = results;
  }

 private:
  int64_t selected_by(const at::Tensor& mask) const {
    if (!mask.is_cpu() && !counts_masks_) return mask.numel();
    return alias_of(mask).count_nonzero().item<int64_t>();
  }

  void replace_masks(Stack& stack) const {
    c10::List<std::optional<at::Tensor>> indices;
    const auto given = real_[1].toListRef();
    for (size_t i = 0; i < given.size(); ++i) {
      if (!is_mask(given[i])) {
        indices.push_back(stack[1].toListRef()[i].toOptional<at::Tensor>());
        continue;
      }
      const at::Tensor& mask = given[i].toTensor();
      const at::Tensor places = stack[0].toTensor().new_empty({selected_by(mask)}, at::kLong);
      for (int64_t dim = 0; dim < mask.dim(); ++dim) indices.push_back(places);
    }
    stack[1] = std::move(indices);
  }

  // Empty for an operator that is left to its Meta kernel.
  Stack largest_results(const std::string& name, const Stack& stack) const {
    if (stack.empty() || !stack[0].isTensor()) return {};
    const at::Tensor& self = stack[0].toTensor();
    const auto longs = [&](c10::IntArrayRef sizes) { return self.new_empty(sizes, at::kLong); };
    if (const auto like = kResultIsLike.find(name); like != kResultIsLike.end())
      return {self.new_empty(stack[like->second].toTensor().sizes())};
    if (name.find("_affine_cachemask") != std::string::npos && !name.ends_with("_backward"))
      return {self.new_empty(self.sizes()), self.new_empty(self.sizes(), at::kBool)};
    if (name == "aten::nonzero")
      return {longs({is_mask(self) ? selected_by(real_[0].toTensor()) : self.numel(), self.dim()})};
    if (name == "aten::masked_select") {
      const at::Tensor& mask = real_[1].toTensor();
      const int64_t all = c10::multiply_integers(at::infer_size(self.sizes(), mask.sizes()));
      return {self.new_empty({all == 0 ? 0 : all / mask.numel() * selected_by(mask)})};
    }
    if (name == "aten::bincount") {
      const at::ScalarType weights = stack[1].isTensor() ? stack[1].toTensor().scalar_type() : at::kLong;
      return {self.new_empty({std::max<int64_t>(stack[2].toInt(), 1)}, weights)};
    }
    if (name == "aten::repeat_interleave")
      return {self.new_empty({stack[1].toOptional<int64_t>().value_or(self.numel())})};
    if (name.find("unique") == std::string::npos) return {};
    const std::optional<int> dim = info_.schema.argumentIndexWithName("dim");
    const bool is_flat = !dim || stack[*dim].isNone();
    const int64_t count = is_flat ? self.numel() : self.size(stack[*dim].toInt());
    Stack results{self.new_empty(is_flat ? c10::IntArrayRef(count) : self.sizes()),
                  longs(is_flat ? self.sizes() : c10::IntArrayRef(count)), longs({count})};
    results.resize(info_.returned_argument.size());
    return results;
  }

  const OperatorInfo& info_;
  c10::ArrayRef<c10::IValue> real_;
  bool counts_masks_;
};

bool is_small(const TensorLayout& layout) {
  return layout.numel() * c10::elementSize(layout.dtype) <= runtime::kMostValueBytes;
}

}  // namespace

std::shared_ptr<const Plan> plan_if_large(const Invocation& invocation) {
  const bool takes_small = std::ranges::all_of(invocation.operands, [](const Operand& operand) {
    return is_small(TensorLayout::of(*operand.tensor));
  });
  std::shared_ptr<const Plan> plan;
  try {
    plan = plan_from_meta(invocation, ShapeGuesser(invocation, /*counts_masks=*/false));
  } catch (const std::exception&) {
    // The kernel's own error is the one that programs know.
    if (!takes_small) throw;
  }
  const bool stays_small = plan && takes_small &&
                           std::ranges::all_of(plan->slots, is_small, &Plan::Slot::layout) &&
                           std::ranges::all_of(plan->outputs, is_small, &Plan::Output::layout);
  return stays_small ? nullptr : plan;
}

std::shared_ptr<const Plan> plan_without_values(const Invocation& invocation, bool counts_masks) {
  auto plan = plan_from_meta(invocation, ShapeGuesser(invocation, counts_masks));
  TORCH_CHECK_NOT_IMPLEMENTED(
      plan, "A dry run cannot tell what ", invocation.info.name,
      " returns, since it has no values to run it on. Give the operator a Meta kernel, with "
      "torch.library.register_fake.");
  return plan;
}

}  // namespace anypu::npu
