#pragma once

#include <algorithm>
#include <array>

#include "vendor_ops/attention/infer_kernel.h"
#include "vendor_ops/cores/attention/attention.h"
#include "vendor_ops/cores/attention/layouts.h"

// Reads and checks the layouts of inference attention's tensors.
namespace anypu::vendor_ops::attention {

// X_Y has its inputs in X and its output in Y.
inline constexpr std::array<std::string_view, 14> kInferLayouts{
    "BSH",      "BSND",      "BNSD",    "TND",     "NTD",      "NSD",       "BNSD_BSND",
    "BSH_BNSD", "BSND_BNSD", "NTD_TND", "TND_NTD", "BSH_NBSD", "BSND_NBSD", "BNSD_NBSD"};
inline constexpr int64_t kBlockAlignment = 32;

// What the query and the layout give. It is all that the operators which only allocate look at.
struct QueryShapes {
  explicit QueryShapes(const Infer& a)
      : layout(a.input_layout.substr(0, a.input_layout.find('_'))),
        output_layout(a.input_layout.substr(a.input_layout.find('_') + 1)),
        key_heads(a.num_key_value_heads == 0 ? a.num_heads : a.num_key_value_heads),
        is_paged(a.block_table.defined()) {
    ANYPU_EXPECT(std::ranges::count(kInferLayouts, a.input_layout) == 1, "input_layout must be one of ",
                 c10::Join(", ", kInferLayouts), ", but is '", a.input_layout, "'");
    ANYPU_EXPECT(a.num_heads > 0 && key_heads > 0 && a.num_heads % key_heads == 0, "num_heads, ", a.num_heads,
                 ", must be a positive multiple of num_key_value_heads, ", key_heads);
    expect_rank("query", a.query, layout);
    query = extent_of(a.query, layout, a.num_heads);
    query.heads = a.num_heads;
    expect_shape("query", a.query, shape_in(layout, query));
  }

  bool is_packed() const { return layout.find('T') != std::string_view::npos; }
  std::string_view lse_layout() const { return is_packed() ? "TND" : "BNSD"; }

  // A cache's rank gives its layout, whatever `input_layout` says. NZ cuts D into pieces of C.
  std::string_view layout_of(const Tensor& keys) const {
    if (!is_paged) return layout;
    return keys.dim() == 3 ? "BSH" : keys.dim() == 4 ? "BNSD" : "BNDSC";
  }
  Tensor keys_by_heads(const Tensor& keys) const {
    if (!keys.defined()) return keys;
    return layout_of(keys) == "BNDSC" ? keys.transpose(2, 3) : by_heads(keys, layout_of(keys), key_heads);
  }

  std::string_view layout, output_layout;
  int64_t key_heads;
  bool is_paged;
  Extent query;
};

struct InferShapes : QueryShapes {
  explicit InferShapes(const Infer& a) : QueryShapes(a) {
    if (is_paged) check_paging(a);
    key = checked_keys("key", a.key, {}, query.width);
    if (!is_paged)
      expect_shape("key", a.key, shape_in(layout, {query.batch, key_heads, key.length, key.width}));
    ANYPU_EXPECT(!is_paged || key.length == a.block_size, "block_size is ", a.block_size,
                 ", but the blocks of key, ", a.key.sym_sizes(), ", hold ", key.length, " tokens");
    value_width = checked_keys("value", a.value, key, {}).width;
    ANYPU_EXPECT(!a.sink.defined() || (is_packed() && output_layout == "TND" && value_width <= 128),
                 "learnable_sink needs the layout TND or NTD_TND, and values that are at most 128 wide");
    ANYPU_EXPECT(a.query_rope.defined() == a.key_rope.defined(),
                 "query_rope and key_rope must come together");
    if (!a.key_rope.defined()) return;
    ANYPU_EXPECT(is_paged || !is_packed() || query.width != 512,
                 "TND with rope and a width of 512 needs a block_table");
    const c10::SymInt rope_width = checked_keys("key_rope", a.key_rope, key, {}).width;
    expect_shape("query_rope", a.query_rope,
                 shape_in(layout, {query.batch, query.heads, query.length, rope_width}));
  }

  // With a cache, the key's batch is its blocks.
  Extent key;
  c10::SymInt value_width;

 private:
  void check_paging(const Infer& a) const {
    ANYPU_EXPECT(a.key.dim() >= 3 && a.key.dim() <= 5,
                 "a paged cache must have 3 to 5 dimensions, but key is ", a.key.sym_sizes());
    ANYPU_EXPECT(a.key.dim() != 4 || layout == "BNSD" || is_packed(),
                 "a cache of [blocks, heads, block_size, width] needs a query in BNSD or TND");
    ANYPU_EXPECT(a.block_size > 0 && a.block_size % (kBlockAlignment / a.key.element_size()) == 0,
                 "block_size must be a positive multiple of ", kBlockAlignment / a.key.element_size(),
                 ", but is ", a.block_size);
  }

  Extent checked_keys(const char* name, const Tensor& keys, const std::optional<Extent>& model,
                      const std::optional<c10::SymInt>& width) const {
    const std::string_view own = layout_of(keys);
    expect_rank(name, keys, own);
    Extent extent = extent_of(keys, own, key_heads);
    const bool divides = own.back() != 'H' || keys.sym_size(2) % key_heads == 0;
    if (own.back() == 'C') extent.width *= keys.sym_size(4);
    ANYPU_EXPECT(divides && extent.heads == key_heads && extent.width == width.value_or(extent.width), name,
                 " must hold ", key_heads, " heads", width ? c10::str(" of the query's width, ", *width) : "",
                 ", but has the shape ", keys.sym_sizes(), " in ", own);
    ANYPU_EXPECT(!model || (extent.batch == model->batch && extent.length == model->length), name,
                 " of shape ", keys.sym_sizes(), " must hold the same tokens as key");
    return extent;
  }
};

}  // namespace anypu::vendor_ops::attention
