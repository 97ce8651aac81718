#include "base/text.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cmath>
#include <cstdio>
#include <cstdlib>

namespace anypu {

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (size_t end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  parts.push_back(text);
  return parts;
}

std::string quote(std::string_view text) {
  constexpr size_t kLongest = 60;
  std::string shown(text.substr(0, kLongest));
  std::ranges::replace_if(shown, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return "'" + shown + (text.size() > kLongest ? "...'" : "'");
}

std::optional<std::string> variable(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  if (value == nullptr || trim(value).empty()) return std::nullopt;
  return std::string(trim(value));
}

std::optional<bool> parse_switch(std::string_view text) {
  const std::string word = lower(trim(text));
  if (word == "1" || word == "true" || word == "yes" || word == "on") return true;
  if (word == "0" || word == "false" || word == "no" || word == "off") return false;
  return std::nullopt;
}

std::optional<uint64_t> parse_size(std::string_view text) {
  const std::string spelled = lower(trim(text));
  const size_t digits = std::min(spelled.find_first_not_of("0123456789."), spelled.size());
  const auto number = parse_number<double>(std::string_view(spelled).substr(0, digits));
  if (!number) return std::nullopt;

  std::string_view unit = trim(std::string_view(spelled).substr(digits));
  int exponent = 0;
  if (!unit.empty() && unit != "b" && unit != "bytes") {
    const size_t prefix = std::string_view("kmgt").find(unit.front());
    unit.remove_prefix(1);
    if (prefix == std::string_view::npos || !(unit.empty() || unit == "b" || unit == "i" || unit == "ib")) {
      return std::nullopt;
    }
    exponent = 10 * static_cast<int>(prefix + 1);
  }
  const double bytes = std::ldexp(*number, exponent);
  if (bytes >= 0x1p63) return std::nullopt;
  return static_cast<uint64_t>(bytes);
}

std::string format_size(uint64_t bytes) {
  if (bytes <= 1024) return std::to_string(bytes) + " bytes";
  constexpr std::array kUnits{"KiB", "MiB", "GiB"};
  size_t unit = 0;
  double value = static_cast<double>(bytes) / 1024;
  for (; value > 1024 && unit + 1 < kUnits.size(); ++unit) value /= 1024;
  std::array<char, 40> text{};
  std::snprintf(text.data(), text.size(), "%.2f %s", value, kUnits[unit]);
  return text.data();
}

}  // namespace anypu
