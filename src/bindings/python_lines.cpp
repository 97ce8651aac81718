// Tells the checks which line of the user's Python program is running.

#include <unordered_map>

#include "bindings/submodule.h"
#include "npu/findings/source_line.h"

namespace anypu::bindings {
namespace {

struct CodeInfo {
  std::string file;
  std::string function;
  // PyTorch's, Triton's or ours.
  bool in_library;
  std::unordered_map<int, const char*> lines;
};

std::string folder_of(const char* package) {
  return py::module_::import(package).attr("__path__").cast<py::list>()[0].cast<std::string>() + "/";
}

std::string printable(const py::handle& text) {
  return text.attr("encode")("utf-8", "backslashreplace").cast<std::string>();
}

// Guarded by the GIL. Code objects are kept alive, so that their addresses stay theirs.
CodeInfo& info_of(PyFrameObject* frame) {
  static auto& known = *new std::unordered_map<PyObject*, CodeInfo>();
  auto code = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  if (const auto found = known.find(code.ptr()); found != known.end()) return found->second;

  CodeInfo info{printable(code.attr("co_filename")), printable(code.attr("co_name"))};
  info.in_library = info.file.starts_with(folder_of("torch")) || info.file.starts_with(folder_of("anypu")) ||
                    info.file.ends_with("/contextlib.py") || info.file.ends_with("/triton/runtime/jit.py") ||
                    info.file.ends_with("/triton/runtime/autotuner.py");
  return known.emplace(code.release().ptr(), std::move(info)).first->second;
}

const char* line_of(PyFrameObject* frame) {
  CodeInfo& info = info_of(frame);
  const int number = PyFrame_GetLineNumber(frame);
  const char*& line = info.lines[number];
  if (line == nullptr) line = npu::intern(info.file + ":" + std::to_string(number) + " in " + info.function);
  return line;
}

npu::SourceLine locate_python_line() {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return {};
  const py::gil_scoped_acquire gil;
  PyFrameObject* const innermost = PyEval_GetFrame();
  if (innermost == nullptr) return {};
  const py::error_scope pending_error;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(innermost));
  while (frame) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    if (!info_of(raw).in_library) return {line_of(raw), raw != innermost};
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return {line_of(innermost), true};
}

const Submodule kLines("npu", [](py::module_& /*module*/) { npu::set_python_locator(locate_python_line); });

}  // namespace
}  // namespace anypu::bindings
