#pragma once

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

namespace anypu::portable {

inline std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpaces) - first + 1);
}

// Without outer spaces, in lower case.
inline std::string normalized(std::string_view text) {
  std::string result(trimmed(text));
  std::ranges::transform(result, result.begin(), [](unsigned char c) { return std::tolower(c); });
  return result;
}

// Empty unless the whole text is a number.
inline std::optional<int64_t> to_integer(std::string_view text) {
  int64_t value = 0;
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  if (error != std::errc() || stop != end) return std::nullopt;
  return value;
}

// An environment variable without outer spaces. Unset and blank are the same.
inline std::string_view variable(const char* name) {
  const char* value = name ? std::getenv(name) : nullptr;
  return value ? trimmed(value) : std::string_view();
}

}  // namespace anypu::portable
