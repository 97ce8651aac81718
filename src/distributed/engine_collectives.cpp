// EngineBackend's collectives. Each form of a call reduces to blocks of memory for one engine operation.
#include <numeric>

#include <ATen/ops/mul.h>
#include <ATen/ops/stack.h>

#include "distributed/engine_backend.h"
#include "distributed/integer_average.h"
#include "npu/findings/findings.h"

namespace anypu::distributed {
namespace {

using c10d::OpType;
using collectives::Block;
using collectives::Communicator;
using Blocks = std::vector<Block>;

// Checks the tensors of one collective, and declares them to its job.
class Operands {
 public:
  using Use = Block (Job::*)(const at::Tensor&);

  // All operands must have the dtype and device of `first`.
  Operands(Job& job, const Rules& rules, int ranks, const at::Tensor& first)
      : job_(job), rules_(rules), ranks_(ranks), first_(first) {}

  collectives::DataType type() const { return engine_type(first_.scalar_type()); }

  Block buffer(Use use, const at::Tensor& tensor) {
    rules_.check_buffer(job_.name, tensor);
    return declare(use, tensor);
  }

  // One tensor for each rank.
  Blocks list(Use use, at::TensorList tensors) {
    require(std::ssize(tensors) == ranks_, "expected a list of ", ranks_, " tensors, but got ",
            tensors.size());
    Blocks blocks;
    for (const at::Tensor& tensor : tensors) {
      rules_.check_tensor(job_.name, tensor);
      blocks.push_back(declare(use, tensor));
    }
    require(rules_.limits().uneven || std::ranges::count(blocks, blocks[0].count, &Block::count) == ranks_,
            "the tensors of the list must have the same size");
    return blocks;
  }

  // One tensor, in a part for each rank of the size of `like`.
  Blocks parts(Use use, const at::Tensor& tensor, const at::Tensor& like) {
    require(tensor.numel() == like.numel() * ranks_, "expected ", ranks_, " times ", like.numel(),
            " elements, but got a tensor of sizes ", tensor.sizes());
    return divide(buffer(use, tensor), ranks_, {});
  }

  // One tensor, split along its first dimension. Equally, if there are no splits.
  Blocks rows(Use use, const at::Tensor& tensor, c10::IntArrayRef splits) {
    require(tensor.dim() > 0, "expected a tensor with at least one dimension");
    const int64_t rows = tensor.size(0);
    const bool fit = splits.empty() ? rows % ranks_ == 0
                                    : std::ssize(splits) == ranks_ && std::ranges::min(splits) >= 0 &&
                                          std::ranges::max(splits) <= rows &&
                                          std::reduce(splits.begin(), splits.end()) == rows;
    require(fit, "the split sizes ", splits, " do not divide ", rows, " rows among ", ranks_, " ranks");
    return divide(buffer(use, tensor), splits.empty() ? ranks_ : std::max<int64_t>(rows, 1), splits);
  }

  collectives::Reduction reduction(const c10d::ReduceOp& op) const {
    return rules_.check_reduction(job_.name, op, first_.scalar_type());
  }

  bool averages_integers(collectives::Reduction reduction) const {
    return reduction == collectives::Reduction::kAverage && at::isIntegralType(first_.scalar_type(), true);
  }
  int ranks() const { return ranks_; }

  int root(int64_t root) const {
    require(root >= 0 && root < ranks_, "a group of ", ranks_, " has no rank ", root);
    return static_cast<int>(root);
  }

  void then(std::function<void(Communicator&)> collective) {
    job_.routine.collectives.push_back(std::move(collective));
  }

 private:
  template <class... Parts>
  void require(bool condition, const Parts&... parts) const {
    rules_.require(condition, job_.name, ErrorCode::kParam, parts...);
  }

  Block declare(Use use, const at::Tensor& tensor) {
    const c10::Device device = job_.uses.empty() ? first_.device() : job_.uses[0].tensor.device();
    rules_.require(tensor.dtype() == first_.dtype() && tensor.device() == device, job_.name, ErrorCode::kType,
                   "expected all tensors to be ", first_.scalar_type(), " on ", device, ", but got ",
                   tensor.scalar_type(), " on ", tensor.device());
    return (job_.*use)(tensor);
  }

  // Gives each rank `shares[rank]`, or one, of `total` equal pieces.
  Blocks divide(Block whole, int64_t total, c10::IntArrayRef shares) const {
    Blocks blocks(ranks_);
    auto* next = static_cast<std::byte*>(whole.data);
    for (int rank = 0; rank < ranks_; ++rank) {
      blocks[rank] = {next, whole.count / total * (shares.empty() ? 1 : shares[rank])};
      next += blocks[rank].count * size_of(type());
    }
    return blocks;
  }

  Job& job_;
  const Rules& rules_;
  int ranks_;
  const at::Tensor& first_;
};

// The one entry of a list that dates from the time when a process could drive several devices.
template <class T>
const T& only(const Rules& rules, const Job& job, const std::vector<T>& list) {
  rules.require(list.size() == 1, job.name, ErrorCode::kParam,
                "expected one tensor or list for each process, but got ", list.size());
  return list[0];
}

void check_paired(const Rules& rules, const Job& job, size_t outputs, size_t inputs) {
  rules.require(outputs == inputs, job.name, ErrorCode::kParam, "got ", outputs, " outputs for ", inputs,
                " inputs");
}

// What this rank contributes to a reduction.
at::Tensor premultiplied(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM) return tensor;
  const auto* factor = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  TORCH_CHECK_VALUE(factor != nullptr, "ReduceOp.PREMUL_SUM needs a factor");
  const at::NoGradGuard no_grad;
  if (!factor->tensor_factor.defined()) return at::mul(tensor, factor->double_factor);
  if (tensor.is_privateuseone()) {
    npu::note_finding({.rule = runtime::Rule::kOtherResult,
                       .operation = "PREMUL_SUM",
                       .card_does = "A card ignores a factor that is a tensor, and multiplies by 0.",
                       .evidence = "Ascend/pytorch torch_npu/csrc/distributed/ProcessGroupHCCL.cpp",
                       .instead = "Give the factor as a float."});
  }
  return at::mul(tensor, factor->tensor_factor.reshape({})).to(tensor.scalar_type());
}

// Without a root, to all ranks.
void add_reduce(Operands operands, const at::Tensor& tensor, const c10d::ReduceOp& op, int rank,
                std::optional<int64_t> to) {
  const auto reduction = operands.reduction(op);
  const int root = to ? operands.root(*to) : -1;
  const Block own = operands.buffer(!to || root == rank ? &Job::update : &Job::read, tensor);
  if (operands.averages_integers(reduction)) {
    return operands.then([=, type = operands.type(), ranks = operands.ranks()](Communicator& engine) {
      average_integers(own, type, ranks, root < 0 || root == rank, [&](Block values, auto summed_as) {
        if (root < 0) return engine.all_reduce(values, values.data, summed_as, collectives::Reduction::kSum);
        engine.reduce(values, values.data, summed_as, collectives::Reduction::kSum, root);
      });
    });
  }
  const at::Tensor source = premultiplied(tensor, op);
  const Block input = source.is_same(tensor) ? own : operands.buffer(&Job::read, source);
  operands.then([=, type = operands.type()](Communicator& engine) {
    if (root < 0) return engine.all_reduce(input, own.data, type, reduction);
    engine.reduce(input, own.data, type, reduction, root);
  });
}

void add_all_gather(Operands& operands, Blocks outputs, const at::Tensor& input) {
  operands.then([outputs = std::move(outputs), own = operands.buffer(&Job::read, input),
                 type = operands.type()](Communicator& engine) { engine.all_gather(own, outputs, type); });
}

// A card joins a list of tensors of one shape, and cuts it by the output's size, whatever their number. Where
// they are too few it reads past their end, so such a list stays as it is, and is refused.
std::vector<at::Tensor> cut_as_a_card_does(const std::vector<at::Tensor>& list, int64_t part, int ranks) {
  if (list.empty() || (std::ssize(list) == ranks && list[0].numel() == part)) return list;
  const auto is_alike = [&](const at::Tensor& each) {
    return each.sizes() == list[0].sizes() && each.dtype() == list[0].dtype();
  };
  if (!std::ranges::all_of(list, is_alike) || std::ssize(list) * list[0].numel() < part * ranks) return list;
  const at::NoGradGuard no_grad;
  return at::stack(list).flatten().narrow(0, 0, part * ranks).view({ranks, part}).unbind();
}

void add_reduce_scatter(Operands& operands, const at::Tensor& output, Blocks inputs,
                        collectives::Reduction reduction) {
  operands.then([inputs = std::move(inputs), own = operands.buffer(&Job::write, output), reduction,
                 divides = operands.averages_integers(reduction), ranks = operands.ranks(),
                 type = operands.type()](Communicator& engine) {
    engine.reduce_scatter(inputs, own, type, divides ? collectives::Reduction::kSum : reduction);
    if (divides) divide_integers(own, type, ranks);
  });
}

void add_all_to_all(Operands& operands, Blocks outputs, Blocks inputs) {
  operands.then([outputs = std::move(outputs), inputs = std::move(inputs),
                 type = operands.type()](Communicator& engine) { engine.all_to_all(inputs, outputs, type); });
}

}  // namespace

WorkPtr EngineBackend::barrier(const c10d::BarrierOptions& opts) {
  Job job = start("barrier", OpType::BARRIER);
  job.routine.collectives.emplace_back(&Communicator::barrier);
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  Job job = start("broadcast", OpType::BROADCAST);
  Operands operands(job, rules_, size_, only(rules_, job, tensors));
  const int root = job.peer = operands.root(opts.rootRank);
  operands.then([data = operands.buffer(root == rank_ ? &Job::read : &Job::write, tensors[0]), root,
                 type = operands.type()](Communicator& engine) { engine.broadcast(data, type, root); });
  job.results = tensors;
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  Job job = start("all_reduce", OpType::ALLREDUCE);
  const at::Tensor& tensor = only(rules_, job, tensors);
  add_reduce({job, rules_, size_, tensor}, tensor, opts.reduceOp, rank_, std::nullopt);
  job.results = tensors;
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& opts) {
  Job job = start("all_reduce_coalesced", OpType::ALLREDUCE_COALESCED);
  rules_.check_dense(job.name, tensors);
  for (const at::Tensor& tensor : tensors) {
    add_reduce({job, rules_, size_, tensor}, tensor, opts.reduceOp, rank_, std::nullopt);
  }
  job.results = tensors;
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  Job job = start("reduce", OpType::REDUCE);
  const at::Tensor& tensor = only(rules_, job, tensors);
  add_reduce({job, rules_, size_, tensor}, tensor, opts.reduceOp, rank_, opts.rootRank);
  job.results = tensors;
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& opts) {
  Job job = start("all_gather", OpType::ALLGATHER);
  Operands operands(job, rules_, size_, only(rules_, job, inputs));
  job.results = only(rules_, job, outputs);
  rules_.check_dense(job.name, job.results);
  add_all_gather(operands, operands.list(&Job::write, job.results), inputs[0]);
  return submit(std::move(job), opts);
}

// `outputs[rank][i]` receives that rank's `inputs[i]`.
WorkPtr EngineBackend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                           const c10d::AllgatherOptions& opts) {
  Job job = start("all_gather_coalesced", OpType::ALLGATHER_COALESCED);
  for (const Tensors& list : outputs) {
    check_paired(rules_, job, list.size(), inputs.size());
    job.results.insert(job.results.end(), list.begin(), list.end());
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    Tensors column;
    for (const Tensors& list : outputs) column.push_back(list[i]);
    Operands operands(job, rules_, size_, inputs[i]);
    add_all_gather(operands, operands.list(&Job::write, column), inputs[i]);
  }
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::_allgather_base(at::Tensor& output, at::Tensor& input,
                                       const c10d::AllgatherOptions& opts) {
  Tensors outputs{output}, inputs{input};
  return allgather_into_tensor_coalesced(outputs, inputs, opts);
}

WorkPtr EngineBackend::allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                       const c10d::AllgatherOptions& opts) {
  Job job = start("all_gather_into_tensor", OpType::_ALLGATHER_BASE);
  check_paired(rules_, job, outputs.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Operands operands(job, rules_, size_, inputs[i]);
    add_all_gather(operands, operands.parts(&Job::write, outputs[i], inputs[i]), inputs[i]);
  }
  job.results = outputs;
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  Job job = start("gather", OpType::GATHER);
  Operands operands(job, rules_, size_, only(rules_, job, inputs));
  const int root = operands.root(opts.rootRank);
  if (root == rank_) job.results = only(rules_, job, outputs);
  operands.then([list = root == rank_ ? operands.list(&Job::write, job.results) : Blocks(), root,
                 own = operands.buffer(&Job::read, inputs[0]),
                 type = operands.type()](Communicator& engine) { engine.gather(own, list, type, root); });
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  Job job = start("scatter", OpType::SCATTER);
  Operands operands(job, rules_, size_, only(rules_, job, outputs));
  const int root = job.peer = operands.root(opts.rootRank);
  if (root == rank_) rules_.check_same_sizes(job.name, only(rules_, job, inputs), outputs[0]);
  operands.then([list = root == rank_ ? operands.list(&Job::read, only(rules_, job, inputs)) : Blocks(), root,
                 own = operands.buffer(&Job::write, outputs[0]),
                 type = operands.type()](Communicator& engine) { engine.scatter(list, own, type, root); });
  job.results = outputs;
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                      const c10d::ReduceScatterOptions& opts) {
  Job job = start("reduce_scatter", OpType::REDUCE_SCATTER);
  Operands operands(job, rules_, size_, only(rules_, job, outputs));
  const auto reduction = operands.reduction(opts.reduceOp);
  Tensors sources = only(rules_, job, inputs);
  rules_.check_dense(job.name, sources);
  if (rules_.backend() == "hccl") sources = cut_as_a_card_does(sources, outputs[0].numel(), size_);
  for (at::Tensor& source : sources) source = premultiplied(source, opts.reduceOp);
  add_reduce_scatter(operands, outputs[0], operands.list(&Job::read, sources), reduction);
  job.results = outputs;
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::_reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                                            const c10d::ReduceScatterOptions& opts) {
  Tensors outputs{output}, inputs{input};
  return reduce_scatter_tensor_coalesced(outputs, inputs, opts);
}

WorkPtr EngineBackend::reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                                       const c10d::ReduceScatterOptions& opts) {
  Job job = start("reduce_scatter_tensor", OpType::_REDUCE_SCATTER_BASE);
  check_paired(rules_, job, outputs.size(), inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    Operands operands(job, rules_, size_, outputs[i]);
    const auto reduction = operands.reduction(opts.reduceOp);
    add_reduce_scatter(operands, outputs[i],
                       operands.parts(&Job::read, premultiplied(inputs[i], opts.reduceOp), outputs[i]),
                       reduction);
  }
  job.results = outputs;
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  Job job = start("all_to_all", OpType::ALLTOALL);
  rules_.require(!inputs.empty(), job.name, ErrorCode::kParam, "the list of inputs is empty");
  for (const Tensors* list : {&inputs, &outputs}) {
    for (const at::Tensor& tensor : *list) rules_.check_buffer(job.name, tensor);
  }
  Operands operands(job, rules_, size_, inputs[0]);
  add_all_to_all(operands, operands.list(&Job::write, outputs), operands.list(&Job::read, inputs));
  job.results = outputs;
  return submit(std::move(job), opts);
}

WorkPtr EngineBackend::alltoall_base(at::Tensor& output, at::Tensor& input,
                                     std::vector<int64_t>& output_splits, std::vector<int64_t>& input_splits,
                                     const c10d::AllToAllOptions& opts) {
  Job job = start("all_to_all_single", OpType::ALLTOALL_BASE);
  Operands operands(job, rules_, size_, input);
  // Parts of the output would be written before the parts of the input that they cover are read.
  const at::Tensor source = input.is_alias_of(output) ? input.detach().clone() : input;
  add_all_to_all(operands, operands.rows(&Job::write, output, output_splits),
                 operands.rows(&Job::read, source, input_splits));
  job.results = {output};
  return submit(std::move(job), opts);
}

}  // namespace anypu::distributed
