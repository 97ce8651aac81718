#pragma once

#include <string_view>

#include "vendor_ops/framework/overload.h"

namespace anypu::vendor_ops {

// Reads an operator's contract, gradient or roles. A token is a word, a number, 'some text', -> or one sign.
class Tokens {
 public:
  Tokens(const Overload& overload, std::string_view text) : overload_(overload), text_(text), rest_(text) {}

  bool done() const { return peek().empty(); }
  std::string_view peek() const;
  std::string_view take();
  bool accept(std::string_view token);
  void expect(std::string_view token);

  bool at_integer() const;
  int64_t integer();
  // The place of the argument that the next word names.
  int argument();
  // An integer, a text, True, False or None.
  c10::IValue constant();

  // A mistake in a definition, never in a program.
  [[noreturn]] void fail(std::string_view expected) const;

 private:
  const Overload& overload_;
  std::string_view text_;
  std::string_view rest_;
};

}  // namespace anypu::vendor_ops
