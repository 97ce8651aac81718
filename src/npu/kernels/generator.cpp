#include "npu/kernels/generator.h"

#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/PhiloxRNGEngine.h>

#include "npu/errors.h"
#include "npu/findings/findings.h"
#include "npu/handles.h"

namespace anypu::npu {
namespace {

constexpr uint64_t kOffsetStep = 4;

// A handle's offset is this bit, then its range, then its place in the range.
constexpr uint64_t kHandleBit = 1ULL << 63;
constexpr int kPlaceBits = 42;

bool is_handle(uint64_t offset) { return (offset & kHandleBit) != 0; }
uint64_t range_of(uint64_t offset) { return (offset & ~kHandleBit) >> kPlaceBits; }
uint64_t place_of(uint64_t offset) { return offset & ((1ULL << kPlaceBits) - 1); }

// For each range, the real numbers of its latest replay. A backward pass may need them after the graph has
// gone.
std::mutex ranges_mutex;
auto& range_starts = *new std::vector<RandomDraw>();

uint64_t open_range() {
  const std::lock_guard lock(ranges_mutex);
  TORCH_CHECK(range_starts.size() < kHandleBit >> kPlaceBits, "Too many graphs have used a generator",
              pta_error(ErrorCode::kUnavailable));
  range_starts.emplace_back();
  return range_starts.size() - 1;
}

void check_not_capturing(const char* operation) {
  if (!runtime::Runtime::started() || runtime::current_device() >= runtime::Runtime::device_count() ||
      runtime::current_stream(runtime::current_device()).capture() == nullptr) {
    return;
  }
  note_finding({.rule = runtime::Rule::kStreamLimit,
                .operation = operation,
                .card_does = "A card raises for this call while a graph is being captured.",
                .evidence = "Ascend/pytorch torch_npu/csrc/aten/NPUGeneratorImpl.cpp",
                .instead = "Call it before the capture. get_state and set_state work inside one.",
                .error = {.module = ErrorModule::kPta, .words = "during NPU graph capture"}});
}

// Its state is the vendor's: 8 bytes of seed, then 8 of offset. DTensor relies on that layout.
class NpuGenerator final : public c10::GeneratorImpl {
 public:
  explicit NpuGenerator(int index, RandomDraw state = {.seed = c10::default_rng_seed_val})
      : GeneratorImpl(npu_device(index), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), state_(state) {}

  static c10::DeviceType device_type() { return kNpu; }

  uint64_t current_seed() const override { return state_.seed; }
  void set_current_seed(uint64_t seed) override {
    restore({.seed = seed});
    if (current_capture() == nullptr) return;
    note_finding(
        {.rule = runtime::Rule::kOtherResult,
         .operation = "manual_seed",
         .card_does = "A card ignores the same seed during a capture, so each replay draws new numbers.",
         .evidence = "Ascend/pytorch torch_npu/csrc/aten/NPUGeneratorImpl.cpp",
         .instead = "Seed before each replay."});
  }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state_.seed;
  }
  uint64_t get_offset() const override {
    check_not_capturing("Generator.get_offset");
    return offset_in(current_capture());
  }
  void set_offset(uint64_t offset) override {
    check_not_capturing("Generator.set_offset");
    restore({state_.seed, offset});
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(state_)}, at::kByte);
    const RandomDraw state{state_.seed, offset_in(current_capture())};
    std::memcpy(bytes.mutable_data_ptr(), &state, sizeof(state));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    // A state of 8 bytes is a seed alone, as on CUDA.
    TORCH_CHECK(bytes.numel() == sizeof(state_) || bytes.numel() == sizeof(state_.seed),
                "An npu generator's state has 16 bytes, not ", bytes.numel(), pta_error(ErrorCode::kParam));
    std::array<uint64_t, 2> words{};
    std::memcpy(words.data(), bytes.data(), bytes.numel());
    restore({words[0], words[1]});
  }

  RandomDraw draw(const runtime::Capture* capture, uint64_t length) {
    const std::lock_guard lock(mutex_);
    uint64_t& offset = offset_in(capture);
    const uint64_t taken = std::exchange(offset, offset + length);
    // A program may restore any offset, but outside a capture none may pass for a handle.
    return {state_.seed, capture != nullptr ? taken : taken & ~kHandleBit};
  }

  // The range of its latest capture, and where it stands there.
  struct Captured {
    uint64_t capture = 0;
    uint64_t range = 0;
    uint64_t offset = 0;
  };
  Captured captured() {
    const std::lock_guard lock(mutex_);
    return captured_;
  }

 private:
  NpuGenerator* clone_impl() const override {
    check_not_capturing("Generator.clone_state");
    return new NpuGenerator(device_.index(), state_);
  }

  const runtime::Capture* current_capture() const {
    const bool has_stream = runtime::Runtime::started() && device_.index() < runtime::Runtime::device_count();
    return has_stream ? runtime::current_stream(device_.index()).capture() : nullptr;
  }

  uint64_t& offset_in(const runtime::Capture* capture) const {
    if (capture == nullptr) return state_.offset;
    if (captured_.capture != capture->id()) {
      const uint64_t range = open_range();
      captured_ = {capture->id(), range, kHandleBit | range << kPlaceBits};
    }
    return captured_.offset;
  }

  void restore(RandomDraw state) {
    TORCH_CHECK(state.offset % kOffsetStep == 0, "The generator's offset must be a multiple of 4, not ",
                state.offset, pta_error(ErrorCode::kValue));
    const runtime::Capture* capture = current_capture();
    TORCH_CHECK(capture == nullptr || state.seed == state_.seed,
                "A generator cannot get another seed during a capture, since a replay would not repeat that. "
                "NPUGeneratorImpl::set_current_seed can be called during stream capture only if new seed is "
                "the same as the original seed.",
                pta_error(ErrorCode::kNotSupported));
    state_.seed = state.seed;
    offset_in(capture) = state.offset;
  }

  mutable RandomDraw state_;
  mutable Captured captured_;
};

}  // namespace

const at::Generator& default_generator(int index) {
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>();
    for (int i = 0; i < runtime::kMaxDevices; ++i) {
      all->push_back(at::make_generator<NpuGenerator>(
          i, RandomDraw{.seed = c10::detail::getNonDeterministicRandom(/*is_cuda=*/true)}));
    }
    return all;
  }();
  index = index_or_current(index);
  runtime::check_device_index(index);
  return generators[index];
}

at::Generator new_generator(int index) {
  index = index_or_current(index);
  runtime::check_device_index(index);
  check_not_capturing("Generator");
  return at::make_generator<NpuGenerator>(index);
}

at::Generator generator_or_default(const std::optional<at::Generator>& generator, int device) {
  if (!generator || !generator->defined()) return default_generator(device);
  at::check_generator<NpuGenerator>(generator);
  return *generator;
}

RandomDraw draw_from(const at::Generator& generator, const runtime::Capture* capture) {
  return generator.get<NpuGenerator>()->draw(capture, kOffsetStep);
}

RandomDraw resolve(RandomDraw draw) {
  if (!is_handle(draw.offset)) return draw;
  const std::lock_guard lock(ranges_mutex);
  if (range_of(draw.offset) >= range_starts.size()) return draw;
  const RandomDraw start = range_starts[range_of(draw.offset)];
  return {start.seed, start.offset + place_of(draw.offset)};
}

std::optional<CapturedRange> CapturedRange::of(const at::Generator& generator,
                                               const runtime::Capture& capture, RandomDraw draw) {
  const NpuGenerator::Captured now = generator.get<NpuGenerator>()->captured();
  if (now.capture != capture.id() || !is_handle(draw.offset) || range_of(draw.offset) != now.range)
    return std::nullopt;
  return CapturedRange(generator, now.range);
}

void CapturedRange::extend_to(RandomDraw draw) {
  length_ = std::max(length_, place_of(draw.offset) + kOffsetStep);
}

void CapturedRange::close() {
  const uint64_t offset = generator_.get<NpuGenerator>()->captured().offset;
  if (is_handle(offset) && range_of(offset) == id_) length_ = place_of(offset);
}

RandomDraw CapturedRange::take_numbers() const {
  return generator_.get<NpuGenerator>()->draw(nullptr, length_);
}

void CapturedRange::tie(uint64_t id, RandomDraw numbers) {
  const std::lock_guard lock(ranges_mutex);
  range_starts[id] = numbers;
}

uint64_t seed_for(RandomDraw draw) {
  at::Philox4_32 philox(draw.seed, /*subsequence=*/draw.offset);
  const uint64_t high = philox();
  return high << 32 | philox();
}

const at::Generator& host_generator_for(RandomDraw draw) {
  thread_local const at::Generator generator = at::detail::createCPUGenerator();
  // Seeding a Mersenne Twister keeps 32 bits, so long runs would repeat a mask. Fill its whole state instead.
  at::Philox4_32 philox(draw.seed, /*subsequence=*/draw.offset);
  at::mt19937_data_pod state{.seed_ = draw.seed, .left_ = 1, .seeded_ = true, .next_ = 0};
  for (uint32_t& word : state.state_) word = philox();
  static const at::mt19937 kBlank;
  at::mt19937 engine = kBlank;
  engine.set_data(state);

  auto* impl = generator.get<at::CPUGeneratorImpl>();
  impl->set_engine(engine);
  impl->set_next_float_normal_sample(std::nullopt);
  impl->set_next_double_normal_sample(std::nullopt);
  return generator;
}

}  // namespace anypu::npu
