// Mutates valid settings. A parser must refuse the result in one printable line, or give a value within its
// limits. `make sanitize` runs this under AddressSanitizer and UndefinedBehaviorSanitizer.
#include <bit>
#include <random>

#include <gmock/gmock.h>

#include "base/error.h"
#include "base/text.h"
#include "corruption/core/detector.h"
#include "runtime/memory/allocator_options.h"
#include "runtime/settings/settings.h"

namespace anypu::runtime {
namespace {

void expect_one_short_line(const std::string& message) {
  EXPECT_LT(message.size(), 400) << message;
  EXPECT_TRUE(std::ranges::all_of(message, [](char c) { return c >= ' ' && c <= '~'; })) << message;
}

void fuzz(const std::vector<std::string>& seeds, const std::function<void(const std::string&)>& parse) {
  const std::vector<std::string> pieces{":",
                                        ",",
                                        " ",
                                        "-",
                                        ".",
                                        "0",
                                        "1",
                                        "9",
                                        "e",
                                        "nan",
                                        "inf",
                                        "0x",
                                        "GiB",
                                        "\n",
                                        "\xff",
                                        "/",
                                        std::string(1, '\0'),
                                        "2147483648",
                                        "18446744073709551616",
                                        std::string(400, '9')};
  const char* scale = std::getenv("STRESS_SCALE");
  std::mt19937 random(0);
  int accepted = 0, refused = 0;
  for (int round = 0;
       round < 5000 * (scale != nullptr ? std::stoi(scale) : 1) && !testing::Test::HasFailure(); ++round) {
    std::string text = seeds[random() % seeds.size()];
    for (auto edits = random() % 4; edits > 0; --edits) {
      const auto& source = random() % 4 == 0 ? seeds : pieces;
      const size_t place = random() % (text.size() + 1), length = random() % 3;
      text.replace(place, length, random() % 4 == 0 ? "" : source[random() % source.size()]);
    }
    SCOPED_TRACE(quote(text));
    try {
      parse(text);
      ++accepted;
    } catch (const std::invalid_argument& error) {
      expect_one_short_line(error.what());
      ++refused;
    }
  }
  EXPECT_GT(std::min(accepted, refused), 50);
}

TEST(Fuzz, Options) {
  const std::map<std::string, std::vector<std::string>> seeds{
      {"devices", {"4", "32"}},
      {"memory", {"16GiB", "1.5 gb", "4096000"}},
      {"chip", {"Ascend910B3", "950", "generic"}},
      {"on", {"cuda", "CPU"}},
      {"sanitize", {"1", "off"}},
      {"shuffle", {"7"}},
      {"fail-on", {"refused", "Slow, differs"}},
      {"strict", {"true"}},
      {"allow", {"float64-cast,cpu_fallback:lgamma", "race@lib/*"}},
      {"baseline", {ANYPU_TESTS_DIR "/data/released/0.1.0/report.json"}},
      {"dry-run", {"1", "no"}},
      {"report", {"npu.html", "./a.json,b.md"}}};
  for (const Option& option : options()) {
    const std::string name(option.name);
    fuzz(seeds.at(name), [&](const std::string& text) {
      const Settings settings = read_settings({{name, text}});
      EXPECT_TRUE(settings.devices >= 1 && settings.devices <= kMaxDevices && settings.chip != nullptr);
      EXPECT_TRUE(settings.capacity() >= 2U << 20 && settings.capacity() <= 1ULL << 40);
      for (const std::string& report : settings.reports) EXPECT_EQ(report.find('\0'), std::string::npos);
    });
  }
}

TEST(Fuzz, Sizes) {
  fuzz({"16GiB", "1.5 kb", "0", "8388607T"}, [](const std::string& text) {
    const auto bytes = parse_size(text);
    if (!bytes) throw std::invalid_argument("not a size");
    const auto exact = static_cast<double>(*bytes);
    EXPECT_NEAR(static_cast<double>(parse_size(format_size(*bytes)).value_or(*bytes)), exact, exact / 100);
  });
}

TEST(Fuzz, AllocatorSettings) {
  fuzz({"max_split_size_mb:128,roundup_power2_divisions:4", "expandable_segments:True, page_size:1g",
        "garbage_collection_threshold:0.6",
        "large_segment_size_mb:40,roundup_power2_divisions:[8:1,64:4,>:2]"},
       [](const std::string& text) {
         const auto [options, errors, tolerated] = parse_allocator_options(text, AllocatorText::kVariable);
         EXPECT_GE(options.max_split_size, options.large_segment_size);
         EXPECT_FALSE(options.expandable && options.max_split_size != SIZE_MAX);
         for (const size_t divisions : options.power2_divisions) EXPECT_LE(std::popcount(divisions), 1);
         if (!errors.empty()) throw std::invalid_argument(errors.front());
       });
}

TEST(Fuzz, VisibleDevices) {
  fuzz({"0,1,2", " 3 , 7", "5"}, [](const std::string& text) {
    const int count = count_visible_devices(text.c_str(), 8);
    EXPECT_TRUE(count >= 0 && count <= std::min<int64_t>(8, 1 + std::ranges::count(text, ',')));
    if (count == 0) throw std::invalid_argument("no device");
  });
}

TEST(Fuzz, DetectorSettings) {
  fuzz({"enable:true,cooldown:5", "strikes_num:1,upper_thresh1:3,with_checksum:on",
        "strikes_window:9223372036854775807"},
       [](const std::string& text) {
         corruption::DetectorSettings settings;
         std::ranges::for_each(corruption::read_detector_settings(text, settings), expect_one_short_line);
         EXPECT_TRUE(settings.cooldown >= 1 && settings.strikes_num >= 1 && settings.upper_thresh1 >= 3 &&
                     settings.grad_sample_interval >= 1);
         corruption::Detector detector(settings);
         for (int step = 0; step < 12; ++step) EXPECT_FALSE(detector.observe("steady", 1, step).counted);
       });
}

}  // namespace
}  // namespace anypu::runtime
