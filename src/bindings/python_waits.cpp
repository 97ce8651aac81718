// Makes every wait in the library release the GIL and notice Ctrl-C.

#include <atomic>
#include <csignal>

#include <torch/csrc/autograd/graph_task.h>

#include "base/interrupt.h"
#include "bindings/submodule.h"

namespace anypu::bindings {
namespace {

// During backward the main thread sleeps inside PyTorch, where Python's signal handler cannot run, and the
// thread that waits for the device is one of autograd's. So a handler in front of Python's notes the time of
// the signal.
struct sigaction python_sigint_action;
std::atomic<std::chrono::steady_clock::rep> last_sigint{0};

void note_sigint(int signal) {
  last_sigint = std::chrono::steady_clock::now().time_since_epoch().count();
  python_sigint_action.sa_handler(signal);
}

// Needs the GIL. False if the program has its own plans for SIGINT.
bool watch_sigint() {
  const py::module_ signal = py::module_::import("signal");
  if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return false;
  struct sigaction current{};
  sigaction(SIGINT, nullptr, &current);
  const bool plain_function =
      (current.sa_flags & SA_SIGINFO) == 0 && current.sa_handler != SIG_DFL && current.sa_handler != SIG_IGN;
  // Only once: a handler installed later may forward to ours, and the two would call each other.
  if (plain_function && python_sigint_action.sa_handler == nullptr) {
    python_sigint_action = current;
    current.sa_handler = note_sigint;
    sigaction(SIGINT, &current, nullptr);
  }
  return true;
}

void check_interrupt() {
  // A thread that Python has never seen has no signals to handle, and must not start taking the GIL.
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) {
    last_sigint = 0;
    throw py::error_already_set();
  }
  if (torch::autograd::get_current_graph_task_id() < 0 || !watch_sigint()) return;
  const std::chrono::steady_clock::time_point when(
      std::chrono::steady_clock::duration(last_sigint.exchange(0)));
  if (std::chrono::steady_clock::now() - when < 10 * kInterruptPeriod) {
    throw std::runtime_error("backward was interrupted while it waited for the device");
  }
}

void without_gil(const std::function<void()>& wait) {
  if (Py_IsInitialized() == 0 || PyGILState_Check() == 0) return wait();
  const py::gil_scoped_release released;
  wait();
}

const Submodule kWaits("npu", [](py::module_& /*module*/) {
  set_wait_hooks({.check_interrupt = check_interrupt, .unlocked = without_gil});
});

}  // namespace
}  // namespace anypu::bindings
