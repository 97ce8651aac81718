#include "vendor_ops/vision/rectangles.h"

#include <cmath>
#include <numbers>

namespace anypu::vendor_ops {
namespace {

using Outline = std::vector<Rectangle::Point>;

// Twice the area of the triangle, which is positive if `point` lies to the left of the edge.
double left_of(const Rectangle::Point& from, const Rectangle::Point& to, const Rectangle::Point& point) {
  return (to[0] - from[0]) * (point[1] - from[1]) - (to[1] - from[1]) * (point[0] - from[0]);
}

Outline part_left_of(const Rectangle::Point& from, const Rectangle::Point& to, const Outline& outline) {
  Outline part;
  for (size_t i = 0; i < outline.size(); ++i) {
    const Rectangle::Point &here = outline[i], &next = outline[(i + 1) % outline.size()];
    const double before = left_of(from, to, here), after = left_of(from, to, next);
    if (before >= 0) part.push_back(here);
    if ((before >= 0) == (after >= 0)) continue;
    const double along = before / (before - after);
    part.push_back({std::lerp(here[0], next[0], along), std::lerp(here[1], next[1], along)});
  }
  return part;
}

}  // namespace

Rectangle::Rectangle(Point centre, Point sides, double degrees) : corners(), area(sides[0] * sides[1]) {
  const double cos = std::cos(degrees * std::numbers::pi / 180),
               sin = std::sin(degrees * std::numbers::pi / 180);
  for (int i = 0; i < 4; ++i) {
    const double x = sides[0] * (i == 1 || i == 2 ? 0.5 : -0.5), y = sides[1] * (i >= 2 ? 0.5 : -0.5);
    corners[i] = {centre[0] + x * cos - y * sin, centre[1] + x * sin + y * cos};
  }
}

double shared_area(const Rectangle& one, const Rectangle& other) {
  if (!(one.area > 0 && other.area > 0)) return 0;
  // Most pairs are far apart, and the circles around them show it.
  const auto across = [](const Rectangle& box) {
    return std::hypot(box.corners[0][0] - box.corners[2][0], box.corners[0][1] - box.corners[2][1]);
  };
  const auto apart = [&](int axis) {
    return one.corners[0][axis] + one.corners[2][axis] - other.corners[0][axis] - other.corners[2][axis];
  };
  if (std::hypot(apart(0), apart(1)) > across(one) + across(other)) return 0;
  Outline shared(one.corners.begin(), one.corners.end());
  for (int i = 0; i < 4; ++i) shared = part_left_of(other.corners[i], other.corners[(i + 1) % 4], shared);
  double twice = 0;
  for (size_t i = 2; i < shared.size(); ++i) twice += left_of(shared[0], shared[i - 1], shared[i]);
  return twice / 2;
}

double intersection_over_union(const Rectangle& one, const Rectangle& other) {
  const double shared = shared_area(one, other);
  return shared > 0 ? shared / (one.area + other.area - shared) : 0;
}

std::vector<Rectangle> upright_rectangles(const at::Tensor& rows) {
  const at::Tensor first = rows.narrow(1, 0, 2), second = rows.narrow(1, 2, 2),
                   all = rows.new_zeros({rows.size(0), 5});
  all.narrow(1, 0, 2).copy_(first.minimum(second));
  all.narrow(1, 2, 2).copy_(first.maximum(second));
  return turned_rectangles(all, /*has_corners=*/true);
}

std::vector<Rectangle> turned_rectangles(const at::Tensor& rows, bool has_corners, double turn) {
  const at::Tensor on_host = rows.cpu().to(at::kDouble).contiguous();
  std::vector<Rectangle> all;
  all.reserve(rows.size(0));
  for (int64_t i = 0; i < rows.size(0); ++i) {
    const double* row = on_host.const_data_ptr<double>() + 5 * i;
    Rectangle::Point centre{row[0], row[1]}, sides{row[2], row[3]};
    for (int axis = 0; has_corners && axis < 2; ++axis) {
      sides[axis] -= centre[axis];
      centre[axis] += sides[axis] / 2;
    }
    all.emplace_back(centre, sides, row[4] * turn);
  }
  return all;
}

}  // namespace anypu::vendor_ops
