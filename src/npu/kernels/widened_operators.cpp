#include "npu/kernels/widened_operators.h"

#include <map>

#include "base/text.h"

namespace anypu::npu {
namespace {

// tests/python/conformance/precision.py finds these, by comparing every kernel with float64.
constexpr std::string_view kWidenedPlainly =
    // Products that the executor does not take apart itself.
    "addbmm addr dot vdot _addmm_activation conv_tbc convolution _convolution convolution_backward "
    "_slow_conv2d_forward _slow_conv2d_backward slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d "
    "slow_conv_transpose2d slow_conv_transpose3d "
    // Pooling and sampling.
    "avg_pool2d_backward avg_pool3d avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d "
    "adaptive_avg_pool3d _adaptive_avg_pool3d_backward adaptive_max_pool2d_backward "
    "adaptive_max_pool3d_backward "
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward fractional_max_pool2d "
    "fractional_max_pool3d fractional_max_pool2d_backward fractional_max_pool3d_backward grid_sampler_2d "
    "grid_sampler_2d_backward grid_sampler_3d grid_sampler_3d_backward _upsample_bilinear2d_aa "
    "_upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward "
    "upsample_linear1d upsample_linear1d_backward upsample_bilinear2d upsample_bilinear2d_backward "
    "upsample_trilinear3d upsample_trilinear3d_backward "
    // Scatters, and the gradients that are such.
    "index_add index_reduce scatter_add scatter_reduce _embedding_bag_backward _embedding_bag_dense_backward "
    "col2im unfold_backward reflection_pad1d_backward reflection_pad2d_backward reflection_pad3d_backward "
    "replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward "
    // Losses and distances.
    "binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits mse_loss "
    "mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward "
    "soft_margin_loss nll_loss_forward "
    "soft_margin_loss_backward nll_loss2d_forward _ctc_loss _ctc_loss_backward "
    "multilabel_margin_loss_forward multi_margin_loss multi_margin_loss_backward "
    "_cdist_forward _cdist_backward _euclidean_dist "
    // The rest.
    "logit_backward polygamma prod trace histc histogram linspace logspace linalg_matrix_exp "
    "rrelu_with_noise _add_relu";

std::map<std::string_view, Widening> list_widenings() {
  const Widening attention{.mixed = {"attn_mask", "logsumexp"}, .results = {"query", "float32"}};
  // As on every accelerator, a norm's statistics are float32.
  const Widening norm{.mixed = {"weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd"},
                      .results = {"input", "float32", "float32"},
                      .left_narrow = {"input"}};
  const Widening norm_backward{.mixed = {"weight", "bias", "mean", "rstd", "running_mean", "running_var",
                                         "save_mean", "save_invstd", "save_var"},
                               .results = {"input", "weight", "weight"}};
  const Widening softmax{.only_between_dtypes = true};
  Widening batch_norm_backward = norm_backward;
  batch_norm_backward.left_narrow = {"input", "grad_out"};
  std::map<std::string_view, Widening> all{
      {"_scaled_dot_product_flash_attention_for_cpu", attention},
      {"_scaled_dot_product_flash_attention_for_cpu_backward", {.mixed = attention.mixed}},
      {"native_layer_norm", {.mixed = norm.mixed, .results = norm.results}},
      {"native_batch_norm", norm},
      {"_native_batch_norm_legit", norm},
      {"_batch_norm_with_update", norm},
      {"native_group_norm", {.mixed = norm.mixed, .results = norm_backward.results}},
      {"native_layer_norm_backward", norm_backward},
      {"native_batch_norm_backward", batch_norm_backward},
      {"batch_norm_backward", batch_norm_backward},
      {"native_group_norm_backward", norm_backward},
      {"_index_put_impl", {.only_with = "accumulate"}},
      {"div", {.only_with = "rounding_mode"}},
      {"pow", {.only_with = "exponent"}},
      {"_softmax", softmax},
      {"_log_softmax", softmax},
      {"_softmax_backward_data", softmax},
      {"_log_softmax_backward_data", softmax},
      {"linalg_qr", {.only_float16 = true}},
      {"_pdist_forward", {.only_float16 = true}},
      {"put", {.only_with = "accumulate"}},
      {"scatter", {.only_with = "reduce"}},
  };
  for (const std::string_view name : split(kWidenedPlainly, ' ')) all.emplace(name, Widening());
  return all;
}

}  // namespace

const Widening* widening_of(std::string_view name) {
  static const auto& all = *new std::map(list_widenings());
  constexpr std::string_view kNamespace = "aten::";
  if (!name.starts_with(kNamespace)) return nullptr;
  name.remove_prefix(kNamespace.size());
  if (name.ends_with('_')) name.remove_suffix(1);
  const auto found = all.find(name);
  return found == all.end() ? nullptr : &found->second;
}

}  // namespace anypu::npu
