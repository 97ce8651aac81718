#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string_view>

namespace anypu::collectives {

using Timeout = std::chrono::milliseconds;

enum class DataType : uint8_t {
  kBool,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kComplex32,
  kComplex64,
  kComplex128,
  kFloat8E4M3,
  kFloat8E5M2,
  kBytes,  // Anything else, counted in bytes.
};

enum class Reduction : uint8_t { kNone, kSum, kAverage, kProduct, kMin, kMax, kAnd, kOr, kXor };

enum class Operation : uint8_t {
  kSetUp,
  kBarrier,
  kBroadcast,
  kAllReduce,
  kReduce,
  kAllGather,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
};

size_t size_of(DataType type);
std::string_view name_of(DataType type);
std::string_view name_of(Reduction reduction);
std::string_view name_of(Operation operation);

// `count` elements that the caller owns.
struct Block {
  void* data = nullptr;
  size_t count = 0;
};

// A fault of the group, as opposed to a bad argument. The group stays failed afterwards.
class GroupError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace anypu::collectives
