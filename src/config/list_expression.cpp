#include "config/list_expression.h"

#include <charconv>
#include <string>

namespace bevatron {
namespace {

class ListParser {
 public:
  using List = std::vector<int64_t>;

  explicit ListParser(std::string_view text) : rest_(text) {}

  std::optional<List> parse() && {
    List list = sum(0);
    return failed_ || !rest_.empty() ? std::nullopt : std::optional(std::move(list));
  }

 private:
  static constexpr int kMaxDepth = 32;

  bool accept(char mark) {
    if (failed_ || !rest_.starts_with(mark)) return false;
    rest_.remove_prefix(1);
    return true;
  }
  void expect(bool holds) { failed_ = failed_ || !holds; }

  int64_t number() {
    uint16_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    expect(error == std::errc());
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  void append(List& list, const List& more, int64_t times) {
    expect(std::ssize(list) + std::ssize(more) * times <= kMaxListLength);
    for (; times > 0 && !failed_; --times) list.insert(list.end(), more.begin(), more.end());
  }

  List repeated(const List& list, int64_t times) {
    List all;
    append(all, list, times);
    return all;
  }

  List sum(int depth) {
    expect(depth < kMaxDepth);
    List list = product(depth);
    while (accept('+')) append(list, product(depth), 1);
    return list;
  }

  List product(int depth) {
    int64_t times = 1;
    if (!rest_.starts_with('(') && !rest_.starts_with('[')) {
      times = number();
      expect(accept('*'));
    }
    List list = repeated(accept('(') ? group(depth) : items(), times);
    while (accept('*')) list = repeated(list, number());
    return list;
  }

  List group(int depth) {
    List list = sum(depth + 1);
    expect(accept(')'));
    return list;
  }

  List items() {
    expect(accept('['));
    List list;
    while (!failed_ && !accept(']')) {
      list.push_back(number());
      expect(accept(',') || rest_.starts_with(']'));
    }
    return list;
  }

  std::string_view rest_;
  bool failed_ = false;
};

}  // namespace

std::optional<std::vector<int64_t>> parse_list_expression(std::string_view text) {
  std::string plain(text);
  std::erase(plain, ' ');
  return ListParser(plain).parse();
}

}  // namespace bevatron
