#include "corruption/core/detector.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <stdexcept>

#include "base/text.h"

namespace anypu::corruption {
namespace {

constexpr double kDecay = 0.99;
constexpr int64_t kWarmUpSamples = 10;

struct NumberKey {
  std::string_view name;
  int64_t DetectorSettings::* member;
  int64_t least;
};
constexpr std::array<NumberKey, 7> kNumberKeys{{
    {"cooldown", &DetectorSettings::cooldown, 1},
    {"strikes_num", &DetectorSettings::strikes_num, 1},
    {"strikes_window", &DetectorSettings::strikes_window, 1},
    {"checksum_cooldown", &DetectorSettings::checksum_cooldown, 1},
    {"upper_thresh1", &DetectorSettings::upper_thresh1, 3},
    {"upper_thresh2", &DetectorSettings::upper_thresh2, 3},
    {"grad_sample_interval", &DetectorSettings::grad_sample_interval, 1},
}};

double in_seconds(int64_t minutes) { return 60 * static_cast<double>(minutes); }

// Returns the complaint, if there is one.
std::optional<std::string> read_item(std::string_view item, DetectorSettings& settings) {
  const auto parts = split(item, ':');
  if (parts.size() != 2) return quote(item) + " is not of the form key:value";
  const std::string key = lower(trim(parts[0]));
  if (key == "enable" || key == "with_checksum") {
    const auto on = parse_switch(trim(parts[1]));
    if (!on) throw std::invalid_argument(key + " must be true or false, but is " + quote(parts[1]));
    (key == "enable" ? settings.enable : settings.with_checksum) = *on;
    return std::nullopt;
  }
  const auto* known = std::ranges::find(kNumberKeys, key, &NumberKey::name);
  if (known == kNumberKeys.end()) return quote(key) + " is not a setting";
  const auto number = parse_number<int64_t>(parts[1]);
  if (!number || *number < known->least) {
    return key + " must be an integer of at least " + std::to_string(known->least) + ", but is " +
           quote(parts[1]);
  }
  settings.*known->member = *number;
  return std::nullopt;
}

}  // namespace

std::vector<std::string> read_detector_settings(std::string_view text, DetectorSettings& settings) {
  std::vector<std::string> complaints;
  for (const std::string_view item : split(text, ',')) {
    if (trim(item).empty()) continue;
    if (auto complaint = read_item(item, settings)) complaints.push_back(std::move(*complaint));
  }
  return complaints;
}

// True for an anomaly. A value that is large without being one is not learned either.
bool Detector::learn_or_reject(History& history, double value) const {
  if (!std::isfinite(value)) return true;
  if (value == 0) return false;
  if (history.learned >= kWarmUpSamples && history.mean != 0) {
    const double usual = history.mean / (1 - std::pow(kDecay, history.learned));
    const double limit = static_cast<double>(settings_.upper_thresh1) * usual;
    if (value > limit && std::abs(value - history.previous) > limit) return true;
    if (value > static_cast<double>(settings_.upper_thresh2) * usual) return false;
  }
  history.mean = kDecay * history.mean + (1 - kDecay) * value;
  ++history.learned;
  return false;
}

Observation Detector::observe(const std::string& source, double value, double seconds) {
  History& history = histories_[source];
  const bool anomalous = learn_or_reject(history, value);
  const double previous = history.previous;
  history.previous = value;
  ++history.seen;
  if (!anomalous || (last_counted_ && seconds - *last_counted_ < in_seconds(settings_.cooldown))) return {};

  last_counted_ = seconds;
  strikes_.push_back({source, seconds, value, previous, history.mean, history.seen, history.learned});
  while (seconds - strikes_.front().seconds > in_seconds(settings_.strikes_window)) strikes_.pop_front();
  Observation observation{strikes_.back()};
  if (std::ssize(strikes_) >= settings_.strikes_num) {
    observation.alarm.assign(strikes_.begin(), strikes_.end());
    strikes_.clear();
  }
  return observation;
}

bool Detector::begin_checksum_period(double seconds) {
  if (!settings_.with_checksum) return false;
  if (checksum_began_ && seconds - *checksum_began_ < in_seconds(settings_.checksum_cooldown)) return false;
  checksum_began_ = seconds;
  return true;
}

bool Detector::in_checksum_period(double seconds) const {
  return checksum_began_ && seconds - *checksum_began_ < in_seconds(settings_.cooldown);
}

}  // namespace anypu::corruption
