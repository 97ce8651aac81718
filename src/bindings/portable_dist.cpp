#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "bindings/submodule.h"
#include "portable/dist/collectives.h"
#include "portable/dist/job.h"
#include "portable/dist/main_first.h"
#include "portable/dist/reduction.h"
#include "portable/dist/rendezvous.h"

namespace anypu::bindings {
namespace {

py::handle torch_distributed() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<py::object> module;
  return module.call_once_and_store_result([] { return py::module_::import("torch.distributed"); })
      .get_stored();
}

portable::GroupPtr python_default_group() {
  const py::gil_scoped_acquire gil;
  const py::object group = torch_distributed().attr("group").attr("WORLD");
  return group.is_none() ? portable::GroupPtr() : portable::GroupPtr::reclaim_copy(group.cast<dist::Group>());
}

std::vector<int> python_global_ranks(c10d::ProcessGroup& group) {
  const py::gil_scoped_acquire gil;
  const py::object known = torch_distributed().attr("distributed_c10d").attr("_world").attr("pg_group_ranks");
  const py::object ranks = known.attr("get")(py::cast(&group, py::return_value_policy::reference));
  if (ranks.is_none()) return {};
  std::vector<int> result(py::len(ranks));
  for (const auto& [global, member] : ranks.cast<py::dict>())
    result.at(member.cast<size_t>()) = global.cast<int>();
  return result;
}

void bind_portable_dist(py::module_& module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  portable::set_group_hooks({python_default_group, python_global_ranks});

  module.def("is_distributed", &dist::is_distributed);
  module.def("rank", &dist::rank);
  module.def("world_size", &dist::world_size);
  module.def("local_rank", &dist::local_rank);
  module.def("local_world_size", &dist::local_world_size);
  module.def("backend", &portable::backend_for);
  module.def("launch", [] {
    const portable::Placement placement = portable::read_placement();
    return py::make_tuple(placement.launcher, placement.variables);
  });

  module.def(
      "open_store",
      [](std::chrono::milliseconds timeout) {
        const portable::Placement placement = portable::read_placement();
        auto store = portable::open_store(placement, timeout);
        portable::settle_on_host(*store, placement.rank, placement.world_size);
        return store;
      },
      Unlocked());
  module.def("adopt_default_group", [] { dist::init(); }, Unlocked());
  module.def("shutdown", &dist::shutdown, Unlocked());

  module.def(
      "all_reduce",
      [](const at::Tensor& x, bool check, bool weak, dist::Group group, const std::string& op) {
        return portable::all_reduce({x, check, weak}, portable::parse_reduce_op(op), group);
      },
      Unlocked());
  module.def(
      "all_gather",
      [](const at::Tensor& x, bool check, bool weak, dist::Group group) {
        return portable::all_gather({x, check, weak}, group);
      },
      Unlocked());
  module.def(
      "broadcast",
      [](const at::Tensor& x, bool check, bool weak, dist::Group group, std::optional<int> src) {
        return portable::broadcast({x, check, weak}, src, group);
      },
      Unlocked());
  module.def("barrier", &dist::barrier, Unlocked());
  module.def("refuse", &portable::refuse, Unlocked());
  module.def("all_gather_bytes", [](const std::string& bytes, dist::Group group) {
    std::vector<std::string> all;
    {
      const py::gil_scoped_release unlocked;
      all = portable::all_gather_bytes(bytes, group);
    }
    return std::vector<py::bytes>(all.begin(), all.end());
  });
  module.def("broadcast_bytes",
             [](const std::function<std::string()>& make_bytes, std::optional<int> src, dist::Group group) {
               std::string bytes;
               {
                 const py::gil_scoped_release unlocked;
                 bytes = portable::broadcast_bytes(make_bytes, src, group);
               }
               return py::bytes(bytes);
             });

  py::class_<portable::MainFirst>(module, "MainFirst")
      .def(py::init([](bool local_only) {
        const py::gil_scoped_release unlocked;
        return std::make_unique<portable::MainFirst>(local_only);
      }))
      .def("leave", &portable::MainFirst::leave, Unlocked());
}

const Submodule portable_dist_bindings("portable", bind_portable_dist);

}  // namespace
}  // namespace anypu::bindings
