#include "distributed/gloo_network.h"

#include <ATen/ops/from_blob.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "portable/dist/backend_registry.h"

namespace anypu::distributed {
namespace {

class GlooNetwork final : public collectives::Network {
 public:
  GlooNetwork(c10::intrusive_ptr<c10d::Backend> gloo, int size) : gloo_(std::move(gloo)), receives_(size) {}

  void send(int peer, std::vector<std::byte> message) override {
    auto tensors = as_tensors(message);
    const std::lock_guard lock(mutex_);
    if (auto work = unless_disconnected([&] { return gloo_->send(tensors, peer, 0); })) {
      sends_.push_back({std::move(message), std::move(work)});
    }
  }

  void flush(collectives::Timeout timeout) override {
    // A second caller must also wait for the sends that the first has taken.
    const std::unique_lock one_at_a_time(flush_mutex_, timeout);
    std::vector<Send> sends;
    {
      const std::lock_guard lock(mutex_);
      sends.swap(sends_);
    }
    for (const Send& send : sends) unless_disconnected([&] { return send.work->wait(timeout); });
  }

  bool receive(int peer, std::span<std::byte> buffer) override {
    // An idle connection is no fault, and a timeout would make Gloo close all of them.
    constexpr std::chrono::years kForever{20};
    auto tensors = as_tensors(buffer);
    const auto work = unless_disconnected([&] { return gloo_->recv(tensors, peer, 0); });
    {
      const std::lock_guard lock(mutex_);
      if (!work || closed_) return false;
      receives_[peer] = work;
    }
    return unless_disconnected([&] { return work->wait(kForever); });
  }

  void close() override {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    for (auto& work : receives_) {
      if (work) std::exchange(work, nullptr)->abort();
    }
  }

 private:
  struct Send {
    std::vector<std::byte> message;
    c10::intrusive_ptr<c10d::Work> work;
  };

  static std::vector<at::Tensor> as_tensors(std::span<std::byte> bytes) {
    return {at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte)};
  }

  // Gloo throws once a connection is lost. The engine learns of that from receive(), and names the peer.
  template <class Call>
  static std::invoke_result_t<Call> unless_disconnected(const Call& call) {
    try {
      return call();
    } catch (const std::exception&) {
      return {};
    }
  }

  const c10::intrusive_ptr<c10d::Backend> gloo_;
  std::mutex mutex_;
  std::timed_mutex flush_mutex_;
  std::vector<Send> sends_;
  std::vector<c10::intrusive_ptr<c10d::Work>> receives_;
  bool closed_ = false;
};

}  // namespace

std::unique_ptr<collectives::Network> connect_gloo(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                                   int size, std::chrono::milliseconds timeout) {
  const auto make_gloo = portable::find_backend("gloo", c10::kCPU);
  TORCH_CHECK(make_gloo,
              "some ranks share no memory with this one, and this build has no Gloo to reach them");
  return std::make_unique<GlooNetwork>((*make_gloo)(store, rank, size, timeout), size);
}

}  // namespace anypu::distributed
