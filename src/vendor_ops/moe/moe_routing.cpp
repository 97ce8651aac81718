#include <ATen/ops/arange.h>

#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {
namespace {

constexpr int64_t kMaxExperts = 10240;
enum CountForm : int64_t { kRunningTotals, kCounts, kExpertAndCount };

struct Routing {
  explicit Routing(const Call& call)
      : experts(call.integer("expert_num")),
        capacity(call.integer("expert_capacity")),
        padded(call.integer("drop_pad_mode") == 1),
        count_form(call.integer("expert_tokens_num_type")) {
    const std::vector<int64_t> range = call.integers("active_expert_range");
    ANYPU_EXPECT(call, range.empty() || range.size() == 2, "active_expert_range must be [start, end]");
    const int64_t limit = experts > 0 ? experts : kMaxExperts;
    start = range.empty() ? 0 : range[0];
    end = range.empty() ? limit : range[1];
    ANYPU_EXPECT(call, 0 <= start && start < end && end <= limit, "active_expert_range [", start, ", ", end,
                 ") must lie within the ", limit, " experts");
    counted = experts > 0 || !range.empty() ? end - start : 0;
  }

  int64_t experts;
  int64_t capacity;
  bool padded;
  int64_t count_form;
  int64_t start;
  int64_t end;
  int64_t counted;
};

Values prepare_routing(const Call& call) {
  const Tensor x = call.tensor("x");
  if (x.scalar_type() != at::kChar) call.floating("x");
  const Tensor choices = call.indices("expert_idx");
  ANYPU_EXPECT(call, x.dim() == 2 && choices.dim() == 2 && x.sym_size(0) == choices.sym_size(0),
               "x must be [tokens, width] and expert_idx [tokens, choices], but they are ", x.sym_sizes(),
               " and ", choices.sym_sizes());
  ANYPU_EXPECT_SUPPORTED(call, call.integer("quant_mode") == -1, "anypu lacks the quantized modes");
  call.expect_absent({"offset", "x_dtype"}, "anypu lacks the quantized modes");
  if (call.tensor("scale").defined()) call.expect_shape("scale", {x.sym_size(0)});
  for (const char* name : {"drop_pad_mode", "row_idx_type"}) {
    ANYPU_EXPECT(call, call.integer(name) == 0 || call.integer(name) == 1, name, " must be 0 or 1");
  }
  const Routing routing(call);
  ANYPU_EXPECT(call, routing.count_form >= kRunningTotals && routing.count_form <= kExpertAndCount,
               "expert_tokens_num_type must be 0, 1 or 2");
  const bool pairs = routing.count_form == kExpertAndCount;
  ANYPU_EXPECT(call,
               routing.experts > 0 || !(routing.padded || pairs ||
                                        (call.flag("expert_tokens_num_flag") && routing.counted == 0)),
               "expert_num is required to count or pad the experts");
  ANYPU_EXPECT(call, !routing.padded || (routing.capacity > 0 && call.integer("row_idx_type") == 0),
               "drop_pad_mode=1 needs a positive expert_capacity and row_idx_type=0");

  c10::SymInt rows = choices.sym_numel();
  if (call.integer("active_num") > 0) rows = rows.min(call.integer("active_num"));
  if (routing.padded) rows = routing.experts * routing.capacity;
  return {routing.padded ? allocate(x, {routing.experts, routing.capacity, x.sym_size(1)})
                         : allocate(x, {rows, x.sym_size(1)}),
          allocate(x, {choices.sym_numel()}, at::kInt),
          pairs ? allocate(x, {routing.experts, 2}, at::kLong) : allocate(x, {routing.counted}, at::kLong),
          allocate(x, {rows}, at::kFloat)};
}

void write_counts(const Routing& routing, const Tensor& counts, const Tensor& result) {
  if (routing.count_form != kExpertAndCount) {
    result.copy_((routing.count_form == kCounts ? counts : counts.cumsum(0)).narrow(0, 0, routing.counted));
    return;
  }
  const Tensor used = counts.nonzero().squeeze(1);
  const Tensor listed = result.zero_().narrow(0, 0, used.size(0));
  listed.select(1, 0).copy_(used + routing.start);
  listed.select(1, 1).copy_(counts.take(used));
}

void compute_routing(const Call& call) {
  const Routing routing(call);
  const Tensor choices = call.tensor("expert_idx");
  const int64_t range = routing.end - routing.start;
  const Tensor shifted = choices.flatten().to(at::kLong) - routing.start;
  // Inactive choices sort last.
  const Tensor keys = shifted.masked_fill((shifted < 0) | (shifted >= range), range);
  const Tensor counts = keys.bincount({}, range + 1).narrow(0, 0, range);
  write_counts(routing, counts, call.result(2));

  const int64_t active = counts.sum().item<int64_t>();
  Tensor order = keys.argsort(/*stable=*/true, 0, /*descending=*/false).narrow(0, 0, active);
  Tensor rows = at::arange(active, order.options());
  if (routing.padded) {
    const Tensor experts = keys.take(order);
    const Tensor places = rows - (counts.cumsum(0) - counts).take(experts);
    const Tensor fits = places < routing.capacity;
    rows = ((experts + routing.start) * routing.capacity + places).masked_select(fits);
    order = order.masked_select(fits);
  }
  const bool inverse = call.integer("row_idx_type") == 0;
  call.result(1).fill_(-1).index_copy_(0, inverse ? order : rows, (inverse ? rows : order).to(at::kInt));

  const int64_t written = std::min(rows.size(0), call.result(3).size(0));
  const Tensor sources = order.narrow(0, 0, written).floor_divide(std::max<int64_t>(1, choices.size(1)));
  rows = rows.narrow(0, 0, written);
  call.result(0).zero_().flatten(0, -2).index_copy_(0, rows, call.tensor("x").index_select(0, sources));
  call.result(3).zero_();
  if (const Tensor scale = call.tensor("scale"); scale.defined()) {
    call.result(3).index_copy_(0, rows, as_float(scale).take(sources));
  }
}

const Define kInitRouting({
    .schema =
        "npu_moe_init_routing_v2(Tensor x, Tensor expert_idx, *, Tensor? scale=None, Tensor? offset=None, "
        "int active_num=-1, int expert_capacity=-1, int expert_num=-1, int drop_pad_mode=0, "
        "int expert_tokens_num_type=0, bool expert_tokens_num_flag=False, int quant_mode=-1, "
        "int[2] active_expert_range=[], int row_idx_type=0, int? x_dtype=None) "
        "-> (Tensor, Tensor, Tensor, Tensor)",
    .prepare = prepare_routing,
    .compute = compute_routing,
});

}  // namespace
}  // namespace anypu::vendor_ops
