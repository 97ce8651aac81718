// Differentiates a reference inside a kernel. PyTorch's engine cannot do it there: it would run other nodes
// of the program's own backward pass on this thread, and it knows the streams of only one kind of
// accelerator. So this file walks the graph itself.

#include "vendor_ops/framework/derived_gradients.h"

#include <map>

#include <ATen/SavedTensorHooks.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>

#include "vendor_ops/framework/registry.h"

namespace anypu::vendor_ops {
namespace {

using torch::autograd::Edge;
using torch::autograd::Node;

// A node computes only what the backward pass that this thread is in, if any, needs. That pass knows nothing
// of this graph, so the node is made to lead to something that the pass does need.
void make_every_gradient_wanted(Node& node) {
  const auto* needs = torch::autograd::get_current_graph_task_exec_info();
  if (needs == nullptr) return;
  for (const auto& [other, need] : *needs) {
    if (!need.should_execute()) continue;
    for (Edge& edge : node.next_edges()) {
      if (edge.is_valid()) edge.function = other->getptr();
    }
    return;
  }
}

class Backpropagation {
 public:
  void add(const Edge& edge, const Tensor& grad) {
    if (!edge.is_valid() || !grad.defined()) return;
    Waiting& waiting = edge.function->num_outputs() == 0 ? leaves_[edge.function.get()]
                                                         : waiting_[edge.function->sequence_nr()];
    waiting.node = edge.function;
    waiting.grads.resize(edge.function->num_inputs());
    Tensor& total = waiting.grads[edge.input_nr];
    total = total.defined() ? total + grad : grad;
  }

  // A node is younger than all that it leads to, so the youngest has all its gradients.
  void run() {
    while (!waiting_.empty()) {
      Waiting next = std::move(waiting_.extract(std::prev(waiting_.end())).mapped());
      const torch::autograd::edge_list edges = next.node->next_edges();
      make_every_gradient_wanted(*next.node);
      Tensors grads = (*next.node)(std::move(next.grads));
      // This also sums over what was broadcast, and rounds.
      torch::autograd::validate_outputs(edges, grads, [](const std::string& message) { return message; });
      for (size_t i = 0; i < edges.size(); ++i) add(edges[i], grads[i]);
    }
  }

  Tensor gradient_of(const Tensor& leaf) const {
    const auto found = leaves_.find(torch::autograd::impl::gradient_edge(leaf).function.get());
    return found == leaves_.end() ? at::zeros_like(leaf.detach()) : found->second.grads[0];
  }

 private:
  struct Waiting {
    decltype(Edge::function) node;
    Tensors grads;
  };

  std::map<uint64_t, Waiting> waiting_;
  std::map<const Node*, Waiting> leaves_;
};

// Autograd cannot save an alias that was made in inference mode.
c10::IValue saveable(const c10::IValue& value) {
  if (value.isTensorList()) {
    Tensors members = value.toTensorVector();
    for (Tensor& member : members) member = saveable(member).toTensor();
    return members;
  }
  if (!value.isTensor() || !value.toTensor().defined()) return value;
  return value.toTensor().is_inference() ? value.toTensor().clone() : value.toTensor().detach();
}

// Runs the work with autograd, and without saved-tensor hooks: those of activation checkpointing would be on
// if it runs on the calling thread.
Tensors with_plain_autograd(c10::function_ref<Tensors()> work) {
  const c10::InferenceMode with_autograd(false);
  // NOLINTNEXTLINE(performance-unnecessary-copy-initialization): the next line overwrites the original.
  const auto hooks = at::SavedTensorDefaultHooks::get_tls_state();
  at::SavedTensorDefaultHooks::set_tls_state({});
  const auto restore_hooks = c10::make_scope_exit([&] { at::SavedTensorDefaultHooks::set_tls_state(hooks); });
  return work();
}

Tensors gradients_of(Tensors leaves, const Tensors& results, at::TensorList grads) {
  const at::NoGradGuard first_order_only;
  Backpropagation pass;
  for (size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].defined()) continue;
    pass.add(torch::autograd::impl::gradient_edge(results[i]), grads[i].to(results[i].scalar_type()));
  }
  pass.run();
  for (Tensor& leaf : leaves) leaf = leaf.requires_grad() ? pass.gradient_of(leaf) : Tensor();
  return leaves;
}

}  // namespace

Tensors derive_gradients(const Call& call, const Schema& forward, std::initializer_list<const char*> towards,
                         at::TensorList grads) {
  return with_plain_autograd([&] {
    Call again{&find_overload(forward)};
    for (const c10::Argument& argument : again.overload->schema.arguments()) {
      const int own = call.overload->find(argument.name());
      again.arguments.push_back(own == kNoArgument ? argument.default_value().value()
                                                   : saveable(call.arguments[own]));
    }
    Tensors leaves;
    for (const char* name : towards) {
      const c10::IValue& value = again.arguments.at(again.overload->find(name));
      for (const Tensor& leaf : value.isTensor() ? Tensors{value.toTensor()} : value.toTensorVector()) {
        leaves.push_back(leaf.requires_grad_());
      }
    }
    return gradients_of(leaves, again.overload->definition.reference(again), grads);
  });
}

Tensors differentiate(Tensors inputs, c10::function_ref<Tensors(const Tensors&)> formula,
                      at::TensorList grads) {
  return with_plain_autograd([&] {
    for (Tensor& input : inputs) {
      input = saveable(input).toTensor();
      if (input.defined() && (input.is_floating_point() || input.is_complex())) input.requires_grad_();
    }
    return gradients_of(inputs, formula(inputs), grads);
  });
}

}  // namespace anypu::vendor_ops
