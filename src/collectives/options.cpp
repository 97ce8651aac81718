#include "collectives/options.h"

#include <sstream>

namespace anypu::collectives {

std::string GroupOptions::name_ranks(std::span<const int> ranks) const {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i > 0) text += i + 1 == ranks.size() ? " and " : ", ";
    text += std::to_string(global_ranks.empty() ? ranks[i] : global_ranks.at(ranks[i]));
  }
  return text;
}

std::string format_seconds(Timeout timeout) {
  std::ostringstream text;
  text << std::chrono::duration<double>(timeout).count() << " s";
  return text.str();
}

}  // namespace anypu::collectives
