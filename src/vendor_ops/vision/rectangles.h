#pragma once

#include <array>
#include <vector>

#include <ATen/core/Tensor.h>

namespace anypu::vendor_ops {

// It may be turned about its centre, counterclockwise if y points up.
struct Rectangle {
  using Point = std::array<double, 2>;

  Rectangle(Point centre, Point sides, double degrees);

  std::array<Point, 4> corners;
  // Negative if one of the sides is.
  double area;
};

// 0 if either has no positive area.
double shared_area(const Rectangle& one, const Rectangle& other);
double intersection_over_union(const Rectangle& one, const Rectangle& other);

// From rows of two opposite corners, in either order.
std::vector<Rectangle> upright_rectangles(const at::Tensor& rows);
// From rows of a centre and two sides, or of two corners, and then an angle in degrees that `turn`
// multiplies.
std::vector<Rectangle> turned_rectangles(const at::Tensor& rows, bool has_corners, double turn = 1);

}  // namespace anypu::vendor_ops
