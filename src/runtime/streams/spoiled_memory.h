#pragma once

#include <functional>
#include <memory>
#include <span>

#include "runtime/streams/failure.h"
#include "runtime/streams/task.h"

// Note [Spoiled memory]: kernels trust what earlier kernels have checked, so running one on the results of a
// failed task can crash the process. Dropping all later work would instead leave unrelated tensors silently
// wrong. So a task that fails spoils what it writes, and a task that reads spoiled memory is cancelled and
// spoils what it writes in turn. All other work runs.
//  - A result that was never computed stays spoiled until it is overwritten or freed.
//  - A tensor that was to be updated in place still holds its older values. It is sound again once the
//  failure
//    has been raised, so that a program can skip a bad batch and go on.
// Everything here is thread-safe, and costs one load while nothing is spoiled.
namespace anypu::runtime {

using TaskRunner = std::function<void(Task&)>;

// Runs the task, through the runner if there is one, or cancels it. Returns the failure for its stream to
// raise, or null. That is `pending`, the stream's earlier failure, if there is one.
std::shared_ptr<Failure> attempt(Task& task, const std::shared_ptr<Failure>& pending,
                                 const TaskRunner& runner = nullptr);

// For a task that attempts others: the `pending` that it was itself attempted with.
std::shared_ptr<Failure> pending_failure();

// For work on the calling thread, whose own errors go to the caller. Raises if the task reads spoiled memory.
void refuse_spoiled_inputs(Task& task);
void note_overwritten(Task& task);

bool any_memory_spoiled();
// Drops what is known of the device's freed memory. `live` is in ascending order.
void forget_spoiled_memory(int device, std::span<const AllocationId> live);

}  // namespace anypu::runtime
