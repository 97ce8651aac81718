#include <ATen/ops/arange.h>

#include "vendor_ops/cores/attention/rotation.h"
#include "vendor_ops/latent/latent_cache.h"
#include "vendor_ops/latent/schemas.h"

namespace anypu::vendor_ops::attention {
namespace {

using NormAndCache = NpuKvRmsnormRopeCache;

bool has_runs(const NormAndCache& a) { return a.cache_mode.starts_with("PA_BLK"); }

void check_norm_and_cache(const NormAndCache& a, Sizes& sizes) {
  ANYPU_EXPECT(a.kv.sym_numel() > 0, "kv cannot be empty");
  ANYPU_EXPECT(sizes["width"] == sizes["latent"] + sizes["pairs"] * 2,
               "kv must be as wide as gamma and cos together, but is ", a.kv.sym_sizes());
  ANYPU_EXPECT(sizes["steps"] == 1 || sizes["steps"] == sizes["length"], "cos must have 1 or ",
               sizes["length"], " positions, but has the shape ", a.cos.sym_sizes());
  check_latent_cache("k_cache", a.k_cache, a.cache_mode, a.k_rope_scale);
  check_latent_cache("ckv_cache", a.ckv_cache, a.cache_mode, a.c_kv_scale);
  const c10::SymInt run = has_runs(a) ? sizes["block_size"] : 1;
  const c10::SymInt count = sizes["batch"] * ((sizes["length"] + run - 1) / run);
  ANYPU_EXPECT(a.index.sym_numel() == count, "index must hold ", count, " places, but has the shape ",
               a.index.sym_sizes());
}

// One for each token. Under 'Norm' a sequence's cache is its block, and a row past its end gives a slot past
// all.
Tensor latent_slots(const NormAndCache& a) {
  const int64_t batch = a.kv.size(0), length = a.kv.size(2);
  const Tensor index = a.index.reshape({batch, -1});
  if (a.cache_mode == "Norm") {
    const int64_t rows = a.k_cache.size(2);
    const Tensor slots = index + at::arange(batch, index.options()).unsqueeze(1) * rows;
    return slots.where(index < rows, index + batch * rows).where(index >= 0, index).flatten();
  }
  if (!has_runs(a)) return index.flatten();
  const int64_t size = a.k_cache.size(1);
  const Tensor tokens = at::arange(length, index.options());
  return (index.floor_divide(size).index_select(1, tokens.floor_divide(size)) * size + tokens.remainder(size))
      .flatten();
}

const Define<NormAndCache> kNormAndCache({
    .contract = R"(
        unsupported('anypu lacks offsets': k_rope_offset, c_kv_offset), unsupported('anypu lacks separate values': v),
        kv: float[batch, 1, length, width], gamma: kv[latent], cos: kv[batch, 1, steps, 2*pairs], sin: like(cos),
        index: int64, k_rope_scale: float32, c_kv_scale: float32
        -> kv[batch, 1, length, 2*pairs], kv[batch, 1, length, latent]
        when cache_mode = 'Norm', k_cache: kv|int8[batch, 1, block_size, 2*pairs], ckv_cache: kv|int8[batch, 1, block_size, latent]
        when cache_mode = 'PA'|'PA_BNSD'|'PA_NZ'|'PA_BLK_BNSD'|'PA_BLK_NZ',
          k_cache: kv|int8[blocks, block_size, 1, 2*pairs], ckv_cache: kv|int8[blocks, block_size, 1, latent])",
    .check = check_norm_and_cache,
    .reference = [](const auto& a) -> Tensors {
      const int64_t width = a.gamma.size(0);
      const Tensor latent = rms_normed(a.kv.narrow(3, 0, width), a.gamma, a.epsilon);
      const Tensor rope = rotated_apart(a.kv.slice(3, width), a.cos, a.sin), slots = latent_slots(a);
      write_latent("index", a.k_cache, a.cache_mode, rope, a.k_rope_scale, slots);
      write_latent("index", a.ckv_cache, a.cache_mode, latent, a.c_kv_scale, slots);
      return {rope, latent};
    },
    .picks = [](const auto& a,
                const Tensor& whole) { return latent_part(whole, a.cache_mode, latent_slots(a)); },
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
