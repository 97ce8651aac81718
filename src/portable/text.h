#pragma once

#include "base/text.h"

namespace anypu::portable {

// Without outer spaces, in lower case.
inline std::string normalized(std::string_view text) { return lower(trim(text)); }

inline std::optional<int64_t> to_integer(std::string_view text) { return parse_number<int64_t>(text); }

// Empty for a variable that is unset or blank.
inline std::string variable(const char* name) { return name ? anypu::variable(name).value_or("") : ""; }

}  // namespace anypu::portable
