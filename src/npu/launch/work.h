#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include <ATen/core/ivalue.h>

#include "npu/kernels/generator.h"
#include "npu/launch/access.h"
#include "runtime/streams/task.h"

namespace anypu::npu {

// What a launch does. It holds addresses, aliases and its own copies of plain values: nothing that the
// program can change after the call, and no npu tensor, since that would hide the early reuse of memory that
// a card shows. A graph runs it many times.
class Work : public runtime::Task {
 public:
  // `numbers` mean something only if the launch has a draw.
  virtual void execute(RandomDraw numbers) = 0;
  // Work starts on the caller's stack, since tiny work never leaves it.
  virtual std::unique_ptr<Work> move_to_heap() = 0;
  // A copy with another value for one argument. Throws if the results would then look different.
  virtual std::unique_ptr<Work> rebound(std::string_view argument, const c10::IValue& value) const;

  // Executes as a stream's task: PyTorch's errors lose their C++ backtrace, and warnings wait for the host.
  void run() final;
  std::span<const runtime::Touch> touches() override;

  // For `launch`. The accesses are borrowed until touches() is first called.
  void describe(c10::ArrayRef<Access> accesses, RandomDraw draw) {
    accesses_ = accesses;
    draw_ = draw;
    touches_.clear();
  }
  RandomDraw draw() const { return draw_; }

 private:
  c10::ArrayRef<Access> accesses_;
  c10::SmallVector<runtime::Touch, 3> touches_;
  RandomDraw draw_;
};

// Work that is a function, of the random numbers or of nothing.
template <typename Function>
class FunctionWork final : public Work {
 public:
  explicit FunctionWork(Function function) : function_(std::move(function)) {}

  void execute(RandomDraw numbers) override {
    if constexpr (std::is_invocable_v<Function&, RandomDraw>) {
      function_(numbers);
    } else {
      function_();
    }
  }
  std::unique_ptr<Work> move_to_heap() override { return std::make_unique<FunctionWork>(std::move(*this)); }

 private:
  Function function_;
};

// Work that calls `function(inner, numbers)` in the place of other work.
template <typename Function>
std::unique_ptr<Work> wrap_work(std::unique_ptr<Work> inner, Function function) {
  struct Wrapper final : Work {
    Wrapper(std::unique_ptr<Work> inner, Function function)
        : inner(std::move(inner)), function(std::move(function)) {}
    void execute(RandomDraw numbers) override { function(*inner, numbers); }
    void cancel(const std::string& why) override { inner->cancel(why); }
    std::unique_ptr<Work> move_to_heap() override {
      return std::make_unique<Wrapper>(std::move(inner), function);
    }
    std::unique_ptr<Work> rebound(std::string_view argument, const c10::IValue& value) const override {
      return std::make_unique<Wrapper>(inner->rebound(argument, value), function);
    }

    std::unique_ptr<Work> inner;
    Function function;
  };
  return std::make_unique<Wrapper>(std::move(inner), std::move(function));
}

}  // namespace anypu::npu
