#include "vendor_ops/framework/tokens.h"

#include <cctype>

namespace anypu::vendor_ops {

std::string_view Tokens::peek() const {
  const std::string_view text = rest_.substr(std::min(rest_.find_first_not_of(" \n"), rest_.size()));
  if (text.empty()) return text;
  if (text.starts_with("->")) return text.substr(0, 2);
  if (text[0] == '\'') return text.substr(0, text.find('\'', 1) + 1);
  const auto in_word = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  size_t length = 1;
  if (in_word(text[0]) || text[0] == '-') {
    while (length < text.size() && in_word(text[length])) ++length;
  }
  return text.substr(0, length);
}

std::string_view Tokens::take() {
  const std::string_view token = peek();
  if (token.empty()) fail("more");
  rest_.remove_prefix(token.data() + token.size() - rest_.data());
  return token;
}

bool Tokens::accept(std::string_view token) {
  if (peek() != token) return false;
  take();
  return true;
}

void Tokens::expect(std::string_view token) {
  if (!accept(token)) fail(token);
}

bool Tokens::at_integer() const {
  const std::string_view token = peek();
  return !token.empty() && token != "-" && token.find_first_not_of("-0123456789") == std::string_view::npos;
}

int64_t Tokens::integer() {
  if (!at_integer()) fail("a number");
  return std::stoll(std::string(take()));
}

int Tokens::argument() {
  const int index = overload_.find(peek());
  if (index == kNoArgument) fail("the name of an argument");
  take();
  return index;
}

c10::IValue Tokens::constant() {
  if (accept("None")) return {};
  if (accept("True")) return true;
  if (accept("False")) return false;
  if (!peek().starts_with('\'')) return integer();
  const std::string_view quoted = take();
  return std::string(quoted.substr(1, quoted.size() - 2));
}

void Tokens::fail(std::string_view expected) const {
  TORCH_CHECK(false, "The definition of ", overload_.name, " is wrong: expected ", expected, " after \"",
              text_.substr(0, text_.size() - rest_.size()), "\"");
}

}  // namespace anypu::vendor_ops
