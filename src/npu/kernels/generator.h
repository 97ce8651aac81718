#pragma once

#include <cstdint>
#include <optional>

#include <ATen/core/Generator.h>

#include "runtime/streams/capture.h"

namespace anypu::npu {

// A negative index means the current device. Neither starts the runtime.
const at::Generator& default_generator(int index);
at::Generator new_generator(int index);

// Names the random numbers of one launch. It is taken at the launch, so timing cannot change them.
struct RandomDraw {
  uint64_t seed = 0;
  uint64_t offset = 0;
};

// Note [Captured draws]: a graph must draw other numbers in each replay, and yet repeat them where the
// program restores a state, as checkpointing does. So while the current stream is captured, a generator
// leaves its real state alone and counts in a range of offsets that belongs to that capture. A draw from such
// a range is a handle. Each replay takes as many real numbers as the capture advanced, and ties the range to
// them.

// Advances the generator. During a capture the result is a handle.
RandomDraw draw_from(const at::Generator& generator, const runtime::Capture* capture);
// The given generator, after checking that it is an npu one, or else the device's default one.
at::Generator generator_or_default(const std::optional<at::Generator>& generator, int device);

// For a task: the numbers that a handle stands for since its graph's latest replay. Any other draw is itself.
RandomDraw resolve(RandomDraw draw);

// The offsets that one generator gave out in one capture.
class CapturedRange {
 public:
  // Empty unless the draw is of the range that the generator opened for this capture.
  static std::optional<CapturedRange> of(const at::Generator& generator, const runtime::Capture& capture,
                                         RandomDraw draw);

  uint64_t id() const { return id_; }
  void extend_to(RandomDraw draw);
  // When the capture ends: a program that rewound the generator has left it there.
  void close();
  // For each replay: take the real numbers at the call, and tie them to the range on the stream.
  RandomDraw take_numbers() const;
  static void tie(uint64_t id, RandomDraw numbers);

 private:
  CapturedRange(at::Generator generator, uint64_t id) : generator_(std::move(generator)), id_(id) {}

  at::Generator generator_;
  uint64_t id_;
  uint64_t length_ = 0;
};

// The same as one seed, for a generator that keeps all of its 64 bits.
uint64_t seed_for(RandomDraw draw);

// A CPU generator, private to the calling thread, at the start of the draw's numbers.
const at::Generator& host_generator_for(RandomDraw draw);

}  // namespace anypu::npu
