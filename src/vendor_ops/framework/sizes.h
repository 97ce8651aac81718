#pragma once

#include <span>
#include <string>

#include <c10/core/SymIntArrayRef.h>
#include <c10/util/SmallVector.h>

namespace anypu::vendor_ops {

// What the labels of a contract stand for in one call.
class Sizes {
 public:
  struct Binding {
    // The argument that settled it.
    const char* source = nullptr;
    // For a label that stands for several dimensions, their product.
    c10::SymInt size;
    c10::SymIntArrayRef dims;
  };

  explicit Sizes(std::span<const std::string> labels) : labels_(labels), bindings_(labels.size()) {}

  const c10::SymInt& operator[](std::string_view label) const;
  // Gives a value to a label that only results have.
  void set(std::string_view label, c10::SymInt size);

  Binding& at(int label) { return bindings_[label]; }
  const Binding& at(int label) const { return bindings_[label]; }

 private:
  int index_of(std::string_view label) const;

  std::span<const std::string> labels_;
  c10::SmallVector<Binding, 8> bindings_;
};

}  // namespace anypu::vendor_ops
