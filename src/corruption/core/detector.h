#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Decides which gradients are anomalies, and when they amount to an alarm. Not thread-safe.
namespace anypu::corruption {

// The names are the keys of NPU_ASD_CONFIG. Durations are in minutes.
struct DetectorSettings {
  bool enable = false;
  bool with_checksum = false;
  int64_t cooldown = 5;
  int64_t strikes_num = 3;
  int64_t strikes_window = 480;
  int64_t checksum_cooldown = 180;
  int64_t upper_thresh1 = 1'000'000;
  int64_t upper_thresh2 = 100;
  int64_t grad_sample_interval = 3;
};

// Applies "key:value,key:value", and returns a complaint for each item that it had to leave out.
// A switch that is neither true nor false throws std::invalid_argument.
std::vector<std::string> read_detector_settings(std::string_view text, DetectorSettings& settings);

struct Anomaly {
  std::string source;
  double seconds;
  double value;
  double previous;
  double mean;
  int64_t seen;
  int64_t learned;
};

struct Observation {
  // Empty for a normal sample, and for an anomaly within the cooldown.
  std::optional<Anomaly> counted;
  // The anomalies that make up an alarm, if this one completes it.
  std::vector<Anomaly> alarm;
};

class Detector {
 public:
  explicit Detector(const DetectorSettings& settings) : settings_(settings) {}

  // `value` is the square of a gradient's largest magnitude. `seconds` is the time by any steady clock.
  Observation observe(const std::string& source, double value, double seconds);

  // An alarm on any rank asks for a period of checked products. False if the last one began too recently.
  bool begin_checksum_period(double seconds);
  bool in_checksum_period(double seconds) const;

 private:
  struct History {
    double mean = 0;
    double previous = 0;
    int64_t learned = 0;
    int64_t seen = 0;
  };

  bool learn_or_reject(History& history, double value) const;

  DetectorSettings settings_;
  std::map<std::string, History> histories_;
  std::deque<Anomaly> strikes_;
  std::optional<double> last_counted_;
  std::optional<double> checksum_began_;
};

}  // namespace anypu::corruption
