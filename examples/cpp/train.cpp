// Trains a small network on whatever device is there, on one rank or several, without Python.

#include <anypu/anypu.h>
#include <cstdio>

#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

namespace dist = anypu::dist;

namespace {

struct Network : torch::nn::Module {
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(8, 32));
  torch::nn::Linear output = register_module("output", torch::nn::Linear(32, 1));

  torch::Tensor forward(const torch::Tensor& x) { return output(hidden(x).tanh()); }
};

void train() {
  dist::init();
  const c10::Device device = anypu::device();

  // All ranks start from the same weights, and each takes its share of the same data.
  anypu::manual_seed(0);
  Network network;
  network.to(device);
  const auto inputs = torch::randn({240, 8}).tensor_split(dist::world_size())[dist::rank()].to(device);
  const auto targets = inputs.sin().sum(1, /*keepdim=*/true);
  torch::optim::Adam optimizer(network.parameters(), /*learning rate*/ 0.02);

  anypu::Event start = anypu::create_event(/*enable_timing=*/true);
  anypu::Event end = anypu::create_event(/*enable_timing=*/true);
  start.record();
  for (int step = 0; step <= 60; ++step) {
    optimizer.zero_grad();
    const auto loss = (network.forward(inputs) - targets).square().mean();
    loss.backward();
    for (auto& parameter : network.parameters())
      parameter.mutable_grad() = dist::all_reduce(parameter.grad());
    optimizer.step();

    if (step % 20 != 0) continue;
    const auto mean_loss = dist::all_reduce(loss).item<double>();
    if (dist::rank() == 0) std::printf("step %2d  loss %.5f\n", step, mean_loss);
  }
  end.record();
  end.synchronize();

  std::printf("rank %d of %d on %s (%s): %.0f ms\n", dist::rank(), dist::world_size(), device.str().c_str(),
              anypu::device_name().value_or("no name").c_str(), start.elapsed_time(end));
  dist::shutdown();
}

}  // namespace

int main() {
  try {
    train();
  } catch (const c10::Error& error) {
    std::fprintf(stderr, "%s\n", error.what_without_backtrace());
    return 1;
  }
}
