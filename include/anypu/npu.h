#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace anypu::npu {

// What is left empty comes from the variable ANYPU_<NAME>, or else takes its default.
struct Options {
  // From 1 to 32. The default is 1.
  std::optional<int> devices;
  // Each device's memory, such as "16GiB". The default is the chip's.
  std::optional<std::string> memory;
  // "Ascend910B3" (the default), "Ascend950" or "generic".
  std::optional<std::string> chip;
  // Throws on stream races.
  std::optional<bool> sanitize;
  // Runs queued work late, in a legal order drawn from this seed.
  std::optional<uint64_t> shuffle;
  // Throws on refusals, CPU fallbacks, documented limits and float64 casts.
  std::optional<bool> strict;
  // What `fail_on`, `strict` and `sanitize` let pass, such as "float64-cast,cpu-fallback:lgamma".
  std::optional<std::string> allow;
  // The report's .html, .md, .sarif or .json files, between commas.
  std::optional<std::string> report;
  // What the devices compute on: "cpu" (the default) or "cuda".
  std::optional<std::string> on;
  // Throws on findings of these levels, between commas: refused, differs, slow, doubtful.
  std::optional<std::string> fail_on;
  // An earlier .json report, whose findings pass.
  std::optional<std::string> baseline;
  // Runs at full size without computing, and tells at exit whether the program fits.
  std::optional<bool> dry_run;
};

// Makes `npu` PyTorch's accelerator for the rest of the process. It starts no thread and takes no device
// memory. Call it before other threads use PyTorch. A second call does nothing, unless its options conflict.
// Throws, and changes nothing, on a bad option, without the GPU that was asked for, after CUDA has started or
// beside another PrivateUse1 back end.
void enable(const Options& options = {});

// Thread-safe.
bool is_enabled();

}  // namespace anypu::npu
