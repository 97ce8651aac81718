#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "portable/dist/channel.h"

namespace anypu::portable {

enum class Collective : int64_t {
  kAllReduce,
  kAllGather,
  kBroadcast,
  kBarrier,
  kAllGatherObject,
  kBroadcastObject,
  kMainProcessFirst,
  // This rank's argument was unusable. It says so, or the others would wait for it.
  kRefusal,
};
const char* name_of(Collective collective);

// What one rank is about to do. All calls have one size, so ranks can exchange them even when they
// disagree about everything else.
struct CollectiveCall {
  static constexpr int64_t kNone = -1;

  Collective collective;
  int64_t op = kNone;
  int64_t src = kNone;
  int64_t local_only = kNone;
  int64_t dtype = kNone;
  // Whether the dtype was inferred from Python numbers, and may yield to another rank's.
  int64_t weak = 0;
  int64_t carrier = kNone;
  int64_t dimensions = 0;
  std::array<int64_t, 8> first_sizes{};
  int64_t hash_of_other_sizes = 0;
  // The rank's own values, which are passed on and not compared.
  std::array<int64_t, 6> payload{};

  void describe(const at::Tensor& x, const Channel& channel);
};

bool all_weak(const std::vector<CollectiveCall>& calls);

// Every member's call, in order.
std::vector<CollectiveCall> exchange_calls(const Channel& channel, const CollectiveCall& call);
// The same, but throws one error on every member if they disagree.
std::vector<CollectiveCall> agree(const Channel& channel, const CollectiveCall& call);

}  // namespace anypu::portable
