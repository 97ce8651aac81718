#include <bit>
#include <cmath>
#include <fstream>
#include <sstream>

#include <gtest/gtest.h>

#include "corruption/core/detector.h"
#include "hifloat8/core/codec.h"

namespace anypu::corruption {
namespace {

using namespace hifloat8::core;

// The first two columns of a table in tests/data.
std::vector<std::pair<uint32_t, double>> read_table(const std::string& name) {
  std::ifstream file(ANYPU_TESTS_DIR "/data/" + name);
  std::vector<std::pair<uint32_t, double>> rows;
  for (std::string line, key, value; std::getline(file, line);) {
    if (line.starts_with('#')) continue;
    std::istringstream(line) >> key >> value;
    rows.emplace_back(std::stoul(key, nullptr, 16), std::stod(value));
  }
  return rows;
}

TEST(HiFloat8, DecodesEveryCodeAsTheTableSays) {
  const auto rows = read_table("hifloat8-codes.tsv");
  ASSERT_EQ(rows.size(), 256U);
  for (const auto& [code, wanted] : rows) {
    const auto value = std::bit_cast<float>(decode_one(code, Format::kFloat32));
    EXPECT_TRUE(value == wanted || (std::isnan(value) && std::isnan(wanted))) << code;
  }
}

TEST(HiFloat8, RoundsAsTheTableSays) {
  std::vector<uint32_t> values;
  std::vector<uint8_t> wanted;
  for (const auto& [bits, code] : read_table("hifloat8-rounding.tsv")) {
    EXPECT_EQ(encode_one(bits, {}), code) << bits;
    values.push_back(bits);
    wanted.push_back(static_cast<uint8_t>(code));
  }
  ASSERT_EQ(values.size(), 1652U);
  std::vector<uint8_t> codes(values.size());
  encode(values.data(), codes.data(), values.size(), {});
  EXPECT_EQ(codes, wanted);
}

TEST(Detector, NeedsAJumpFromBothTheMeanAndThePreviousValue) {
  Detector detector({});
  EXPECT_FALSE(detector.observe("early", 1e-9, 0).counted);
  EXPECT_FALSE(detector.observe("early", 1e9, 0).counted);
  for (int i = 0; i < 10; ++i) detector.observe("w", 1, 0);
  EXPECT_FALSE(detector.observe("w", 9e5, 0).counted);
  EXPECT_FALSE(detector.observe("w", 1.1e6, 0).counted);
  const auto anomaly = detector.observe("w", 3e6, 0).counted;
  ASSERT_TRUE(anomaly);
  EXPECT_EQ(anomaly->learned, 10);
  EXPECT_EQ(anomaly->seen, 13);
}

TEST(Detector, StrikesCoolDownExpireAndAreSpent) {
  Detector detector({});
  const auto strike = [&](double minutes) { return detector.observe("w", NAN, 60 * minutes); };
  EXPECT_TRUE(strike(0).counted);
  EXPECT_FALSE(strike(4.9).counted);
  EXPECT_TRUE(strike(5).counted);
  EXPECT_TRUE(strike(481).alarm.empty());
  EXPECT_TRUE(strike(486).alarm.empty());
  EXPECT_EQ(strike(491).alarm.size(), 3U);
  EXPECT_TRUE(strike(496).alarm.empty());
}

TEST(Detector, ReadsSettingsAndKeepsDefaultsForBadOnes) {
  DetectorSettings settings;
  EXPECT_EQ(read_detector_settings(" Enable : TRUE,cooldown: 7,upper_thresh1:2,what:1,x,", settings).size(),
            3U);
  EXPECT_TRUE(settings.enable);
  EXPECT_EQ(settings.cooldown, 7);
  EXPECT_EQ(settings.upper_thresh1, 1'000'000);
  EXPECT_THROW(read_detector_settings("enable:maybe", settings), std::invalid_argument);
}

}  // namespace
}  // namespace anypu::corruption
