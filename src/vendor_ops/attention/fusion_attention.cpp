#include "npu/kernels/generator.h"
#include "vendor_ops/cores/attention/problem.h"
#include "vendor_ops/cores/attention/tiles.h"
#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops::attention {
namespace {

// Zero on the meta device, as with the vendor.
int64_t count_scores(const Call& call, const Shapes& shapes) {
  if (call.tensor("query").storage().device_type() == at::kMeta) return 0;
  int64_t count = 0;
  for (const Sequence& sequence : sequences_of(call, shapes)) count += sequence.queries * sequence.keys;
  return count * shapes.heads;
}

Values prepare_forward(const Call& call) {
  const Shapes shapes(call);
  const Tensor query = call.tensor("query");
  const int64_t scores = count_scores(call, shapes);
  int64_t seed = call.integer("seed");
  int64_t offset = call.integer("offset");
  if (call.real("keep_prob") < 1 && scores > 0) {
    const RandomDraw draw = draw_from(default_generator(query.device().index()), nullptr);
    seed = static_cast<int64_t>(draw.seed);
    offset = static_cast<int64_t>(draw.offset);
  }
  const Tensor max = allocate(query, shapes.statistics(), at::kFloat);
  return {allocate(query, shapes.output()), max, allocate(max), allocate(query, {0}), seed, offset, scores};
}

Values attention_gradient(const Call& call, const std::vector<Tensor>& grads) {
  return call.call("npu::npu_fusion_attention_grad", {{"dy", grads[0]},
                                                      {"attention_in", call.result(0)},
                                                      {"softmax_max", call.result(1)},
                                                      {"softmax_sum", call.result(2)},
                                                      {"scale_value", call["scale"]},
                                                      {"seed", call.results[4]},
                                                      {"offset", call.results[5]},
                                                      {"numels", call.results[6]}});
}

const Define kAttention({
    .schema =
        "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
        "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., "
        "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, "
        "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, "
        "bool gen_mask_parallel=True, bool sync=False, str softmax_layout=\"\", Tensor? sink=None, "
        "Tensor? dropout_mask=None, int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, "
        "int)",
    .prepare = prepare_forward,
    .compute = compute_forward,
    .gradient = {.towards = {"query", "key", "value", "pse", "sink"},
                 .keeps = {"query", "key", "value", "pse", "sink", "atten_mask"},
                 .keeps_results = {0, 1, 2},
                 .backward = attention_gradient},
    .random = true,
});

Values prepare_backward(const Call& call) {
  const Shapes shapes(call);
  for (const char* name : {"dy", "attention_in"}) {
    call.floating(name);
    call.expect_shape(name, shapes.output());
  }
  for (const char* name : {"softmax_max", "softmax_sum"}) {
    call.floating(name);
    call.expect_shape(name, shapes.statistics());
  }
  // A traced graph holds the meta device's zeros in place of the seed, and would drop other entries.
  const int64_t scores = count_scores(call, shapes);
  ANYPU_EXPECT(call, call.real("keep_prob") == 1 || scores == 0 || call.integer("numels") == scores,
               "dropout needs the seed, offset and numels that the forward call returned, but numels is ",
               call.integer("numels"), " and not ", scores);
  const Tensor query = call.tensor("query");
  const Tensor pse = call.tensor("pse");
  const Tensor sink = call.tensor("sink");
  return {allocate(query), allocate(call.tensor("key")), allocate(call.tensor("value")),
          pse.defined() ? allocate(pse) : Tensor(),
          sink.defined() ? allocate(sink) : allocate(query, {0}, at::kFloat)};
}

const Define kAttentionGrad({
    .schema =
        "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, "
        "str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, "
        "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, "
        "Tensor? attention_in=None, float scale_value=1., float keep_prob=1., int pre_tockens=2147483647, "
        "int next_tockens=2147483647, int inner_precise=0, int seed=0, int offset=0, int numels=0, "
        "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, "
        "bool gen_mask_parallel=True, bool sync=False, str softmax_layout=\"\", Tensor? sink=None) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    .prepare = prepare_backward,
    .compute = compute_backward,
});

}  // namespace
}  // namespace anypu::vendor_ops::attention
