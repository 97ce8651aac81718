#include "distributed/transfer_work.h"

#include "distributed/card_links.h"
#include "distributed/dry_job.h"
#include "npu/errors.h"
#include "npu/kernels/executor.h"
#include "runtime/streams/capture.h"

namespace anypu::distributed {
namespace {

uint64_t capture_on(const runtime::Stream& stream) {
  return stream.capture() != nullptr ? stream.capture()->id() : 0;
}

}  // namespace

// What the start and the end of a transfer share, in every replay too.
struct TransferWork::Passage final : npu::ReplayHook {
  Passage(const char* name, std::shared_ptr<Lane> lane, collectives::Mailbox::Handle transfer)
      : name(name), lane(std::move(lane)), first(transfer), latest(std::move(transfer)) {}

  void before(const runtime::Stream& stream) override {
    TORCH_CHECK(has_end, "This graph cannot be replayed: nothing waited for its ", name,
                " before the capture ended.", npu::pta_error(ErrorCode::kNotSupported));
    lane->starts.before(stream);
  }
  void after(const runtime::Stream& stream) override { lane->starts.after(stream); }

  const char* const name;
  const std::shared_ptr<Lane> lane;
  // 0 outside a capture.
  const uint64_t capture = capture_on(lane->stream);
  const collectives::Mailbox::Handle first;
  // A transfer moves one message, so each replay has another. Only the tasks use this.
  collectives::Mailbox::Handle latest;
  std::atomic<bool> has_end = false;
  std::optional<DryJob> dry;
};

TransferWork::TransferWork(CommunicatorPtr communicator, Job job, std::shared_ptr<Lane> lane,
                           collectives::Mailbox::Handle transfer)
    : StreamWork(communicator, job, lane->stream),
      pending_(std::move(communicator)),
      job_(std::move(job)),
      passage_(std::make_shared<Passage>(job_.name, std::move(lane), std::move(transfer))) {
  if (npu::is_dry_run()) passage_->dry.emplace(job_);
  const auto start = [passage = passage_, staging = job_.routine.staging,
                      sends = job_.type == c10d::OpType::SEND](collectives::Communicator& engine) {
    if (passage->capture != 0) passage->latest = passage->first->repeated();
    passage->dry ? passage->dry->start(*passage->latest) : staging.load();
    sends ? engine.mailbox().send(passage->latest) : engine.mailbox().receive(passage->latest);
  };
  passage_->lane->starts.before(stream_);
  launch_job(stream_, job_, GroupWork(pending_, start), passage_, why_unreplayable());
  passage_->lane->starts.after(stream_);
}

TransferWork::~TransferWork() {
  // A graph whose transfer has no end refuses to be replayed.
  if (passage_->capture != 0) return;
  try {
    TransferWork::ensure_end();
  } catch (const std::exception& error) {
    TORCH_WARN("A ", job_.name, " that nobody waited for may be incomplete: ", error.what());
  }
}

const char* TransferWork::why_unreplayable() const {
  if (stream_.capture() == nullptr) return nullptr;
  if (passage_->capture != stream_.capture()->id()) return "it began before the capture";
  if (job_.type == c10d::OpType::RECVANYSOURCE) return "the host would have to learn the sender";
  return nullptr;
}

void TransferWork::ensure_end() {
  const std::lock_guard lock(mutex_);
  if (!pending_) return;
  const runtime::Capture* capture = stream_.capture();
  TORCH_CHECK(passage_->capture == 0 || capture != nullptr, "A ", job_.name,
              " in a graph must be waited for before the capture ends.",
              npu::pta_error(ErrorCode::kNotSupported));
  const char* unreplayable = why_unreplayable();
  // A replay runs its launches one after another, so all that follows would wait too.
  if (capture != nullptr && &runtime::current_stream(stream_.device()) != &capture->origin())
    unreplayable = "only the stream that began the capture can wait for it";
  const auto end = [passage = passage_, routine = job_.routine,
                    line = job_.line](collectives::Communicator& engine) {
    engine.mailbox().wait(*passage->latest, routine.timeout);
    passage->dry ? passage->dry->end(*passage->latest) : routine.staging.store();
    if (line != nullptr) CardLinks::check_turn(*passage->latest, line);
  };
  launch_job(stream_, job_, GroupWork(pending_, end), passage_, unreplayable);
  pending_ = nullptr;
  passage_->has_end = true;
  end_here(/*with_future=*/false);
}

bool TransferWork::isCompleted() {
  if (passage_->capture == 0) {
    const std::lock_guard lock(mutex_);
    if (pending_ && !pending_->mailbox().test(*passage_->first)) return false;
  }
  ensure_end();
  return end_.query();
}

int TransferWork::sourceRank() const {
  end_.synchronize();
  return passage_->first->peer();
}

}  // namespace anypu::distributed
