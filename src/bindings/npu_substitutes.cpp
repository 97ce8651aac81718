// The table of substitutes, and the launches and memory accesses of Triton's interpreter.

#include "bindings/submodule.h"
#include "npu/compiled/interpreted_kernel.h"
#include "npu/findings/calls.h"
#include "npu/findings/source_line.h"
#include "runtime/report/substitutes.h"

namespace anypu::bindings {
namespace {

// The bytes of a C-contiguous NumPy array, or of None.
class ArrayBytes {
 public:
  ArrayBytes(const py::handle& array, int flags) {
    if (!array.is_none() && PyObject_GetBuffer(array.ptr(), &view_, flags | PyBUF_C_CONTIGUOUS) != 0)
      throw py::error_already_set();
  }
  ~ArrayBytes() { PyBuffer_Release(&view_); }
  ArrayBytes(const ArrayBytes&) = delete;

  char* data() const { return static_cast<char*>(view_.buf); }
  size_t item_size() const { return view_.itemsize; }
  size_t count() const { return view_.len == 0 ? 0 : view_.len / view_.itemsize; }

 private:
  Py_buffer view_{};
};

enum class LaneOperation { kLoad, kStore, kUpdate };

template <LaneOperation kOperation>
void access_lanes(npu::KernelMemory& memory, int argument, const py::handle& addresses,
                  const py::handle& mask, const py::handle& values) {
  const ArrayBytes where(addresses, 0), active(mask, 0);
  const ArrayBytes what(values, kOperation == LaneOperation::kLoad ? PyBUF_WRITABLE : 0);
  const bool mask_fits = mask.is_none() || (active.item_size() == 1 && active.count() == where.count());
  if (where.item_size() != sizeof(uint64_t) || what.count() != where.count() || !mask_fits)
    throw py::value_error("the pointers, the mask and the values differ in size");
  const npu::KernelMemory::Lanes lanes{{reinterpret_cast<const uint64_t*>(where.data()), where.count()},
                                       reinterpret_cast<const bool*>(active.data()),
                                       what.item_size(),
                                       argument};
  if constexpr (kOperation == LaneOperation::kLoad) memory.load(lanes, what.data());
  if constexpr (kOperation == LaneOperation::kStore) memory.store(lanes, what.data());
  if constexpr (kOperation == LaneOperation::kUpdate) memory.admit_update(lanes);
}

// The function returns None, or the text of the kernel's failure.
npu::InterpretedKernel::Programs programs_of(const py::function& function) {
  const std::shared_ptr<const py::function> held(new py::function(function), [](const py::function* dropped) {
    // Work that is dropped during the interpreter's shutdown leaks its function.
    if (Py_IsInitialized() == 0) return;
    const py::gil_scoped_acquire gil;
    delete dropped;
  });
  return [held](npu::KernelMemory& memory) {
    const py::gil_scoped_acquire gil;
    try {
      const py::object failure = (*held)(py::cast(&memory, py::return_value_policy::reference));
      if (!failure.is_none()) throw std::runtime_error(failure.cast<std::string>());
    } catch (const py::error_already_set& error) {
      throw std::runtime_error(error.what());
    }
  };
}

void launch_interpreted(npu::InterpretedKernel& kernel, const npu::InterpretedKernel::Tensors& tensors,
                        const py::function& programs, bool is_tiny) {
  kernel.launch(tensors, programs_of(programs), is_tiny);
}

const Submodule kNpuSubstitutes("npu", [](py::module_& module) {
  module.def("substitutes", [] {
    py::list rows;
    for (const runtime::Substitute& row : runtime::all_substitutes())
      rows.append(py::make_tuple(row.name, row.is_package, row.supplied_to, row.untested));
    return rows;
  });
  module.def("count_substitute", [](const std::string& name) {
    if (runtime::substitute_of(name) == nullptr) throw py::value_error(name + " belongs to no substitute");
    runtime::CallCounts::of_process().count(runtime::CallKind::kSubstitute, npu::intern(name), "",
                                            npu::is_in_backward);
  });
  py::class_<npu::KernelMemory>(module, "KernelMemory")
      .def("load", access_lanes<LaneOperation::kLoad>)
      .def("store", access_lanes<LaneOperation::kStore>)
      .def("admit_update", access_lanes<LaneOperation::kUpdate>);
  py::class_<npu::InterpretedKernel>(module, "InterpretedKernel")
      .def(py::init<const std::string&>())
      .def("launch", torch::wrap_pybind_function(launch_interpreted));
});

}  // namespace
}  // namespace anypu::bindings
