#include "vendor_ops/framework/operator.h"

namespace anypu::vendor_ops {
namespace {

// The shape of the loss, after checking the arguments that both directions share.
c10::SymInt loss_size(const Call& call, const char* input) {
  const Tensor scores = call.floating(input);
  ANYPU_EXPECT(call, scores.dim() == 2 && scores.sym_size(1) > 0, input,
               " must be [samples, classes], but has the shape ", scores.sym_sizes());
  call.indices("target");
  call.expect_shape("target", {scores.sym_size(0)});
  if (call.tensor("weight").defined()) call.expect_shape("weight", {scores.sym_size(1)});
  const std::string& reduction = call.text("reduction");
  ANYPU_EXPECT(call, reduction == "none" || reduction == "mean" || reduction == "sum",
               "reduction must be 'none', 'mean' or 'sum', but is '", reduction, "'");
  const double smoothing = call.real("label_smoothing");
  ANYPU_EXPECT(call, smoothing >= 0 && smoothing < 1, "label_smoothing must be in [0, 1), but is ",
               smoothing);
  const bool wants_zloss = call.takes("return_zloss") && call.flag("return_zloss");
  ANYPU_EXPECT_SUPPORTED(call, !wants_zloss && call.real("lse_square_scale_for_zloss") == 0,
                         "the z-loss is not supported, as the vendor's manual also says");
  return reduction == "none" ? scores.sym_size(0) : 1;
}

// Per-sample tensors are columns, [samples, 1].
struct Targets {
  Targets(const Call& call, const Tensor& scores) {
    const int64_t count = scores.size(1);
    const Tensor target = call.tensor("target").to(at::kLong).unsqueeze(1);
    ignored = target == call.integer("ignore_index");
    classes = target.masked_fill(ignored, 0);
    const Tensor wrong = classes.masked_select((classes < 0) | (classes >= count));
    ANYPU_EXPECT_VALUE(wrong.numel() == 0, "target ", wrong[0].item<int64_t>(), " is out of range for ",
                       count, " classes");
    const Tensor given = call.tensor("weight");
    class_weights = given.defined() ? as_float(given) : scores.new_ones({count}, at::kFloat);
    weights = class_weights.take(classes).masked_fill_(ignored, 0);
  }
  Tensor ignored;
  Tensor classes;
  Tensor class_weights;
  Tensor weights;
};

Values prepare_cross_entropy(const Call& call) {
  const Tensor input = call.tensor("input");
  return {allocate(input, {loss_size(call, "input")}), allocate(input), allocate(input, {0}),
          allocate(input, {0})};
}

void compute_cross_entropy(const Call& call) {
  const Targets targets(call, call.tensor("input"));
  const Tensor log_prob = call.tensor("input").log_softmax(1, at::kFloat);
  Tensor loss = -log_prob.gather(1, targets.classes) * targets.weights;
  if (const double smoothing = call.real("label_smoothing"); smoothing > 0) {
    loss = loss * (1 - smoothing) -
           log_prob.mv(targets.class_weights).unsqueeze(1) * (smoothing / log_prob.size(1));
  }
  loss = loss.masked_fill(targets.ignored, 0).squeeze(1);
  if (call.text("reduction") != "none") loss = loss.sum();
  if (call.text("reduction") == "mean") loss = loss / targets.weights.sum();
  call.result(0).copy_(loss);
  call.result(1).copy_(log_prob);
}

Values cross_entropy_gradient(const Call& call, const std::vector<Tensor>& grads) {
  return call.call("npu::npu_cross_entropy_loss_backward",
                   {{"grad_loss", grads[0]}, {"log_prob", call.result(1)}});
}

const Define kCrossEntropy({
    .schema =
        "npu_cross_entropy_loss(Tensor input, Tensor target, Tensor? weight=None, str reduction='mean', "
        "int ignore_index=-100, float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0, "
        "bool return_zloss=False) -> (Tensor, Tensor, Tensor, Tensor)",
    .prepare = prepare_cross_entropy,
    .compute = compute_cross_entropy,
    .gradient = {.towards = {"input"},
                 .keeps = {"target", "weight"},
                 .keeps_results = {1},
                 .backward = cross_entropy_gradient},
});

Values prepare_cross_entropy_backward(const Call& call) {
  call.expect_shape("grad_loss", {loss_size(call, "log_prob")});
  return {allocate(call.floating("grad_loss"), call.tensor("log_prob").sym_sizes())};
}

void compute_cross_entropy_backward(const Call& call) {
  const Targets targets(call, call.tensor("log_prob"));
  Tensor grad = as_float(call.tensor("grad_loss")).unsqueeze(1);
  if (call.text("reduction") == "mean") grad = grad / targets.weights.sum();
  grad = grad.expand_as(targets.ignored).masked_fill(targets.ignored, 0);

  const double smoothing = call.real("label_smoothing");
  const Tensor at_target = grad * targets.weights * (1 - smoothing);
  const Tensor spread = targets.class_weights * (smoothing / targets.class_weights.size(0));
  const Tensor dx = call.tensor("log_prob").to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).exp_();
  dx.mul_(at_target + grad * spread.sum()).scatter_add_(1, targets.classes, -at_target);
  if (smoothing > 0) dx.addcmul_(grad, spread, -1);
  call.result(0).copy_(dx);
}

const Define kCrossEntropyBackward({
    .schema =
        "npu_cross_entropy_loss_backward(Tensor grad_loss, Tensor log_prob, Tensor target, "
        "Tensor? weight=None, Tensor? grad_zloss=None, Tensor? lse_for_zloss=None, str reduction='mean', "
        "int ignore_index=-100, float label_smoothing=0.0, float lse_square_scale_for_zloss=0.0) -> Tensor",
    .prepare = prepare_cross_entropy_backward,
    .compute = compute_cross_entropy_backward,
});

}  // namespace
}  // namespace anypu::vendor_ops
