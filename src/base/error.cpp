#include "base/error.h"

#include <array>
#include <cstdio>
#include <ctime>
#include <unistd.h>

#include "base/text.h"

namespace anypu {
namespace {

int (*device_for_errors)() = nullptr;

}  // namespace

void set_device_for_errors(int (*device)()) { device_for_errors = device; }

const char* error_label(ErrorCode code) {
  switch (code) {
    case ErrorCode::kSuccess:
      return "success";
    case ErrorCode::kParam:
      return "invalid parameter";
    case ErrorCode::kType:
      return "invalid type";
    case ErrorCode::kValue:
      return "invalid value";
    case ErrorCode::kPointer:
      return "invalid pointer";
    case ErrorCode::kInternal:
      return "internal error";
    case ErrorCode::kMemory:
      return "memory error";
    case ErrorCode::kNotSupported:
      return "feature not supported";
    case ErrorCode::kNotFound:
      return "resource not found";
    case ErrorCode::kUnavailable:
      return "resource unavailable";
    case ErrorCode::kSystemCall:
      return "system call failed";
    case ErrorCode::kTimeout:
      return "timeout error";
    case ErrorCode::kPermission:
      return "permission error";
    case ErrorCode::kAcl:
      return "call acl api failed";
    case ErrorCode::kHccl:
      return "call hccl api failed";
    case ErrorCode::kGe:
      return "call ge api failed";
    case ErrorCode::kApplication:
      break;
  }
  return "applicaiton exception";  // The vendor's spelling.
}

std::string error_line(ErrorModule module, ErrorCode code) {
  if (variable("TORCH_NPU_COMPACT_ERROR_OUTPUT") == "1") return "";
  constexpr std::array kModules{"PTA", "OPS", "DIST", "GRAPH", "PROF"};

  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 32> time{};
  std::strftime(time.data(), time.size(), "%Y-%m-%d-%H:%M:%S", &local);

  const int device = device_for_errors != nullptr ? device_for_errors() : -1;
  const auto rank = parse_number<int>(variable("RANK").value_or("")).value_or(-1);
  std::array<char, 192> line{};
  std::snprintf(line.data(), line.size(), "\n[ERROR] %s (PID:%d, Device:%d, RankID:%d) ERR%02d%03d %s %s",
                time.data(), getpid(), device, rank, static_cast<int>(module), static_cast<int>(code),
                kModules.at(static_cast<size_t>(module)), error_label(code));
  return line.data();
}

}  // namespace anypu
