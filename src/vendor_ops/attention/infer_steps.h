#pragma once

#include "vendor_ops/attention/infer_shapes.h"

// The quantized forms of inference attention: the scales of its caches, queries, products and result.
namespace anypu::vendor_ops::attention {

// The same call with each int32 of the keys and values taken apart into its 8 values of 4 bits. Without
// `copies`, they only have their shapes.
Infer with_nibbles_apart(Infer a, bool copies);
// With one scale for each product.
bool has_int8_queries(const Infer& a);
void check_query_scale(const Infer& a, const InferShapes& shapes);
void check_product_steps(const Infer& a, const InferShapes& shapes);
// Without `arrange` it only checks.
void add_steps(Problem& problem, const Infer& a, const InferShapes& shapes, bool arrange);
void scale_latent_queries(Problem& problem, const Infer& a, const InferShapes& shapes);
Tensor quantized_result(const Infer& a, const Tensor& result);

}  // namespace anypu::vendor_ops::attention
