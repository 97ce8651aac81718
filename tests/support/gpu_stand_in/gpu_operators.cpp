// The operators that only a GPU has, or that behave differently there, with its conventions and restrictions.
#include <set>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include "stand_in.h"

namespace stand_in {
namespace {

using at::Tensor;
using Bias = const std::optional<Tensor>&;
using Scale = std::optional<double>;

at::Generator gpu_generator() { return at::globalContext().defaultGenerator(c10::kCUDA); }
bool is_half(const Tensor& tensor) {
  return tensor.scalar_type() == at::kHalf || tensor.scalar_type() == at::kBFloat16;
}

struct Attention {
  Attention(const Tensor& q, const Tensor& k, const Tensor& v, Bias bias, double dropout, bool causal,
            Scale given, const Tensor& seed)
      : like(q),
        group(q.size(1) / k.size(1)),
        scale(given.value_or(1 / std::sqrt(q.size(3)))),
        query(q.to(at::kFloat)),
        key(k.to(at::kFloat).repeat_interleave(group, 1)),
        value(v.to(at::kFloat).repeat_interleave(group, 1)),
        scores(query.matmul(key.mT()) * scale),
        kept(scores.new_ones(scores.sizes())) {
    TORCH_CHECK(q.stride(3) == 1 && k.stride(3) == 1 && v.stride(3) == 1,
                "the last dimension must be contiguous");
    if (causal) scores.masked_fill_(kept.triu(1).to(at::kBool), -INFINITY);
    if (bias && bias->defined()) scores += *bias;
    if (dropout > 0)
      kept.bernoulli_(1 - dropout, at::detail::createCPUGenerator(seed.flatten()[0].item<int64_t>()))
          .div_(1 - dropout);
  }

  Tensor weights(const Tensor& logsumexp) const {
    return (scores - logsumexp.unsqueeze(3)).exp().nan_to_num(0);
  }

  std::pair<Tensor, Tensor> forward() const {
    const Tensor logsumexp = scores.logsumexp(3);
    return {(weights(logsumexp) * kept).matmul(value).to(like.dtype()), logsumexp};
  }

  std::tuple<Tensor, Tensor, Tensor, Tensor> backward(const Tensor& grad, const Tensor& output,
                                                      const Tensor& logsumexp) const {
    const Tensor dy = grad.to(at::kFloat);
    const Tensor dscores = weights(logsumexp) * (dy.matmul(value.mT()) * kept - (dy * output).sum(3, true));
    const auto by_key = [&](const Tensor& all) {
      return all.unflatten(1, {-1, group}).sum(2).to(like.dtype());
    };
    return {(dscores.matmul(key) * scale).to(like.dtype()), by_key(dscores.mT().matmul(query) * scale),
            by_key((weights(logsumexp) * kept).mT().matmul(dy)), dscores.to(like.dtype())};
  }

  const Tensor& like;
  int64_t group;
  double scale;
  Tensor query, key, value, scores, kept;
};

// Results are laid out as PyTorch's Meta kernels say that CUDA's are.
Tensor laid_out_like(const Tensor& result, const Tensor& model) {
  return result.sizes() == model.sizes() ? at::empty_like(model).copy_(result) : result;
}
Tensor position_major(const Tensor& result) { return result.transpose(1, 2).contiguous().transpose(1, 2); }

void check_aligned(Bias bias) {
  for (int dim = 0; bias && bias->defined() && dim < 3; ++dim)
    TORCH_CHECK(bias->size(dim) == 1 || bias->stride(dim) % 4 == 0, "attn_bias is not correctly aligned");
}

// The memory-efficient kernel loads 16 bytes at a time.
bool starts_aligned(const Tensor& heads) {
  return heads.unsafeGetTensorImpl()->has_symbolic_sizes_strides() || heads.numel() == 0 ||
         reinterpret_cast<uintptr_t>(heads.const_data_ptr()) % 16 == 0;
}

Tensor new_seed() {
  return at::scalar_tensor(static_cast<int64_t>(gpu_generator().current_seed()), at::kLong);
}

int64_t choose(const Tensor& q, const Tensor& k, const Tensor& v, Bias bias, double /*dropout*/, bool causal,
               Scale /*scale*/, bool /*grouped*/) {
  const at::Context& flags = at::globalContext();
  const bool dense = q.dim() == 4 && k.dim() == 4 && v.dim() == 4 && q.sym_stride(3) == 1 &&
                     k.sym_stride(3) == 1 && v.sym_stride(3) == 1 && q.sym_size(0) == k.sym_size(0) &&
                     q.sym_size(1) % k.sym_size(1) == 0 && k.sym_size(1) == v.sym_size(1);
  at::SDPBackend choice = at::SDPBackend::math;
  if (dense && flags.userEnabledCuDNNSDP() && is_half(q) && !(bias && bias->requires_grad()))
    choice = at::SDPBackend::cudnn_attention;
  if (dense && flags.userEnabledMemEfficientSDP() && (is_half(q) || q.scalar_type() == at::kFloat) &&
      q.sym_size(1) == k.sym_size(1) && starts_aligned(q) && starts_aligned(k) && starts_aligned(v))
    choice = at::SDPBackend::efficient_attention;
  if (dense && flags.userEnabledFlashSDP() && is_half(q) && !bias && q.sym_size(3) == v.sym_size(3) &&
      (!causal || q.sym_size(2) == k.sym_size(2)))
    choice = at::SDPBackend::flash_attention;
  return static_cast<int64_t>(choice);
}

auto cudnn(const Tensor& q, const Tensor& k, const Tensor& v, Bias bias, bool wants_logsumexp, double dropout,
           bool causal, bool /*debug*/, Scale scale) {
  TORCH_CHECK(is_half(q), "this kernel takes only float16 and bfloat16");
  const auto [output, logsumexp] = Attention(q, k, v, bias, dropout, causal, scale, new_seed()).forward();
  return std::tuple(laid_out_like(output, q), wants_logsumexp ? logsumexp.unsqueeze(3) : Tensor(), Tensor(),
                    Tensor(), q.size(2), k.size(2), new_seed(), new_seed(), Tensor());
}

auto cudnn_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                    const Tensor& output, const Tensor& logsumexp, const Tensor& seed,
                    const Tensor& /*offset*/, const Tensor& bias, const Tensor& /*starts*/,
                    const Tensor& /*key_starts*/, int64_t queries, int64_t keys, double dropout, bool causal,
                    Scale scale) {
  TORCH_CHECK(queries == q.size(2) && keys == k.size(2) && logsumexp.is_contiguous(),
              "these are not the forward call's");
  const auto [dq, dk, dv, dbias] =
      Attention(q, k, v, bias, dropout, causal, scale, seed).backward(grad, output, logsumexp.squeeze(3));
  return std::tuple(laid_out_like(dq, q), laid_out_like(dk, k), laid_out_like(dv, v));
}

auto flash(const Tensor& q, const Tensor& k, const Tensor& v, double dropout, bool causal, bool debug,
           Scale scale) {
  TORCH_CHECK(q.size(3) % 8 == 0, "head_size must be a multiple of 8");
  TORCH_CHECK(!causal || q.size(2) == k.size(2), "the real kernel would align this mask at the bottom right");
  auto results = cudnn(q, k, v, std::nullopt, true, dropout, causal, debug, scale);
  std::get<1>(results) = std::get<1>(results).squeeze(3);
  std::get<6>(results) = at::stack({new_seed().bitwise_xor(7), new_seed().fill_(7)}).view(at::kUInt64);
  std::get<8>(results) = q.new_empty(0);
  return results;
}

auto flash_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                    const Tensor& output, const Tensor& logsumexp, const Tensor& starts,
                    const Tensor& key_starts, int64_t queries, int64_t keys, double dropout, bool causal,
                    const Tensor& seed, const Tensor& offset, Scale scale) {
  TORCH_CHECK(q.size(3) % 8 == 0 && grad.size(3) % 8 == 0 && grad.dtype() == q.dtype(),
              "head_size must be a multiple of 8, and the dtypes the same");
  TORCH_CHECK(seed.scalar_type() == at::kUInt64 && seed.numel() == 2, "this is not the forward call's state");
  // Only both words give the seed.
  const Tensor words = seed.view(at::kLong);
  return cudnn_backward(grad, q, k, v, output, logsumexp.unsqueeze(3), words[0].bitwise_xor(words[1]), offset,
                        Tensor(), starts, key_starts, queries, keys, dropout, causal, scale);
}

auto efficient(const Tensor& q, const Tensor& k, const Tensor& v, Bias bias, bool wants_logsumexp,
               double dropout, bool causal, Scale scale) {
  TORCH_CHECK(starts_aligned(q) && starts_aligned(k) && starts_aligned(v), "misaligned address");
  check_aligned(bias);
  const auto [output, logsumexp] = Attention(q, k, v, bias, dropout, causal, scale, new_seed()).forward();
  const Tensor padded = at::constant_pad_nd(logsumexp, {0, -q.size(2) & 31});
  return std::tuple(position_major(output), wants_logsumexp ? padded : padded.narrow(2, 0, 0), new_seed(),
                    new_seed());
}

auto efficient_backward(const Tensor& grad, const Tensor& q, const Tensor& k, const Tensor& v,
                        const Tensor& bias, const Tensor& output, const Tensor& logsumexp, const Tensor& seed,
                        const Tensor& /*offset*/, double dropout, std::array<bool, 4> wanted, bool causal,
                        Scale scale) {
  check_aligned(bias);
  const auto [dq, dk, dv, dbias] = Attention(q, k, v, bias, dropout, causal, scale, seed)
                                       .backward(grad, output, logsumexp.narrow(2, 0, q.size(2)));
  return std::tuple(position_major(dq), position_major(dk), position_major(dv), wanted[3] ? dbias : Tensor());
}

auto dropout(const Tensor& input, double probability, std::optional<bool> train) {
  const double kept = train.value_or(true) ? 1 - probability : 1;
  const Tensor mask = at::empty_like(input, at::kBool).bernoulli_(kept, gpu_generator());
  return std::tuple(input.mul(mask).mul_(kept == 0 ? 0 : 1 / kept), mask);
}

auto dropout_keeping(const Tensor& input, double kept, const std::optional<at::Generator>& /*generator*/) {
  return dropout(input, 1 - kept, true);
}

}  // namespace

void imitate_arithmetic(const c10::FunctionSchema& schema, torch::jit::Stack& arguments) {
  static const std::set<std::string> kProducts{"aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"};
  static const std::set<std::string> kOnlyFloating{"aten::addmv", "aten::dot", "aten::avg_pool2d",
                                                   "aten::max_pool2d_with_indices"};
  const bool multiplies = kProducts.contains(schema.name()), convolves = schema.name() == "aten::convolution";
  if (!multiplies && !convolves && !kOnlyFloating.contains(schema.name())) return;
  const at::ScalarType dtype = arguments[0].toTensor().scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(!at::isIntegralType(dtype, true), '"', schema.name(),
                              "\" not implemented for '", dtype, "'");
  const auto precision = at::globalContext().float32Precision(
      at::Float32Backend::CUDA, convolves ? at::Float32Op::CONV : at::Float32Op::MATMUL);
  if (!(multiplies || convolves) || dtype != at::kFloat || precision != at::Float32Precision::TF32) return;
  c10::IValue& factor = arguments[1];
  factor = factor.toTensor().resolve_neg().view(at::kInt).bitwise_and(~0x1fff).view(at::kFloat);
}

void define_gpu_operators() {
  // It looks at shapes alone, which may be a compiler's symbolic ones.
  (new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__))
      ->impl("_fused_sdp_choice", choose);
  (new torch::Library(torch::Library::DEF, "stand_in", std::nullopt, __FILE__, __LINE__))
      ->def("_scaled_dot_product_cudnn_attention", cudnn)
      .def("_scaled_dot_product_cudnn_attention_backward", cudnn_backward)
      .def("_scaled_dot_product_flash_attention", flash)
      .def("_scaled_dot_product_flash_attention_backward", flash_backward)
      .def("_scaled_dot_product_efficient_attention", efficient)
      .def("_scaled_dot_product_efficient_attention_backward", efficient_backward)
      .def("native_dropout", dropout)
      .def("_fused_dropout", dropout_keeping);
}

}  // namespace stand_in
