#include "distributed/shm_backend.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include "base/interrupt.h"
#include "portable/dist/backend_registry.h"

namespace anypu::distributed {
namespace {

const Rules& shm_rules() {
  static const auto* rules = new Rules("shm", c10::kCPU, {});
  return *rules;
}

template <class Call>
void with_c10d_errors(const Call& call) {
  try {
    call();
  } catch (const collectives::GroupError& error) {
    shm_rules().raise(error);
  }
}

class CollectiveWork final : public c10d::Work {
 public:
  CollectiveWork(int rank, Job& job) : Work(rank, job.type), results_(std::move(job.results)) {}

  void complete(const std::exception_ptr& error) {
    c10::intrusive_ptr<c10::ivalue::Future> future;
    {
      const std::lock_guard lock(mutex_);
      completed_ = true;
      exception_ = error;
      future = future_;
    }
    cv_.notify_all();
    if (future) settle(*future);
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const auto start = std::chrono::steady_clock::now();
    const auto try_wait = [&] {
      std::unique_lock lock(mutex_);
      if (cv_.wait_for(lock, kInterruptPeriod, [this] { return completed_; })) return true;
      TORCH_CHECK_WITH(DistBackendError,
                       timeout <= kNoTimeout || std::chrono::steady_clock::now() - start < timeout,
                       "shm: wait() timed out after ", collectives::format_seconds(timeout));
      return false;
    };
    if (!isCompleted()) wait_interruptibly(try_wait);
    forget_waited_work(*this);
    if (exception_) std::rethrow_exception(exception_);
    return true;
  }

  std::vector<at::Tensor> result() override { return results_; }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const std::lock_guard lock(mutex_);
    if (!future_) {
      future_ = make_future();
      if (completed_) settle(*future_);
    }
    return future_;
  }

 private:
  void settle(c10::ivalue::Future& future) const {
    if (exception_) return future.setError(exception_);
    future.markCompleted(results_);
  }

  const std::vector<at::Tensor> results_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

class MessageWork final : public c10d::Work {
 public:
  MessageWork(CommunicatorPtr communicator, Job job, collectives::Mailbox::Handle transfer)
      : Work(communicator->group().rank(), job.type),
        communicator_(std::move(communicator)),
        job_(std::move(job)),
        transfer_(std::move(transfer)) {}

  bool isCompleted() override {
    if (!communicator_->mailbox().test(*transfer_)) return false;
    if (transfer_->is_done()) wait(kNoTimeout);
    return true;
  }

  bool isSuccess() const override { return transfer_->is_done() || !communicator_->group().has_failed(); }

  bool wait(std::chrono::milliseconds timeout) override {
    with_c10d_errors([&] {
      communicator_->mailbox().wait(*transfer_, timeout > kNoTimeout ? timeout : job_.routine.timeout);
    });
    std::call_once(stored_, [this] { job_.routine.staging.store(); });
    forget_waited_work(*this);
    return true;
  }

  int sourceRank() const override { return transfer_->peer(); }
  std::vector<at::Tensor> result() override { return job_.results; }

 private:
  const CommunicatorPtr communicator_;
  const Job job_;
  const collectives::Mailbox::Handle transfer_;
  std::once_flag stored_;
};

// All ranks' tensors, joined along the first dimension, in which they have the given lengths.
at::Tensor gather_rows(collectives::Communicator& engine, const at::Tensor& own, c10::IntArrayRef lengths) {
  const auto block_of = [](const at::Tensor& tensor) {
    return collectives::Block{tensor.data_ptr(), static_cast<size_t>(tensor.numel())};
  };
  std::vector<int64_t> sizes = own.sizes().vec();
  sizes[0] = c10::sum_integers(lengths);
  at::Tensor all = at::empty(sizes, own.options());
  std::vector<collectives::Block> blocks;
  for (const at::Tensor& part : all.split_with_sizes(lengths)) blocks.push_back(block_of(part));
  engine.all_gather(block_of(own.contiguous()), blocks, engine_type(own.scalar_type()));
  return all;
}

void sum_sparse(collectives::Communicator& engine, const at::Tensor& tensor) {
  const at::NoGradGuard no_grad;
  const c10::InferenceMode inference(tensor.is_inference());
  const at::Tensor own = tensor.detach().coalesce();
  const int ranks = engine.group().size();
  // Each rank's sizes, its number of sparse dimensions, and last its number of entries.
  std::vector<int64_t> facts = own.sizes().vec();
  facts.insert(facts.end(), {own.sparse_dim(), own._nnz()});
  const at::Tensor table =
      gather_rows(engine, at::tensor(facts).unsqueeze(0), std::vector<int64_t>(ranks, 1));
  std::vector<int64_t> entries(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    const c10::IntArrayRef first(table.const_data_ptr<int64_t>(), facts.size() - 1);
    const c10::IntArrayRef its(first.data() + rank * facts.size(), first.size());
    if (its != first) {
      const collectives::GroupOptions& names = engine.group().options();
      engine.group().fail(c10::str("ranks disagree on a sparse tensor's sizes and sparse dimensions: ", first,
                                   " on ", names.name_rank(0), "; ", its, " on ", names.name_rank(rank)));
    }
    entries[rank] = *its.end();
  }
  const at::Tensor indices = gather_rows(engine, own._indices().t(), entries).t();
  const at::Tensor values = gather_rows(engine, own._values(), entries);
  tensor.copy_(at::_sparse_coo_tensor_unsafe(indices, values, own.sizes(), own.options()).coalesce());
}

[[maybe_unused]] const bool shm_registered = [] {
  portable::register_backend("shm", c10::kCPU, [](const auto& store, int rank, int size, auto timeout) {
    return c10::make_intrusive<ShmBackend>(GroupSpec{store, rank, size, timeout});
  });
  return true;
}();

}  // namespace

ShmBackend::ShmBackend(GroupSpec spec) : EngineBackend(std::move(spec), shm_rules()) {}

WorkPtr ShmBackend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (tensors.size() != 1 || !tensors[0].is_sparse() || !tensors[0].is_cpu()) {
    return EngineBackend::allreduce(tensors, opts);
  }
  Job job = start("all_reduce", c10d::OpType::_ALLREDUCE_SPARSE);
  rules_.require(opts.reduceOp.op_ == c10d::ReduceOp::SUM, job.name, ErrorCode::kNotSupported,
                 "sparse tensors can only be summed");
  rules_.check_reduction(job.name, opts.reduceOp, tensors[0].scalar_type());
  job.routine.collectives.emplace_back([tensor = tensors[0]](auto& engine) { sum_sparse(engine, tensor); });
  job.results = tensors;
  return submit(std::move(job), opts);
}

WorkPtr ShmBackend::run(CommunicatorPtr communicator, Job job, bool blocking) {
  auto work = c10::make_intrusive<CollectiveWork>(rank_, job);
  if (blocking && queue_.run_if_idle([&] { with_c10d_errors([&] { job.routine.run(*communicator); }); })) {
    work->complete(nullptr);
    return work;
  }
  queue_.push([work, communicator = std::move(communicator), job = std::move(job)] {
    std::exception_ptr error;
    try {
      with_c10d_errors([&] { job.routine.run(*communicator); });
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    work->complete(error);
  });
  return work;
}

WorkPtr ShmBackend::post(CommunicatorPtr communicator, Job job, collectives::Mailbox::Handle transfer) {
  job.routine.staging.load();
  collectives::Mailbox& mailbox = communicator->mailbox();
  with_c10d_errors(
      [&] { job.type == c10d::OpType::SEND ? mailbox.send(transfer) : mailbox.receive(transfer); });
  return c10::make_intrusive<MessageWork>(std::move(communicator), std::move(job), std::move(transfer));
}

}  // namespace anypu::distributed
