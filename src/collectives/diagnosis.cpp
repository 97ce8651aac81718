#include "collectives/diagnosis.h"

#include <map>

namespace anypu::collectives {
namespace {

// "float32 on ranks 0 and 2; int64 on rank 1". Also counts the distinct values.
std::pair<std::string, size_t> tabulate(const Group& group, const std::function<std::string(int)>& value_of) {
  std::vector<std::string> values;
  std::map<std::string, std::vector<int>> holders;
  for (int rank = 0; rank < group.size(); ++rank) {
    const std::string value = value_of(rank);
    if (!holders.contains(value)) values.push_back(value);
    holders[value].push_back(rank);
  }
  std::string text;
  for (const std::string& value : values) {
    text += (text.empty() ? "" : "; ") + value + " on " + group.options().name_ranks(holders[value]);
  }
  return {text, values.size()};
}

}  // namespace

std::string name_collective(uint64_t reached) {
  if (reached == 0) return "set-up";
  return "collective #" + std::to_string(reached / 256) + " (" +
         std::string(name_of(static_cast<Operation>(reached % 256))) + ")";
}

std::string explain_signatures(const Group& group, uint64_t step) {
  using Field = std::pair<const char*, std::function<std::string(const CollectiveSignature&)>>;
  const Field fields[] = {
      {"operation", [](const CollectiveSignature& s) { return std::string(name_of(s.operation)); }},
      {"dtype", [](const CollectiveSignature& s) { return std::string(name_of(s.type)); }},
      {"size", [](const CollectiveSignature& s) { return std::to_string(s.count) + " elements"; }},
      {"reduction", [](const CollectiveSignature& s) { return std::string(name_of(s.reduction)); }},
      {"root", [&](const CollectiveSignature& s) { return group.options().name_rank(s.root); }},
  };
  const uint64_t reached = group.layout().header(group.rank(), step).reached.load();
  std::string differences;
  for (const Field& field : fields) {
    const auto [values, distinct] =
        tabulate(group, [&](int rank) { return field.second(group.layout().header(rank, step).signature); });
    if (distinct == 1) continue;
    if (&field == fields) {
      return "ranks disagree in collective #" + std::to_string(reached / 256) + ". The operation is " +
             values;
    }
    differences += std::string(". The ") + field.first + " is " + values;
  }
  return "ranks disagree in " + name_collective(reached) + differences;
}

std::string explain_counts(const Group& group, uint64_t step, int from, int to) {
  const SegmentLayout& layout = group.layout();
  return "ranks disagree in " + name_collective(layout.header(group.rank(), step).reached.load()) +
         ". The size is " + std::to_string(layout.pair_counts(from, step)[to].to_peer) + " elements as " +
         group.options().name_rank(from) + " sends it; " +
         std::to_string(layout.pair_counts(to, step)[from].from_peer) + " elements as " +
         group.options().name_rank(to) + " expects it";
}

std::string explain_timeout(const Group& group, const std::string& what, Timeout timeout,
                            std::span<const int> missing) {
  const auto last_reached = [&](int rank) {
    const SegmentLayout& layout = group.layout();
    return name_collective(
        std::max(layout.header(rank, 0).reached.load(), layout.header(rank, 1).reached.load()));
  };
  return what + " timed out after " + format_seconds(timeout) + " waiting for " +
         group.options().name_ranks(missing) + ". Last reached: " + tabulate(group, last_reached).first;
}

std::string explain_absence(const Group& group, const std::string& what, std::span<const int> gone) {
  return what + " cannot finish: " + group.options().name_ranks(gone) + " exited or left the group";
}

}  // namespace anypu::collectives
