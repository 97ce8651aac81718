#pragma once

#include <memory>
#include <vector>

#include "collectives/layout.h"
#include "collectives/options.h"
#include "collectives/segment.h"

namespace anypu::collectives {

struct Membership {
  // Claimed for this rank.
  std::shared_ptr<Segment> segment;
  // For each rank, the lowest rank that attached the same segment. That is all that "host" means here.
  std::vector<int> hosts;
};

// Blocks until every rank has attached its host's segment. Throws GroupError if one cannot, dies or is late.
Membership rendezvous(Store& store, const GroupOptions& options, const SegmentLayout& layout);

}  // namespace anypu::collectives
