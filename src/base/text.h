#pragma once

#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace anypu {

std::string_view trim(std::string_view text);
std::string lower(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);

// Quotes a user's text for a one-line message: shortened, with control characters replaced.
std::string quote(std::string_view text);

// An environment variable, trimmed. Unset and blank are both empty.
std::optional<std::string> variable(const std::string& name);

// The whole text as a number, ignoring outer spaces.
template <typename Number>
std::optional<Number> parse_number(std::string_view text) {
  text = trim(text);
  Number value{};
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(last - text.size(), last, value);
  if (error != std::errc{} || end != last) return std::nullopt;
  return value;
}

// 1/0, true/false, yes/no or on/off, in any case.
std::optional<bool> parse_switch(std::string_view text);

// A byte count such as "16G", "16GiB", "1.5 gb" or "4096". Every unit is a power of 1024.
std::optional<uint64_t> parse_size(std::string_view text);

// "512 bytes" or "1.50 GiB", as PyTorch's allocators print sizes.
std::string format_size(uint64_t bytes);

}  // namespace anypu
