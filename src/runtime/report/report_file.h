#pragma once

#include <string>
#include <string_view>

namespace anypu::runtime {

inline constexpr int kReportFormatVersion = 1;

// A JSON string that is also safe inside an HTML script element.
std::string json_string(std::string_view text);

// What the processes that share a report have in common.
std::string run_name();

// Puts this process's JSON members into the report, beside those of the run's other processes, or with none
// given only makes sure that the file is this run's. The file is replaced whole, under a lock, so it is
// always complete. A failure is printed, once, and does not stop the program.
void update_report_file(const std::string& path, std::string_view members = "");

}  // namespace anypu::runtime
