#include "collectives/communicator.h"

namespace anypu::collectives {
namespace {

using Bytes = std::span<std::byte>;

// Up to this many bytes over all peers, one step in which every rank reduces everything beats two.
constexpr size_t kOneStepBytes = size_t{32} << 10;

// Up to `limit` bytes of a block, from `offset`. Empty past its end.
Bytes window(Block block, DataType type, size_t offset, size_t limit) {
  const size_t bytes = block.count * size_of(type);
  if (offset >= bytes) return {};
  return {static_cast<std::byte*>(block.data) + offset, std::min(limit, bytes - offset)};
}

// Copies into the outputs of one collective.
class Filler {
 public:
  Filler() = default;
  Filler(std::span<const Block> outputs, DataType type) {
    size_t count = 0;
    for (const Block& block : outputs) count += block.count;
    copy_ = copy_kernel(count * size_of(type));
  }

  void operator()(Bytes to, const std::byte* from) const {
    if (!to.empty() && to.data() != from) copy_(to.data(), from, to.size());
  }

 private:
  CopyKernel copy_ = copy_kernel();
};

ReduceKernel require_kernel(DataType type, Reduction reduction) {
  if (const ReduceKernel kernel = find_reduce_kernel(type, reduction)) return kernel;
  throw std::invalid_argument(std::string(name_of(reduction)) + " is not defined for " +
                              std::string(name_of(type)));
}

}  // namespace

Communicator::Communicator(Store& store, GroupOptions options)
    : group_(store, std::move(options)),
      steps_(group_),
      mailbox_(group_),
      rank_(group_.rank()),
      size_(group_.size()),
      sources_(size_) {
  // After this step no rank needs the store, so the one that serves it may exit.
  steps_.begin({.operation = Operation::kSetUp});
  steps_.publish();
  steps_.await();
  group_.count_processors();
}

void Communicator::barrier() {
  steps_.begin({.operation = Operation::kBarrier});
  steps_.publish();
  steps_.await();
}

void Communicator::broadcast(Block data, DataType type, int root) {
  if (played_) return played_->broadcast(data, type, root);
  check_root(root);
  steps_.begin({.count = data.count, .root = root, .operation = Operation::kBroadcast, .type = type});
  const size_t chunk = group_.layout().payload_bytes();
  const Filler fill({&data, 1}, type);
  size_t offset = 0;
  do {
    const Bytes part = window(data, type, offset, chunk);
    if (rank_ == root) steps_.put(0, part, Steps::kEveryone);
    steps_.publish();
    steps_.await();
    if (rank_ != root) fill(part, steps_.incoming(root));
  } while ((offset += chunk) < data.count * size_of(type));
}

void Communicator::all_reduce(Block input, void* output, DataType type, Reduction reduction) {
  if (played_) return played_->all_reduce(input, output, type, reduction);
  reduce_to(Steps::kEveryone, {input.count, 0, Operation::kAllReduce, type, reduction}, input, output);
}

void Communicator::reduce(Block input, void* output, DataType type, Reduction reduction, int root) {
  if (played_) return root == played_->rank() ? played_->all_reduce(input, output, type, reduction) : void();
  check_root(root);
  reduce_to(root, {input.count, root, Operation::kReduce, type, reduction}, input, output);
}

void Communicator::reduce_to(int reader, const CollectiveSignature& signature, Block input, void* output) {
  const DataType type = signature.type;
  const ReduceKernel kernel = require_kernel(type, signature.reduction);
  const size_t bytes = input.count * size_of(type);
  const bool wants_result = reader == Steps::kEveryone || reader == rank_;
  steps_.begin(signature);

  if (bytes <= group_.layout().payload_bytes() && bytes * (size_ - 1) <= kOneStepBytes) {
    const Bytes all = window(input, type, 0, bytes);
    if (reader != rank_) steps_.put(0, all, reader);
    steps_.publish();
    steps_.await();
    const auto payload = [&](int peer) { return steps_.incoming(peer); };
    if (wants_result) reduce_incoming(kernel, payload, all, static_cast<std::byte*>(output));
    return;
  }

  // Each rank reduces one slice of every chunk. A step carries the others' slices of one chunk and, in the
  // rank's own slice, its result for the chunk before.
  const size_t slice = std::min(group_.layout().slice_bytes(), round_up(bytes / size_ + 1, kCacheLine));
  const size_t chunk = slice * size_;
  // The output is usually the input, which has just been read into the cache.
  const Filler fill;
  const Block result{output, wants_result ? input.count : 0};
  for (size_t offset = 0; offset < bytes + chunk; offset += chunk) {
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_)
        steps_.put(slot(rank_, peer) * slice, window(input, type, offset + peer * slice, slice), peer);
    }
    steps_.publish();
    steps_.await();
    for (int peer = 0; peer < size_ && offset > 0; ++peer) {
      if (peer == rank_) continue;
      fill(window(result, type, offset - chunk + peer * slice, slice), steps_.incoming(peer));
    }
    const size_t mine = rank_ * slice;
    const Bytes own = window(input, type, offset + mine, slice);
    if (own.empty()) continue;
    std::byte* reduced = wants_result ? static_cast<std::byte*>(output) + offset + mine : nullptr;
    const auto slice_of = [&](int peer) { return steps_.incoming(peer) + slot(peer, rank_) * slice; };
    reduce_incoming(kernel, slice_of, own, wants_result ? reduced : steps_.outgoing());
    if (!wants_result) {
      steps_.expose(steps_.outgoing(), own.size(), reader);
    } else if (reader != rank_) {
      steps_.put(0, {reduced, own.size()}, reader);
    }
  }
}

void Communicator::all_gather(Block input, Blocks outputs, DataType type) {
  if (played_) return PlayedPeers::all_gather(input, outputs, type);
  check_list(outputs);
  steps_.begin({.operation = Operation::kAllGather, .type = type},
               [&](int peer) { return PairCounts{input.count, outputs[peer].count}; });
  const size_t chunk = group_.layout().slice_bytes() * std::max(size_ / 2, 1);
  const Filler fill(outputs, type);
  size_t offset = 0;
  do {
    const Bytes own = window(input, type, offset, chunk);
    steps_.put(0, own, Steps::kEveryone);
    steps_.publish();
    fill(window(outputs[rank_], type, offset, own.size()), own.data());
    steps_.await();
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) fill(window(outputs[peer], type, offset, chunk), steps_.incoming(peer));
    }
  } while ((offset += chunk) < std::max<size_t>(steps_.largest_pair_count(), input.count) * size_of(type));
}

void Communicator::reduce_scatter(Blocks inputs, Block output, DataType type, Reduction reduction) {
  if (played_) return played_->reduce_scatter(inputs, output, type, reduction);
  check_list(inputs);
  const ReduceKernel kernel = require_kernel(type, reduction);
  steps_.begin({.operation = Operation::kReduceScatter, .type = type, .reduction = reduction},
               [&](int peer) { return PairCounts{inputs[peer].count, output.count}; });
  const size_t slice = group_.layout().slice_bytes();
  size_t offset = 0;
  do {
    put_slices(inputs, type, offset);
    steps_.publish();
    steps_.await();
    reduce_incoming(
        kernel, [&](int peer) { return steps_.incoming_slice(peer); },
        window(inputs[rank_], type, offset, slice), window(output, type, offset, slice).data());
  } while ((offset += slice) < std::max(steps_.largest_pair_count(), output.count) * size_of(type));
}

void Communicator::all_to_all(Blocks inputs, Blocks outputs, DataType type) {
  if (played_) return played_->all_to_all(inputs, outputs, type);
  exchange({.operation = Operation::kAllToAll, .type = type}, inputs, outputs);
}

void Communicator::gather(Block input, Blocks outputs, DataType type, int root) {
  if (played_) return PlayedPeers::all_gather(input, outputs, type);
  check_root(root);
  const std::vector<Block> nothing(size_);
  std::vector<Block> inputs(size_);
  inputs[root] = input;
  exchange({.root = root, .operation = Operation::kGather, .type = type}, inputs,
           rank_ == root ? outputs : nothing);
}

void Communicator::scatter(Blocks inputs, Block output, DataType type, int root) {
  if (played_) return played_->scatter(inputs, output, type);
  check_root(root);
  const std::vector<Block> nothing(size_);
  std::vector<Block> outputs(size_);
  outputs[root] = output;
  exchange({.root = root, .operation = Operation::kScatter, .type = type}, rank_ == root ? inputs : nothing,
           outputs);
}

void Communicator::exchange(const CollectiveSignature& signature, Blocks inputs, Blocks outputs) {
  check_list(inputs);
  check_list(outputs);
  steps_.begin(signature, [&](int peer) { return PairCounts{inputs[peer].count, outputs[peer].count}; });
  const DataType type = signature.type;
  const Filler fill(outputs, type);
  const size_t slice = group_.layout().slice_bytes();
  size_t offset = 0;
  do {
    put_slices(inputs, type, offset);
    steps_.publish();
    const Bytes own = window(inputs[rank_], type, offset, slice);
    fill(window(outputs[rank_], type, offset, own.size()), own.data());
    steps_.await();
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      fill(window(outputs[peer], type, offset, slice), steps_.incoming_slice(peer));
    }
  } while ((offset += slice) < steps_.largest_pair_count() * size_of(type));
  // What a rank keeps may be more than any rank sends.
  const Bytes rest = window(inputs[rank_], type, offset, SIZE_MAX);
  fill(window(outputs[rank_], type, offset, rest.size()), rest.data());
}

void Communicator::put_slices(Blocks inputs, DataType type, size_t offset) {
  for (int peer = 0; peer < size_; ++peer) {
    if (peer != rank_)
      steps_.put_slice(peer, window(inputs[peer], type, offset, group_.layout().slice_bytes()));
  }
}

void Communicator::check_root(int root) const {
  if (root < 0 || root >= size_) {
    throw std::invalid_argument("root " + std::to_string(root) + " is not in a group of " +
                                std::to_string(size_));
  }
}

void Communicator::check_list(Blocks blocks) const {
  if (std::ssize(blocks) != size_) {
    throw std::invalid_argument("expected one block for each of " + std::to_string(size_) + " ranks, got " +
                                std::to_string(blocks.size()));
  }
}

}  // namespace anypu::collectives
