#include "npu/rules/documented_limits.h"

#include <algorithm>

#include <ATen/core/Tensor.h>

namespace anypu::npu {
namespace {

using Call = c10::ArrayRef<c10::IValue>;

const at::Tensor& tensor_at(Call call, size_t index) { return call[index].toTensor(); }

bool always(Call /*call*/) { return true; }

template <int64_t Rank>
bool rank_above(Call call) {
  return std::ranges::any_of(
      call, [](const c10::IValue& value) { return value.isTensor() && value.toTensor().dim() > Rank; });
}

bool is_float64(Call call) { return tensor_at(call, 0).scalar_type() == at::kDouble; }

bool target_needs_gradient(Call call) { return tensor_at(call, 1).requires_grad(); }

bool has_scale_factors(Call call) { return !call.back().isNone(); }

bool attention_too_large(Call call) {
  const at::Tensor &query = tensor_at(call, 0), &key = tensor_at(call, 1), &value = tensor_at(call, 2);
  if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4) return true;
  return query.size(0) > 2048 || query.size(1) > 256 * key.size(1) ||
         std::max(query.size(2), key.size(2)) > int64_t{512} * 1024 || query.size(3) > 512 ||
         value.size(3) != query.size(3);
}

bool attention_mask_unsupported(Call call) {
  if (call[3].isNone() || rank_above<4>(call) || tensor_at(call, 0).dim() != 4) return false;
  const at::Tensor& mask = tensor_at(call, 3);
  const bool whole = mask.dim() >= 2 && mask.size(-2) == tensor_at(call, 0).size(2) &&
                     mask.size(-1) == tensor_at(call, 1).size(-2);
  const bool heads_without_batch =
      mask.dim() == 4 && mask.size(0) != tensor_at(call, 0).size(0) && mask.size(1) != 1;
  return mask.scalar_type() != at::kBool || !whole || mask.dim() == 3 || heads_without_batch;
}

bool broadcasts_three_ways(Call call) {
  const auto sizes = [&](size_t index) { return tensor_at(call, index).sizes(); };
  return tensor_at(call, 0).scalar_type() == at::kLong && sizes(0) != sizes(1) && sizes(1) != sizes(2) &&
         sizes(0) != sizes(2);
}

// The parameters of a projected LSTM give it a hidden state narrower than its cell state.
bool lstm_projects_or_drops(Call call) {
  const auto states = call[1].toTensorVector();
  return states[0].size(-1) != states[1].size(-1) || call[5].toDouble() > 0;
}

constexpr std::string_view kUnsupported = "It is marked as unsupported.";
constexpr std::string_view kNoScaleFactors = "Scale factors are not supported; give the size.";
constexpr std::string_view kTorch = "torch.md", kNn = "torch-nn.md", kFunctional = "torch-nn-functional.md";

constexpr std::array kLimits = std::to_array<DocumentedLimit>({
    {"aten::gelu", "Only the tanh form exists, and a card computes that instead.", kFunctional,
     [](Call call) { return call[1].toStringView() == "none"; }},
    {"aten::scaled_dot_product_attention",
     "Inputs must be 4-D, with a batch up to 2,048, 256 query heads a key head, a length up to 512K, and one "
     "head size up to 512.",
     kFunctional, attention_too_large},
    {"aten::scaled_dot_product_attention",
     "A mask must be bool, and [L,S], [1,1,L,S], [N,1,L,S] or [N,H,L,S].", kFunctional,
     attention_mask_unsupported},
    {"aten::matmul", "At most 6 dimensions.", kTorch, rank_above<6>},
    {"aten::kron", "At most 4 dimensions.", kTorch, rank_above<4>},
    {"aten::where.self", "Fewer than 8 dimensions.", kTorch, rank_above<7>},
    {"aten::isin.Tensor_Tensor", "At most 7 dimensions, and 8 for the test elements.", kTorch,
     [](Call call) { return tensor_at(call, 0).dim() > 7 || rank_above<8>(call); }},
    {"aten::prelu", "At most 8 dimensions.", kFunctional, rank_above<8>},
    {"aten::copy_", "At most 5 dimensions for int16.", "torch-Tensor.md",
     [](Call call) { return tensor_at(call, 0).scalar_type() == at::kShort && rank_above<5>(call); }},
    {"aten::tile", "At most 4 repeated dimensions.", kTorch,
     [](Call call) {
       return std::ranges::count_if(call[1].toIntVector(), [](int64_t n) { return n > 1; }) > 4;
     }},
    {"aten::repeat_interleave.self_int", "Fewer than 2^22 elements in the result.", kTorch,
     [](Call call) { return tensor_at(call, 0).numel() * call[1].toInt() >= 1 << 22; }},
    {"aten::multilabel_margin_loss_forward", "At most 100,000 elements.", kFunctional,
     [](Call call) { return tensor_at(call, 0).numel() > 100000; }},
    {"aten::fft_rfftn", "Only float32.", "torch-fft.md",
     [](Call call) { return tensor_at(call, 0).scalar_type() != at::kFloat; }},
    {"aten::logaddexp", "No float64.", kTorch, is_float64},
    {"aten::logaddexp2", "No float64.", kTorch, is_float64},
    {"aten::soft_margin_loss", "No float64.", kFunctional, is_float64},
    {"aten::lstm.input", "No proj_size and no dropout.", kNn, lstm_projects_or_drops},
    {"aten::kl_div", "No log_target, and no gradient for the target.", kFunctional,
     [](Call call) { return call[3].toBool() || target_needs_gradient(call); }},
    {"aten::binary_cross_entropy_with_logits", "No gradient for the target.", kNn, target_needs_gradient},
    {"aten::_ctc_loss", "No empty targets.", kFunctional,
     [](Call call) { return std::ranges::count(call[3].toIntVector(), 0) > 0; }},
    {"aten::max_pool3d_with_indices", "The dilation must be 1.", kFunctional,
     [](Call call) {
       return std::ranges::any_of(call[4].toIntVector(), [](int64_t step) { return step != 1; });
     }},
    {"aten::upsample_nearest2d.vec", kNoScaleFactors, kFunctional, has_scale_factors},
    {"aten::upsample_bilinear2d.vec", kNoScaleFactors, kFunctional, has_scale_factors},
    {"aten::upsample_bicubic2d.vec", kNoScaleFactors, kFunctional, has_scale_factors},
    {"aten::native_group_norm_backward", "Backward needs 4-D input and a multiple of 32 groups.", kNn,
     [](Call call) { return tensor_at(call, 1).dim() != 4 || call[8].toInt() % 32 != 0; }},
    {"aten::addcmul", "Three int64 operands cannot all broadcast.", kTorch, broadcasts_three_ways},
    {"aten::rnn_tanh.input", kUnsupported, kNn, always},
    {"aten::rnn_relu.input", kUnsupported, kNn, always},
    {"aten::gru.input", kUnsupported, kNn, always},
    {"aten::_pack_padded_sequence", kUnsupported, kNn, always},
    {"aten::embedding_bag.padding_idx", kUnsupported, kFunctional, always},
    {"aten::pdist", kUnsupported, kFunctional, always},
    {"aten::std_mean.correction", kUnsupported, kTorch, always},
    {"aten::var_mean.correction", kUnsupported, kTorch, always},
    {"aten::nanquantile.scalar", kUnsupported, kTorch, always},
    {"aten::fft_fftshift", kUnsupported, "torch-fft.md", always},
});

}  // namespace

std::span<const DocumentedLimit> documented_limits() { return kLimits; }

}  // namespace anypu::npu
