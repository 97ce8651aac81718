#pragma once

#include <stdexcept>
#include <string>

namespace anypu {

// The two halves of the vendor's ERR<module><code> numbers, which programs match on.
enum class ErrorModule { kPta = 0, kOps = 1, kDist = 2, kGraph = 3, kProf = 4 };
enum class ErrorCode {
  kSuccess = 0,
  kParam = 1,
  kType = 2,
  kValue = 3,
  kPointer = 4,
  kInternal = 5,
  kMemory = 6,
  kNotSupported = 7,
  kNotFound = 8,
  kUnavailable = 9,
  kSystemCall = 10,
  kTimeout = 11,
  kPermission = 12,
  kAcl = 100,
  kHccl = 200,
  kGe = 300,
  kApplication = 999,
};

const char* error_label(ErrorCode code);

// A newline and the vendor's "[ERROR] ... ERR00007 PTA ..." line, to append to a message.
// Empty under TORCH_NPU_COMPACT_ERROR_OUTPUT=1.
std::string error_line(ErrorModule module, ErrorCode code);

// Says which device that line names. Set once, before any thread can fail.
void set_device_for_errors(int (*device)());

// A setting that makes no sense. The message is one line that names it and the valid choices.
struct OptionError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace anypu
