#include "npu/kernels/generator.h"

#include <cstring>
#include <vector>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/PhiloxRNGEngine.h>

#include "npu/errors.h"
#include "npu/handles.h"

namespace anypu::npu {
namespace {

// Its state is the vendor's: 8 bytes of seed, then 8 of offset. DTensor relies on that layout.
class NpuGenerator final : public c10::GeneratorImpl {
 public:
  static constexpr uint64_t kOffsetStep = 4;

  explicit NpuGenerator(int index, RandomDraw state = {.seed = c10::default_rng_seed_val})
      : GeneratorImpl(npu_device(index), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), state_(state) {}

  static c10::DeviceType device_type() { return kNpu; }

  uint64_t current_seed() const override { return state_.seed; }
  void set_current_seed(uint64_t seed) override { state_ = {.seed = seed}; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state_.seed;
  }
  uint64_t get_offset() const override { return state_.offset; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetStep == 0, "The generator's offset must be a multiple of 4, not ", offset,
                pta_error(ErrorCode::kValue));
    state_.offset = offset;
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(state_)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(state_));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    // A state of 8 bytes is a seed alone, as on CUDA.
    TORCH_CHECK(bytes.numel() == sizeof(state_) || bytes.numel() == sizeof(state_.seed),
                "An npu generator's state has 16 bytes, not ", bytes.numel(), pta_error(ErrorCode::kParam));
    std::array<uint64_t, 2> words{};
    std::memcpy(words.data(), bytes.data(), bytes.numel());
    set_offset(words[1]);
    state_.seed = words[0];
  }

  RandomDraw draw() {
    const std::lock_guard lock(mutex_);
    const RandomDraw taken = state_;
    state_.offset += kOffsetStep;
    return taken;
  }

 private:
  NpuGenerator* clone_impl() const override { return new NpuGenerator(device_.index(), state_); }

  RandomDraw state_;
};

}  // namespace

const at::Generator& default_generator(int index) {
  static const auto& generators = *[] {
    auto* all = new std::vector<at::Generator>();
    for (int i = 0; i < runtime::kMaxDevices; ++i) {
      all->push_back(at::make_generator<NpuGenerator>(i));
      all->back().seed();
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
  return at::make_generator<NpuGenerator>(index);
}

RandomDraw draw_from(const std::optional<at::Generator>& generator, int device) {
  return at::get_generator_or_default<NpuGenerator>(generator, default_generator(device))->draw();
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
