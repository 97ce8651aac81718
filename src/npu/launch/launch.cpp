#include "npu/launch/launch.h"

#include "npu/errors.h"
#include "npu/findings/calls.h"
#include "npu/findings/findings.h"
#include "npu/kernels/executor.h"
#include "npu/kernels/kernel_warnings.h"
#include "npu/launch/observer.h"
#include "npu/launch/recording.h"
#include "runtime/streams/spoiled_memory.h"

namespace anypu::npu {
namespace {

bool needs_the_host(const Launch& launch) {
  return launch.kind == LaunchKind::kHostRead || launch.timing == Timing::kAfterDraining;
}

bool is_brief_when_dry(const Launch& launch) {
  return is_dry_run() && launch.kind <= LaunchKind::kCopy && !launch.waits_for_caller &&
         !launch.work.may_block;
}

void refuse_if_not_recordable(const Launch& launch) {
  if (needs_the_host(launch))
    runtime::refuse_during_capture(c10::str(launch.name, ", which makes the host wait,").c_str());
  TORCH_CHECK(launch.unreplayable == nullptr, launch.name,
              " cannot be captured in a graph: ", launch.unreplayable, pta_error(ErrorCode::kNotSupported));
}

void label(Work& work, const Launch& launch, RandomDraw draw) {
  work.name = launch.name;
  work.may_block = launch.work.may_block || launch.involves_others();
  work.stops_at_failure = launch.kind == LaunchKind::kCollective;
  // A replay's recorded launches answer for their own memory.
  work.describe(launch.kind == LaunchKind::kReplay ? c10::ArrayRef<Access>() : launch.accesses, draw);
}

// The work goes to the caller's thread, and so do its errors.
void run_after_stream(const runtime::Stream& stream, const Launch& launch, Work& work) {
  const bool is_seen = launch.timing != Timing::kAfterDraining || launches_block(stream);
  if (is_seen && !launches_block(stream)) note_host_sync(launch.name);
  const auto wait = [&] { is_seen ? stream.synchronize() : stream.drain(); };
  try {
    wait();
  } catch (const std::exception& error) {
    work.cancel(error.what());
    throw;
  }
  issue_kernel_warnings();
  runtime::refuse_spoiled_inputs(work);
  const auto task = runtime::make_task([&] { work.execute(resolve(work.draw())); });
  task->may_block = work.may_block;
  try {
    stream.queue().run_here(*task);
  } catch (const runtime::InnerFailure& inner) {
    inner.failure->raise_once();
  }
  runtime::note_overwritten(work);
  if (!executor().abilities.finishes_with_task) wait();
}

}  // namespace

bool launches_block(const runtime::Stream& stream) {
  return runtime::Runtime::operators_block() && stream.capture() == nullptr;
}

RandomDraw launch(const runtime::Stream& stream, const Launch& launch) {
  Recording* const recording = Recording::of(stream);
  const bool is_observed = LaunchObserver::any_active();
  const bool is_optional = launch.timing == Timing::kAtOnceOrNever;
  if (is_optional && (recording != nullptr || is_observed || launch.draw)) return {};
  if (recording != nullptr) refuse_if_not_recordable(launch);

  RandomDraw draw;
  if (launch.draw) {
    const at::Generator generator = generator_or_default(launch.draw->generator, stream.device());
    draw = recording != nullptr ? recording->draw_from(generator) : draw_from(generator, nullptr);
  }

  std::unique_ptr<Work> moved;
  const auto on_heap = [&] { return moved ? std::move(moved) : launch.work.move_to_heap(); };
  if (is_observed) moved = LaunchObserver::show_to_all(stream, launch, on_heap());
  Work& work = moved ? *moved : launch.work;
  label(work, launch, draw);
  if (launch.is_counted && !launch.involves_others()) count_operator(launch.name);

  if (recording != nullptr) {
    recording->add(stream, launch, on_heap());
    recording->count_task(stream);
  } else if (is_optional) {
    stream.queue().run_if_idle(work);
  } else if (needs_the_host(launch) ||
             (!launch.involves_others() && !launch.waits_for_caller && launches_block(stream))) {
    run_after_stream(stream, launch, work);
  } else if (const bool tiny = launch.tiny || is_brief_when_dry(launch);
             !tiny || !stream.queue().run_if_idle(work)) {
    if (!tiny) executor().prepare_to_queue();
    std::unique_ptr<Work> queued = on_heap();
    queued->touches();
    stream.queue().submit(std::move(queued));
  }
  issue_kernel_warnings();
  return draw;
}

}  // namespace anypu::npu
