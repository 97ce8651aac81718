#pragma once

#include <array>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "runtime/report/fit.h"
#include "runtime/report/report.h"
#include "runtime/report/tally.h"
#include "runtime/settings/source_place.h"

namespace anypu::runtime {

// What a reader is shown of a run: all its processes together, with paths from the project's root.
struct Overview {
  struct Item {
    Finding finding;
    SourcePlace place;
    Exemption exemption = Exemption::kNone;
    int64_t count = 0;
    std::set<int64_t> ranks;

    // "3 times on ranks 0, 1"
    std::string occurrences(bool with_ranks) const;
  };
  struct Calls {
    int64_t count = 0;
    std::set<std::string> tests;
  };
  struct SubstituteUse {
    int64_t count = 0;
    std::set<std::string> functions;
    std::string untested;
  };
  struct Memory {
    int64_t capacity = 0;
    MemorySample peak{};
    std::vector<MemorySample> samples;
  };
  enum class Outcome { kClean, kWarning, kFailure };

  // Each is a process of the JSON report.
  explicit Overview(std::span<const Json> processes);

  // Those that are not exempt.
  std::vector<const Item*> open_items(Level level) const;
  std::vector<const Item*> exempt_items() const;
  // The number of open items, or "not checked".
  std::string figure(Level level) const;
  Outcome outcome() const;
  std::string verdict() const;
  // A sentence for each thing that the run did not check, or that is not listed.
  std::vector<std::string> caveats() const;
  std::string what_ran() const;
  bool has_many_ranks() const { return ranks.size() > 1; }
  bool is_checked() const { return is_card && total_calls > 0; }

  Fit fit;
  std::string chip;
  bool is_card = false;
  bool sanitized = true;
  std::set<int64_t> ranks;
  // By level, then with waits last, then by file and line.
  std::vector<Item> items;
  int64_t occasional_waits = 0;

  int64_t total_calls = 0;
  std::set<std::string> tests;
  // The vendor's operators and the collectives, by name and place.
  std::map<std::pair<std::string, std::string>, Calls> placed_calls;
  std::map<std::string, int64_t> pytorch_calls;
  std::map<std::string, SubstituteUse> substitutes;
  // By rank and device, of the process that reserved most.
  std::map<std::pair<int64_t, int64_t>, Memory> memory;
};

struct LevelText {
  Level level;
  std::string_view title;
  std::string_view meaning;
};
inline constexpr std::array kLevelTexts{
    LevelText{Level::kRefused, "Refused", "A card raises, crashes or hangs."},
    LevelText{Level::kDiffers, "Differs", "A card gives another result."},
    LevelText{Level::kSlow, "Slow", "A card runs it slowly."},
    LevelText{Level::kDoubtful, "Doubtful", "A card may refuse it."},
};

inline constexpr std::string_view kSubstitutesMeaning =
    "anypu supplied these in the place of parts that need the vendor's toolkit.";

std::string_view exemption_text(Exemption exemption);
// "Rank 0, npu:0: at most ..."
std::string describe_memory(std::pair<int64_t, int64_t> rank_and_device, const Overview::Memory& memory);

}  // namespace anypu::runtime
