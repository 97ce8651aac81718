#include "distributed/dry_job.h"

namespace anypu::distributed {
namespace {

using c10d::OpType;
using npu::Certainty;

// The mark of a transfer is this, or else its certainty.
constexpr uint8_t kWithoutValues = UINT8_MAX;

// What a rank brings to a collective.
struct Claim {
  int64_t type;
  int64_t bytes;
  int64_t certainty;
  int64_t holds_values;
};

bool has_same_size_on_all_ranks(OpType type) {
  return type == OpType::ALLREDUCE || type == OpType::BROADCAST || type == OpType::REDUCE ||
         type == OpType::_ALLGATHER_BASE || type == OpType::_REDUCE_SCATTER_BASE;
}

std::vector<Claim> exchange_claims(collectives::Communicator& engine, Claim own) {
  std::vector<Claim> claims(engine.group().size());
  std::vector<collectives::Block> blocks;
  blocks.reserve(claims.size());
  for (Claim& claim : claims) blocks.push_back({&claim, sizeof(Claim)});
  engine.all_gather({&own, sizeof(Claim)}, blocks, collectives::DataType::kBytes);
  return claims;
}

}  // namespace

DryJob::DryJob(const Job& job)
    : name_(job.name),
      type_(job.type),
      peer_(job.peer),
      bytes_(has_same_size_on_all_ranks(job.type) && !job.uses.empty()
                 ? static_cast<int64_t>(job.uses[0].tensor.nbytes())
                 : 0),
      routine_(job.routine),
      footprint_(job.name, job.accesses()) {}

void DryJob::run(collectives::Communicator& engine) const {
  engine.set_timeout(routine_.timeout);
  if (const collectives::PlayedPeers* peers = engine.played_peers()) return run_alone(engine, *peers);
  const std::vector<Claim> claims = exchange_claims(
      engine, {static_cast<int64_t>(type_), bytes_, static_cast<int64_t>(footprint_.certainty()),
               static_cast<int64_t>(footprint_.holds_values())});
  const Claim& own = claims[engine.group().rank()];
  for (int rank = 0; rank < std::ssize(claims); ++rank) {
    if (claims[rank].type == own.type && claims[rank].bytes == own.bytes) continue;
    const auto describe = [&](int who) {
      return c10::str(engine.group().options().name_rank(who), " calls ",
                      c10d::opTypeToString(static_cast<OpType>(claims[who].type)), " with ",
                      claims[who].bytes, " bytes");
    };
    engine.group().fail(
        c10::str("ranks disagree: ", describe(engine.group().rank()), ", and ", describe(rank)));
  }
  if (!std::ranges::all_of(claims, &Claim::holds_values)) return footprint_.make_up_results();
  routine_.run(engine);
  footprint_.note_computed(static_cast<Certainty>(std::ranges::max(claims, {}, &Claim::certainty).certainty));
}

void DryJob::run_alone(collectives::Communicator& engine, const collectives::PlayedPeers& peers) const {
  const bool only_peer_knows = type_ == OpType::RECV || type_ == OpType::RECVANYSOURCE ||
                               (type_ == OpType::SCATTER && peer_ != peers.rank()) ||
                               (type_ == OpType::BROADCAST && !peers.is_running(peer_));
  if (only_peer_knows) return footprint_.make_up_results(/*keeps_all=*/true);
  if (footprint_.holds_values()) {
    const Certainty certainty = footprint_.certainty();
    routine_.run(engine);
    return footprint_.note_computed(certainty);
  }
  // The played ranks count their broadcasts.
  if (type_ == OpType::BROADCAST) engine.broadcast({}, collectives::DataType::kBytes, peer_);
  footprint_.make_up_results();
}

void DryJob::start(collectives::Transfer& transfer) const {
  if (footprint_.holds_values()) routine_.staging.load();
  transfer.set_mark(footprint_.holds_values() ? static_cast<uint8_t>(footprint_.certainty())
                                              : kWithoutValues);
}

void DryJob::end(const collectives::Transfer& transfer) const {
  if (type_ == OpType::SEND) return;
  if (!footprint_.holds_values() || transfer.senders_mark() == kWithoutValues)
    return footprint_.make_up_results();
  routine_.staging.store();
  footprint_.note_computed(static_cast<Certainty>(transfer.senders_mark()));
}

collectives::Block dry_message(const Job& job, collectives::Block block, std::vector<std::byte>& scratch) {
  const at::Tensor& tensor = job.uses[0].tensor;
  if (!npu::can_hold_values(tensor.scalar_type(), tensor.nbytes())) return {};
  if (npu::Footprint(job.name, job.accesses()).holds_values()) return block;
  scratch.resize(tensor.nbytes());
  return {scratch.data(), block.count};
}

}  // namespace anypu::distributed
