#include <pybind11/chrono.h>

#include "bindings/submodule.h"
#include "distributed/npu_backend.h"
#include "distributed/shm_backend.h"

namespace anypu::bindings {
namespace {

using distributed::HcclBackend;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;

template <class Backend>
using BackendClass = py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>;

// PyTorch tells the ranks that a new group leaves out. Here they have nothing to do.
void leave_out_of_split(const c10d::Backend& /*parent*/, const py::object& /*device*/) {}

template <class Backend>
void bind_plain_backend(py::module_& module, const char* name) {
  BackendClass<Backend>(module, name)
      .def(py::init([](c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                       std::chrono::milliseconds timeout, std::vector<int64_t> global_ranks) {
             const py::gil_scoped_release unlocked;
             return c10::make_intrusive<Backend>(
                 distributed::GroupSpec{std::move(store), rank, size, timeout, std::move(global_ranks)});
           }),
           py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("timeout") = kBackendDefaultTimeout,
           py::arg("global_ranks") = std::vector<int64_t>())
      .def_property_readonly("options", &Backend::getBackendOptions)
      .def("perform_nocolor_split", leave_out_of_split)
      .def("_reconnect", &Backend::reconnect, ReleaseGil());
}

void bind_hccl_backend(py::module_& module) {
  using Options = HcclBackend::Options;
  BackendClass<HcclBackend> backend(module, "ProcessGroupHCCL");
  py::class_<Options, c10d::Backend::Options, c10::intrusive_ptr<Options>>(backend, "Options")
      .def(py::init<>())
      .def("__deepcopy__",
           [](const Options& self, const py::dict& /*memo*/) { return c10::make_intrusive<Options>(self); })
      .def_property(
          "op_timeout",
          [](const Options& self) { return self.op_timeout.value_or(Options::kUnsetOpTimeout); },
          [](Options& self, std::chrono::milliseconds timeout) { self.op_timeout = timeout; })
      .def_readwrite("is_high_priority_stream", &Options::is_high_priority_stream)
      .def_readwrite("global_ranks_in_group", &Options::global_ranks_in_group)
      .def_readwrite("group_id", &Options::group_id)
      .def_readwrite("hccl_config", &Options::hccl_config);
  backend
      .def(py::init([](c10::intrusive_ptr<c10d::Store> store, int rank, int size, const Options& options) {
             const py::gil_scoped_release unlocked;
             const auto& ranks = options.global_ranks_in_group;
             return c10::make_intrusive<HcclBackend>(
                 distributed::GroupSpec{
                     std::move(store), rank, size, options.timeout, {ranks.begin(), ranks.end()}},
                 options);
           }),
           py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("options") = Options())
      .def(py::init([](c10::intrusive_ptr<c10d::Store> store, int rank, int size,
                       std::chrono::milliseconds timeout) {
             const py::gil_scoped_release unlocked;
             Options options;
             options.timeout = timeout;
             return c10::make_intrusive<HcclBackend>(
                 distributed::GroupSpec{std::move(store), rank, size, timeout, {}}, options);
           }),
           py::arg("store"), py::arg("rank"), py::arg("size"), py::arg("timeout"))
      .def_property_readonly("options", &HcclBackend::getBackendOptions)
      .def("perform_nocolor_split", leave_out_of_split)
      .def("_window_register_and_exchange", &HcclBackend::register_window, py::arg("window_size"),
           py::arg("peer_ranks"), ReleaseGil())
      .def("_get_window_mem", &HcclBackend::window)
      .def(
          "get_hccl_comm_name",
          [](HcclBackend& self, int /*rank*/, bool /*init_comm*/) { return self.communicator_name(); },
          py::arg("rank"), py::arg("init_comm") = true)
      .def(
          "get_coll_stream_id",
          [](HcclBackend& self, c10::Device device) {
            TORCH_CHECK_VALUE(device.is_privateuseone(), "Expected an npu device, but got ", device);
            return self.reveal_collective_stream(device.index()).id();
          },
          py::arg("device"), ReleaseGil())
      .def(
          "get_p2p_stream_id",
          [](HcclBackend& /*self*/, c10::Device /*device*/, int /*peer*/, int /*is_batched*/) {
            throw std::runtime_error(
                "No single stream has a peer's transfers here, since sends and receives each have their own" +
                error_line(ErrorModule::kDist, ErrorCode::kNotSupported));
          },
          py::arg("device"), py::arg("peer"), py::arg("is_batched"))
      .def(
          "get_hccl_comm",
          [](HcclBackend& /*self*/, int /*rank*/) {
            throw std::runtime_error("A virtual device has no handle for the vendor's library" +
                                     error_line(ErrorModule::kDist, ErrorCode::kNotSupported));
          },
          py::arg("rank"))
      .def(
          "abort_hccl_comm", [](HcclBackend& self, const std::string& /*reason*/) { self.abort(); },
          py::arg("reason") = "", ReleaseGil())
      .def(
          "resume_hccl_comm", [](HcclBackend& self, int /*device*/) { self.reconnect(); },
          py::arg("device_id"), ReleaseGil())
      .def("_reconnect", &HcclBackend::reconnect, ReleaseGil());
}

const Submodule distributed_bindings("distributed", [](py::module_& module) {
  bind_plain_backend<distributed::ShmBackend>(module, "ProcessGroupShm");
  bind_plain_backend<distributed::LcclBackend>(module, "ProcessGroupLCCL");
  bind_hccl_backend(module);
  module.def("drain_queues", &distributed::SerialQueue::drain_all, ReleaseGil());
});

}  // namespace
}  // namespace anypu::bindings
