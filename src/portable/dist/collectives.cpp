#include "portable/dist/collectives.h"

#include <algorithm>
#include <cstring>

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "portable/dist/agreement.h"
#include "portable/dist/reduction.h"

namespace anypu {
namespace portable {
namespace {

bool is_plain(const at::Tensor& x) {
  return x.defined() && x.layout() == at::kStrided && !x.is_nested() && !x.is_meta() && !x.is_quantized();
}

// The operand, contiguous and agreed with the other members. It stays weak only if all theirs are, and
// then takes the dtype of `leader`, or else the widest.
Operand prepare(const Channel& channel, const Operand& x, CollectiveCall call,
                std::optional<int> leader = {}) {
  const bool check = x.check || x.weak;
  if (!is_plain(x.tensor)) {
    if (check) exchange_calls(channel, {Collective::kRefusal});
    TORCH_CHECK_TYPE(
        false, "dist.", channel.operation(),
        ": expected a dense tensor that holds data, not a sparse, nested, quantized or meta one");
  }
  at::Tensor tensor = x.tensor.detach().resolve_conj().resolve_neg().contiguous();
  if (!check) return {tensor};
  call.describe(tensor, channel);
  call.weak = x.weak;
  const std::vector<CollectiveCall> calls = agree(channel, call);
  if (!all_weak(calls)) return {tensor};
  if (leader) return {.tensor = tensor.to(at::ScalarType(calls[*leader].dtype)), .weak = true};
  at::ScalarType dtype = tensor.scalar_type();
  for (const CollectiveCall& other : calls) dtype = c10::promoteTypes(dtype, at::ScalarType(other.dtype));
  return {.tensor = tensor.to(dtype), .weak = true};
}

struct Source {
  int global_rank;
  // Empty if it is no member. That is reported after the exchange, which the other ranks are in.
  std::optional<int> root;
};

Source find_source(const Channel& channel, std::optional<int> src) {
  const std::vector<int> members = channel.members();
  const int wanted = src.value_or(members.front());
  const auto found = std::ranges::find(members, wanted);
  return {wanted, found == members.end() ? std::nullopt : std::optional<int>(found - members.begin())};
}

int root_of(const Channel& channel, const Source& source) {
  TORCH_CHECK_VALUE(source.root, "dist.", channel.operation(), ": src is ", source.global_rank,
                    ", but the group's ranks are ", c10::Join(", ", channel.members()));
  return *source.root;
}

at::Tensor padded_bytes(const std::string& bytes, int64_t length) {
  const at::Tensor tensor = at::zeros({length}, at::kByte);
  std::ranges::copy(bytes, static_cast<char*>(tensor.mutable_data_ptr()));
  return tensor;
}

std::string first_bytes(const at::Tensor& tensor, int64_t length) {
  return {static_cast<const char*>(tensor.const_data_ptr()), static_cast<size_t>(length)};
}

// Python's integers do not wrap around.
at::Tensor sum_without_overflow(const Channel& channel, const at::Tensor& x) {
  const at::Tensor all = channel.gather(x);
  const at::Tensor sum = all.sum(0);
  TORCH_CHECK_VALUE(
      !all.to(at::kDouble).sum(0).sub(sum).abs().gt(0x1p62).any().item<bool>(),
      "dist.all_reduce: the sum does not fit 64 bits. Add up the result of all_gather instead.");
  return sum;
}

}  // namespace

at::Tensor all_reduce(const Operand& x, dist::ReduceOp op, dist::Group group) {
  const Channel channel("all_reduce", group);
  const Operand agreed =
      prepare(channel, x, {.collective = Collective::kAllReduce, .op = static_cast<int64_t>(op)});
  if (agreed.weak && op == dist::ReduceOp::kSum && agreed.tensor.scalar_type() == at::kLong) {
    return sum_without_overflow(channel, agreed.tensor);
  }
  return reduce_exactly(channel, agreed.tensor, op);
}

at::Tensor all_gather(const Operand& x, dist::Group group) {
  const Channel channel("all_gather", group);
  return channel.gather(prepare(channel, x, {Collective::kAllGather}).tensor);
}

at::Tensor broadcast(const Operand& x, std::optional<int> src, dist::Group group) {
  const Channel channel("broadcast", group);
  const Source source = find_source(channel, src);
  const at::Tensor tensor =
      prepare(channel, x, {.collective = Collective::kBroadcast, .src = source.global_rank},
              source.root.value_or(0))
          .tensor;
  return channel.broadcast(tensor, root_of(channel, source));
}

std::vector<std::string> all_gather_bytes(const std::string& bytes, dist::Group group) {
  const Channel channel("all_gather_object", group);
  const auto calls =
      agree(channel, {.collective = Collective::kAllGatherObject, .payload = {std::ssize(bytes)}});
  const auto length = [](const CollectiveCall& call) { return call.payload[0]; };
  const at::Tensor all = channel.gather(padded_bytes(bytes, length(std::ranges::max(calls, {}, length))));
  std::vector<std::string> result;
  result.reserve(calls.size());
  for (int member = 0; member < channel.size(); ++member) {
    result.push_back(first_bytes(all[member], length(calls[member])));
  }
  return result;
}

std::string broadcast_bytes(const std::function<std::string()>& make_bytes, std::optional<int> src,
                            dist::Group group) {
  const Channel channel("broadcast_object", group);
  const Source source = find_source(channel, src);
  const std::string bytes = source.root == channel.rank() ? make_bytes() : "";
  const auto calls = agree(channel, {.collective = Collective::kBroadcastObject,
                                     .src = source.global_rank,
                                     .payload = {std::ssize(bytes)}});
  const int root = root_of(channel, source);
  const int64_t length = calls[root].payload[0];
  return first_bytes(channel.broadcast(padded_bytes(bytes, length), root), length);
}

void refuse(dist::Group group) { exchange_calls(Channel("collective", group), {Collective::kRefusal}); }

}  // namespace portable

namespace dist {

at::Tensor all_reduce(const at::Tensor& x, ReduceOp op, Group group, bool check) {
  return portable::all_reduce({x, check}, op, group);
}

at::Tensor all_gather(const at::Tensor& x, Group group, bool check) {
  return portable::all_gather({x, check}, group);
}

at::Tensor broadcast(const at::Tensor& x, std::optional<int> src, Group group, bool check) {
  return portable::broadcast({x, check}, src, group);
}

void barrier(Group group) { portable::agree({"barrier", group}, {portable::Collective::kBarrier}); }

}  // namespace dist
}  // namespace anypu
