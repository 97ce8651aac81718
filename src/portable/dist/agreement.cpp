#include "portable/dist/agreement.h"

#include <algorithm>
#include <cstring>

#include <ATen/ops/empty.h>
#include <c10/util/hash.h>

#include "portable/dist/reduction.h"

namespace anypu::portable {
namespace {

std::string shape_text(const CollectiveCall& call) {
  const auto shown = std::min<size_t>(call.dimensions, call.first_sizes.size());
  const std::string sizes = c10::Join(", ", c10::IntArrayRef(call.first_sizes.data(), shown));
  if (std::cmp_equal(shown, call.dimensions)) return c10::str("[", sizes, "]");
  return c10::str("[", sizes, ", ...] (", call.dimensions, " dimensions, hash ", call.hash_of_other_sizes,
                  ")");
}

struct Aspect {
  const char* name;
  std::string (*text)(const CollectiveCall&);
};

// Later aspects mean something only once the first is agreed.
constexpr Aspect kAspects[] = {
    {"collective", [](const CollectiveCall& call) { return std::string(name_of(call.collective)); }},
    {"operation",
     [](const CollectiveCall& call) {
       return std::string(call.op < 0 ? "" : name_of(dist::ReduceOp(call.op)));
     }},
    {"source", [](const CollectiveCall& call) { return std::to_string(call.src); }},
    {"value of local_only",
     [](const CollectiveCall& call) { return std::string(call.local_only ? "true" : "false"); }},
    {"shape", shape_text},
    {"dtype",
     [](const CollectiveCall& call) {
       return call.dtype < 0 ? "" : std::string(c10::getDtypeNames(at::ScalarType(call.dtype)).first);
     }},
    {"device type",
     [](const CollectiveCall& call) {
       return call.carrier < 0 ? "" : c10::DeviceTypeName(c10::DeviceType(call.carrier), true);
     }},
};

// Such as "[2] on ranks 0, 2; [3] on rank 1". Empty if all agree.
std::string disagreement(const Aspect& aspect, const std::vector<CollectiveCall>& calls,
                         const std::vector<int>& members) {
  std::vector<std::pair<std::string, std::vector<int>>> camps;
  for (size_t i = 0; i < calls.size(); ++i) {
    const std::string text = aspect.text(calls[i]);
    auto camp = std::ranges::find_if(camps, [&](const auto& known) { return known.first == text; });
    if (camp == camps.end()) camp = camps.insert(camp, {text, {}});
    camp->second.push_back(members[i]);
  }
  if (camps.size() == 1) return "";
  std::vector<std::string> parts;
  parts.reserve(camps.size());
  for (const auto& [text, ranks] : camps) {
    parts.push_back(c10::str(text, ranks.size() == 1 ? " on rank " : " on ranks ", c10::Join(", ", ranks)));
  }
  return c10::Join("; ", parts);
}

}  // namespace

const char* name_of(Collective collective) {
  constexpr const char* kNames[] = {
      "all_reduce",        "all_gather",       "broadcast",          "barrier",
      "all_gather_object", "broadcast_object", "main_process_first", "an unusable argument"};
  const auto index = static_cast<size_t>(collective);
  return index < std::size(kNames) ? kNames[index] : "something else";
}

void CollectiveCall::describe(const at::Tensor& x, const Channel& channel) {
  dtype = static_cast<int64_t>(x.scalar_type());
  carrier = static_cast<int64_t>(channel.carrier(x.device()).type());
  dimensions = x.dim();
  for (int64_t i = 0; i < dimensions; ++i) {
    if (i < std::ssize(first_sizes)) {
      first_sizes[i] = x.size(i);
    } else {
      hash_of_other_sizes = static_cast<int64_t>(c10::hash_combine(hash_of_other_sizes, x.size(i)));
    }
  }
}

std::vector<CollectiveCall> exchange_calls(const Channel& channel, const CollectiveCall& call) {
  if (channel.size() == 1) return {call};
  const at::Tensor mine = at::empty({sizeof call}, at::kByte);
  std::memcpy(mine.mutable_data_ptr(), &call, sizeof call);
  const at::Tensor all = channel.gather(mine);
  const auto* first = static_cast<const CollectiveCall*>(all.const_data_ptr());
  return {first, first + channel.size()};
}

bool all_weak(const std::vector<CollectiveCall>& calls) {
  return std::ranges::all_of(calls, [](const CollectiveCall& call) { return call.weak != 0; });
}

std::vector<CollectiveCall> agree(const Channel& channel, const CollectiveCall& call) {
  std::vector<CollectiveCall> calls = exchange_calls(channel, call);
  const bool dtypes_yield = all_weak(calls);
  std::vector<CollectiveCall> compared = calls;
  for (CollectiveCall& other : compared) {
    if (dtypes_yield) other.dtype = CollectiveCall::kNone;
    other.weak = 0;
    other.payload = {};
  }
  const auto differ = [](const CollectiveCall& a, const CollectiveCall& b) {
    return std::memcmp(&a, &b, sizeof a) != 0;
  };
  if (std::ranges::adjacent_find(compared, differ) == compared.end()) return calls;

  const std::vector<int> members = channel.members();
  std::vector<std::string> findings;
  for (const Aspect& aspect : kAspects) {
    const std::string found = disagreement(aspect, compared, members);
    if (found.empty()) continue;
    findings.push_back(c10::str("the ", aspect.name, " (", found, ")"));
    if (&aspect == kAspects) break;
  }
  TORCH_CHECK(false, "dist: the ranks disagree about ", c10::Join(" and ", findings));
}

}  // namespace anypu::portable
