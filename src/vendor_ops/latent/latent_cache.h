#pragma once

#include "vendor_ops/framework/operator.h"

// Latent attention has two caches of one head: a normed latent, and a rotated part. `mode` is an operator's
// cache_mode. An int8 cache has a scale, by which its values are multiplied.
namespace anypu::vendor_ops::attention {

// In float32.
Tensor rms_normed(const Tensor& input, const Tensor& gamma, double epsilon);

void check_latent_cache(const char* name, const Tensor& cache, std::string_view mode, const Tensor& scale);

// `name` is that of the slots.
void write_latent(const char* name, const Tensor& cache, std::string_view mode, const Tensor& values,
                  const Tensor& scale, const Tensor& slots);

// What that writes, for the sanitizer.
Tensor latent_part(const Tensor& whole, std::string_view mode, const Tensor& slots);

}  // namespace anypu::vendor_ops::attention
