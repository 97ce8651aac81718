#pragma once

#include <string>

#include <c10/util/Exception.h>
#include <c10/util/StringUtil.h>

#include "base/error.h"

namespace anypu::vendor_ops {

// What a check throws. The framework, or else the stream, puts the operator's name in front.
class Refusal : public c10::Error {
 public:
  using c10::Error::Error;
};

[[noreturn]] void refuse(ErrorCode code, const std::string& reason);

}  // namespace anypu::vendor_ops

#define ANYPU_EXPECT_OR(code, condition, ...) \
  (C10_LIKELY(condition) ? void() : refuse(ErrorCode::code, ::c10::str(__VA_ARGS__)))
#define ANYPU_EXPECT(...) ANYPU_EXPECT_OR(kParam, __VA_ARGS__)
#define ANYPU_EXPECT_SUPPORTED(...) ANYPU_EXPECT_OR(kNotSupported, __VA_ARGS__)
// For what only the values in a tensor show, once the work runs.
#define ANYPU_EXPECT_VALUE(...) ANYPU_EXPECT_OR(kValue, __VA_ARGS__)
