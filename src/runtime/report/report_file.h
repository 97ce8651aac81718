#pragma once

#include <span>
#include <string>
#include <string_view>

namespace anypu::runtime {

// What the processes that share a report have in common. A rank that a program spawned has no
// variable that says so.
std::string run_name(bool is_known_rank = false);

// No reader sees half of it. A failure is printed, once.
void replace_file(const std::string& path, std::string_view text);

// Puts this process's JSON object into the reports, beside those of the run's other processes, or with none
// given only makes sure that the files are this run's. Each file is replaced whole, under a lock, so it is
// always complete. A failure is printed, once, and does not stop the program.
void update_report_files(std::span<const std::string> paths, std::string_view process = "");

}  // namespace anypu::runtime
