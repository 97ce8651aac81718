// An RPC agent with device maps for npu. PyTorch's own can name only CPUs and CUDA devices on the wire, so
// this one sends tensors through the CPU, and adds one that says where they belong.
#if __has_include(<tensorpipe/tensorpipe.h>)
#define USE_TENSORPIPE

#include <ATen/ops/tensor.h>
#include <torch/csrc/distributed/autograd/context/container.h>
#include <torch/csrc/distributed/autograd/rpc_messages/propagate_gradients_req.h>
#include <torch/csrc/distributed/rpc/request_callback_impl.h>
#include <torch/csrc/distributed/rpc/tensorpipe_agent.h>

#include "bindings/submodule.h"
#include "npu/handles.h"

namespace anypu::bindings {
namespace {

namespace rpc = torch::distributed::rpc;
using MessagePtr = c10::intrusive_ptr<rpc::Message>;
using FuturePtr = c10::intrusive_ptr<rpc::JitFuture>;

int64_t wire_number(c10::Device device) { return device.is_cpu() ? -1 : device.index(); }
c10::Device wire_device(int64_t number) {
  return number < 0 ? c10::Device(c10::kCPU) : npu::npu_device(static_cast<int>(number));
}

at::Tensor on_device(const at::Tensor& tensor, c10::Device device) {
  if (tensor.device() == device) return tensor;
  return tensor.detach().to(device).set_requires_grad(tensor.requires_grad());
}

// The added tensor lists each other one's device, and then the pairs of the map.
MessagePtr for_the_wire(const rpc::Message& message, const rpc::DeviceMap& map) {
  std::vector<at::Tensor> tensors;
  std::vector<int64_t> route;
  for (const at::Tensor& tensor : message.tensors()) {
    const auto target = map.find(tensor.device());
    TORCH_CHECK(target != map.end() || tensor.is_cpu(), "RPC found a tensor on ", tensor.device(),
                ", for which the caller has no device mapping. Add one with set_device_map");
    route.push_back(wire_number(target == map.end() ? tensor.device() : target->second));
    tensors.push_back(on_device(tensor, c10::kCPU));
  }
  for (const auto& [from, to] : map) route.insert(route.end(), {wire_number(from), wire_number(to)});
  tensors.push_back(at::tensor(route, at::kLong));
  return c10::make_intrusive<rpc::Message>(std::vector<char>(message.payload()), std::move(tensors),
                                           message.type(), message.id());
}

// Moves the tensors to their devices, and returns the map for an answer.
rpc::DeviceMap take_from_the_wire(rpc::Message& message) {
  std::vector<at::Tensor>& tensors = message.tensors();
  TORCH_CHECK(!tensors.empty() && tensors.back().scalar_type() == at::kLong && tensors.back().dim() == 1 &&
                  tensors.back().numel() >= std::ssize(tensors) - 1,
              "Every worker of an RPC group must use NPU_TENSORPIPE if one does");
  const at::Tensor added = std::move(tensors.back());
  tensors.pop_back();
  const auto route = added.accessor<int64_t, 1>();
  int64_t next = 0;
  for (at::Tensor& tensor : tensors) tensor = on_device(tensor, wire_device(route[next++]));
  rpc::DeviceMap reverse;
  for (; next + 1 < route.size(0); next += 2)
    reverse.emplace(wire_device(route[next + 1]), wire_device(route[next]));
  return reverse;
}

FuturePtr then_convert(const FuturePtr& future, std::function<MessagePtr(MessagePtr)> convert) {
  return future->then(
      [convert = std::move(convert)](rpc::JitFuture& done) {
        return c10::IValue(convert(done.value().toCustomClass<rpc::Message>()));
      },
      future->elementType());
}

// If the node that receives these gradients has a stream, PyTorch's engine asks CUDA to order them with it.
// They were copied to their device with a wait, so they need no order, and the node needs no inputs.
void forget_stream_of_sender(const rpc::Message& request) {
  namespace autograd = torch::distributed::autograd;
  const autograd::AutogradMetadata ids =
      autograd::PropagateGradientsReq::fromMessage(request)->getAutogradMetadata();
  autograd::DistAutogradContainer::getInstance()
      .retrieveContext(ids.autogradContextId)
      ->retrieveSendFunction(ids.autogradMessageId)
      ->clear_input_metadata();
}

class MappingCallback final : public rpc::RequestCallback {
  FuturePtr processMessage(rpc::Message& request, std::vector<c10::Stream> streams) const override {
    const rpc::DeviceMap reverse = take_from_the_wire(request);
    if (request.type() == rpc::MessageType::BACKWARD_AUTOGRAD_REQ) forget_stream_of_sender(request);
    return then_convert(inner_(request, std::move(streams)),
                        [reverse](const MessagePtr& response) { return for_the_wire(*response, reverse); });
  }

  rpc::RequestCallbackImpl inner_;
};

rpc::TensorPipeRpcBackendOptions without_devices(rpc::TensorPipeRpcBackendOptions options) {
  options.deviceMaps.clear();
  options.devices.clear();
  return options;
}

class MappingAgent final : public rpc::TensorPipeAgent {
 public:
  MappingAgent(const c10::intrusive_ptr<c10d::Store>& store, std::string name, rpc::worker_id_t rank,
               int size, const rpc::TensorPipeRpcBackendOptions& options)
      : TensorPipeAgent(store, std::move(name), rank, size, without_devices(options), {}, {},
                        std::make_unique<MappingCallback>()),
        maps_(options.deviceMaps) {}

  rpc::DeviceMap getDeviceMap(const rpc::WorkerInfo& to) const override {
    const auto map = maps_.find(to.name_);
    return map == maps_.end() ? rpc::DeviceMap() : map->second;
  }

  // Distributed autograd passes the reverse of the forward pass's map.
  FuturePtr send(const rpc::WorkerInfo& to, MessagePtr request, float timeout,
                 const rpc::DeviceMap& map) override {
    MessagePtr staged = for_the_wire(*request, map.empty() ? getDeviceMap(to) : map);
    return then_convert(TensorPipeAgent::send(to, std::move(staged), timeout, {}), [](MessagePtr response) {
      take_from_the_wire(*response);
      return response;
    });
  }

 private:
  const std::unordered_map<std::string, rpc::DeviceMap> maps_;
};

std::shared_ptr<rpc::TensorPipeAgent> make_rpc_agent(const c10::intrusive_ptr<c10d::Store>& store,
                                                     std::string name, rpc::worker_id_t rank, int size,
                                                     const rpc::TensorPipeRpcBackendOptions& options) {
  // Its destructor joins threads that may need the interpreter's lock.
  return {new MappingAgent(store, std::move(name), rank, size, options), [](MappingAgent* agent) {
            std::optional<py::gil_scoped_release> unlocked;
            if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) unlocked.emplace();
            delete agent;
          }};
}

const Submodule kDistributedRpc("distributed", [](py::module_& module) {
  module.def("make_rpc_agent", &make_rpc_agent, py::call_guard<py::gil_scoped_release>());
});

}  // namespace
}  // namespace anypu::bindings

#endif
