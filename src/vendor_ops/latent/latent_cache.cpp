#include "vendor_ops/latent/latent_cache.h"

#include "vendor_ops/cores/attention/cache.h"

namespace anypu::vendor_ops::attention {
namespace {

// An NZ cache has the plain one's shape, and only its bytes are in another order.
Tensor latent_slots_view(const Tensor& cache, std::string_view mode) {
  if (mode == "Norm") return cache.transpose(1, 2);
  if (!mode.ends_with("NZ")) return cache;
  const int64_t piece = nz_piece(cache), size = cache.size(1), step = cache.stride(3);
  return cache.as_strided({cache.size(0), size, cache.size(3) / piece, piece},
                          {cache.stride(0), piece * step, size * piece * step, step});
}

}  // namespace

Tensor rms_normed(const Tensor& input, const Tensor& gamma, double epsilon) {
  const Tensor x = as_float(input);
  return x * (x.square().mean(-1, /*keepdim=*/true) + epsilon).rsqrt() * gamma;
}

void check_latent_cache(const char* name, const Tensor& cache, std::string_view mode, const Tensor& scale) {
  const c10::SymInt width = cache.sym_size(3);
  ANYPU_EXPECT(cache.sym_numel() > 0, name, " cannot be empty");
  ANYPU_EXPECT(scale.defined() == (cache.scalar_type() == at::kChar), name,
               " needs a scale if it is int8, and takes none otherwise");
  ANYPU_EXPECT(!scale.defined() || scale.sym_numel() == 1 || scale.sym_numel() == width, "the scale of ",
               name, " must hold 1 or ", width, " values, but has the shape ", scale.sym_sizes());
  ANYPU_EXPECT(!mode.ends_with("NZ") ||
                   (width % nz_piece(cache) == 0 && cache.sym_stride(3) == 1 && cache.sym_stride(1) == width),
               "in the NZ layout ", name, " needs contiguous blocks, and a width that is a multiple of ",
               nz_piece(cache));
}

void write_latent(const char* name, const Tensor& cache, std::string_view mode, const Tensor& values,
                  const Tensor& scale, const Tensor& slots) {
  const Tensor stored = scale.defined() ? (values * scale.flatten()).round().clamp(-128, 127) : values;
  write_slots(name, latent_slots_view(cache, mode), stored.flatten(0, -2).to(cache.scalar_type()), slots);
}

// `whole` lacks the cache's dtype, on which the NZ layout depends, so there it gives whole blocks.
Tensor latent_part(const Tensor& whole, std::string_view mode, const Tensor& slots) {
  if (!mode.ends_with("NZ")) return read_slots(latent_slots_view(whole, mode), slots);
  return read_slots(whole.unsqueeze(1), slots.floor_divide(whole.size(1)));
}

}  // namespace anypu::vendor_ops::attention
