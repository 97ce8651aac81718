#include "vendor_ops/layers/schemas.h"

namespace anypu::vendor_ops {
namespace {

template <typename Arguments>
void check_cross_entropy(const Arguments& a, Sizes& sizes) {
  ANYPU_EXPECT(sizes["classes"] > 0, "there must be at least one class");
  ANYPU_EXPECT(a.label_smoothing >= 0 && a.label_smoothing < 1, "label_smoothing must be in [0, 1), but is ",
               a.label_smoothing);
}

// Per-sample tensors are columns, [samples, 1].
struct Targets {
  Targets(const Tensor& target, const Tensor& weight, int64_t count, int64_t ignore_index) {
    const Tensor column = target.to(at::kLong).unsqueeze(1);
    ignored = column == ignore_index;
    classes = column.masked_fill(ignored, 0);
    const Tensor wrong = classes.masked_select((classes < 0) | (classes >= count));
    ANYPU_EXPECT_VALUE(wrong.numel() == 0, "target ", wrong[0].item<int64_t>(), " is out of range for ",
                       count, " classes");
    class_weights = weight.defined() ? as_float(weight) : target.new_ones({count}, at::kFloat);
    weights = class_weights.take(classes).masked_fill_(ignored, 0);
  }
  Tensor ignored;
  Tensor classes;
  Tensor class_weights;
  Tensor weights;
};

Tensors cross_entropy(const NpuCrossEntropyLoss& a) {
  const Targets targets(a.target, a.weight, a.input.size(1), a.ignore_index);
  const Tensor log_prob = a.input.log_softmax(1, at::kFloat);
  Tensor loss = -log_prob.gather(1, targets.classes) * targets.weights;
  if (a.label_smoothing > 0) {
    loss = loss * (1 - a.label_smoothing) -
           log_prob.mv(targets.class_weights).unsqueeze(1) * (a.label_smoothing / log_prob.size(1));
  }
  loss = loss.masked_fill(targets.ignored, 0).squeeze(1);
  if (a.reduction != "none") loss = loss.sum(0, /*keepdim=*/true);
  if (a.reduction == "mean") loss = loss / targets.weights.sum();
  return {loss, log_prob};
}

// A mean divides by the weight of all samples, which no rank of a split call would know.
const Define<NpuCrossEntropyLoss> kCrossEntropy({
    .contract = R"(
        input: float[samples, classes], target: index[samples], weight: any[classes],
        unsupported('the manual rules out the z-loss': return_zloss, lse_square_scale_for_zloss)
        when reduction = 'none', split(samples) -> input[samples], like(input), input[0], input[0]
        when reduction = 'mean' -> input[1], like(input), input[0], input[0]
        when reduction = 'sum', split(samples) -> input[1], like(input), input[0], input[0])",
    .check = check_cross_entropy,
    .reference = cross_entropy,
    .gradient = "npu_cross_entropy_loss_backward(grad_loss=grad[0], log_prob=result[1]) -> input",
});

Tensors cross_entropy_backward(const NpuCrossEntropyLossBackward& a) {
  const Targets targets(a.target, a.weight, a.log_prob.size(1), a.ignore_index);
  Tensor grad = as_float(a.grad_loss).unsqueeze(1);
  if (a.reduction == "mean") grad = grad / targets.weights.sum();
  grad = grad.expand_as(targets.ignored).masked_fill(targets.ignored, 0);

  const Tensor at_target = grad * targets.weights * (1 - a.label_smoothing);
  const Tensor spread = targets.class_weights * (a.label_smoothing / targets.class_weights.size(0));
  const Tensor dx = a.log_prob.to(at::kFloat, /*non_blocking=*/false, /*copy=*/true).exp_();
  dx.mul_(at_target + grad * spread.sum()).scatter_add_(1, targets.classes, -at_target);
  if (a.label_smoothing > 0) dx.addcmul_(grad, spread, -1);
  return {dx};
}

const Define<NpuCrossEntropyLossBackward> kCrossEntropyBackward({
    .contract = R"(
        log_prob: float[samples, classes], target: index[samples], weight: any[classes],
        unsupported('the manual rules out the z-loss': lse_square_scale_for_zloss)
        -> grad_loss[samples, classes]
        when reduction = 'none', grad_loss: float[samples], split(samples)
        when reduction = 'mean', grad_loss: float[1]
        when reduction = 'sum', grad_loss: float[1], split(samples))",
    .check = check_cross_entropy,
    .reference = cross_entropy_backward,
});

const Define<NpuSoftmaxCrossEntropyWithLogits> kSoftLabelEntropy({
    .contract = "input: float[samples, classes], labels: like(input), split(samples) -> input[samples]",
    .reference = [](const auto& a) -> Tensors {
      return {-(a.input.log_softmax(1, at::kFloat) * a.labels).sum(1)};
    },
    .gradient = "npu_softmax_cross_entropy_with_logits_backward(grad=grad[0]) -> input",
});

// As TensorFlow's operator of this name, it takes the labels of a sample to add up to 1.
const Define<NpuSoftmaxCrossEntropyWithLogitsBackward> kSoftLabelEntropyBackward({
    .contract = "input: float[samples, classes], labels: like(input), grad: float[samples], split(samples) "
                "-> like(input)",
    .reference = [](const auto& a) -> Tensors {
      return {(a.input.softmax(1, at::kFloat) - a.labels) * a.grad.unsqueeze(1)};
    },
});

}  // namespace
}  // namespace anypu::vendor_ops
