#pragma once

#include "distributed/stream_work.h"

namespace anypu::distributed {

// A send or a receive on npu. Its lane starts it at the call, but stops for it only once somebody needs it to
// have ended. Otherwise it would hold up the next one, which the peer may want first.
class TransferWork final : public StreamWork {
 public:
  // Launches the start. The lane must already wait for whatever the transfer follows.
  TransferWork(CommunicatorPtr communicator, Job job, std::shared_ptr<Lane> lane,
               collectives::Mailbox::Handle transfer);
  // The tensor's memory must not be reused before the transfer has ended.
  ~TransferWork() override;

  bool isCompleted() override;
  int sourceRank() const override;

 private:
  struct Passage;

  void ensure_end() override;
  const char* why_unreplayable() const;

  // Null once the end has been launched.
  CommunicatorPtr pending_;
  const Job job_;
  const std::shared_ptr<Passage> passage_;
};

}  // namespace anypu::distributed
