#include "formats/torch/pickle_reader.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <unordered_map>

#include "formats/torch/pickle_opcodes.h"

namespace bevatron {
namespace {

using Kind = PickleValue::Kind;

/// Pickle's stack machine. It does not recurse, and its work is linear in its input.
class Machine {
 public:
  Machine(ByteCursor& in, std::deque<PickleValue>& values) : in_(in), values_(values) {}

  const PickleValue* run() {
    for (auto code = in_.read<Opcode>(); code != Opcode::stop; code = in_.read<Opcode>()) {
      if (!scalar(code) && !container(code) && !object(code) && !bookkeeping(code)) {
        refuse(
            fmt::format("opcode {:#04x} is not one that checkpoints use", static_cast<int>(code)));
      }
    }
    return pop();
  }

 private:
  bool scalar(Opcode code) {
    switch (code) {
      case Opcode::none: push({}); break;
      case Opcode::newtrue: push({Kind::boolean, 1}); break;
      case Opcode::newfalse: push({Kind::boolean, 0}); break;
      case Opcode::binint1: push({Kind::integer, in_.read<uint8_t>()}); break;
      case Opcode::binint2: push({Kind::integer, in_.read<uint16_t>()}); break;
      case Opcode::binint: push({Kind::integer, in_.read<int32_t>()}); break;
      case Opcode::long1: push_long(counted<uint8_t>()); break;
      case Opcode::long4: push_long(counted<uint32_t>()); break;
      case Opcode::binfloat:
        push({.kind = Kind::real,
              .real = std::bit_cast<double>(__builtin_bswap64(in_.read<uint64_t>()))});
        break;
      case Opcode::short_binstring:
      case Opcode::short_binbytes:
      case Opcode::short_binunicode: push_text(Kind::text, counted<uint8_t>()); break;
      case Opcode::binstring:
      case Opcode::binbytes:
      case Opcode::binunicode: push_text(Kind::text, counted<uint32_t>()); break;
      case Opcode::bytearray8:
      case Opcode::binbytes8:
      case Opcode::binunicode8: push_text(Kind::text, counted<uint64_t>()); break;
      default: return false;
    }
    return true;
  }

  bool container(Opcode code) {
    switch (code) {
      case Opcode::empty_dict: push({Kind::dict}); break;
      case Opcode::empty_tuple:
      case Opcode::empty_list:
      case Opcode::empty_set: push_sequence({}); break;
      case Opcode::tuple1: push_sequence(pop(1)); break;
      case Opcode::tuple2: push_sequence(pop(2)); break;
      case Opcode::tuple3: push_sequence(pop(3)); break;
      case Opcode::tuple:
      case Opcode::frozenset: push_sequence(pop_to_mark()); break;
      case Opcode::append: add_items(pop(1)); break;
      case Opcode::appends:
      case Opcode::additems: add_items(pop_to_mark()); break;
      case Opcode::setitem: add_entries(pop(2)); break;
      case Opcode::setitems: add_entries(pop_to_mark()); break;
      default: return false;
    }
    return true;
  }

  bool object(Opcode code) {
    switch (code) {
      case Opcode::global: {
        const std::string_view module = in_.line();
        push_name(module, in_.line());
        break;
      }
      case Opcode::stack_global: {
        const Values parts = pop(2);
        push_name(parts[0]->text, parts[1]->text);
        break;
      }
      case Opcode::reduce:
      case Opcode::newobj:
      case Opcode::newobj_ex: {
        const Values call = pop(code == Opcode::newobj_ex ? 3 : 2);
        push({.kind = Kind::object, .maker = call[0], .arguments = call[1]});
        break;
      }
      case Opcode::build: {
        const PickleValue* state = pop();
        top(Kind::object).state = state;
        break;
      }
      case Opcode::binpersid: push({.kind = Kind::persistent, .arguments = pop()}); break;
      default: return false;
    }
    return true;
  }

  bool bookkeeping(Opcode code) {
    switch (code) {
      case Opcode::proto: in_.take(1); break;
      case Opcode::frame: in_.take(8); break;
      case Opcode::mark:
        if (marks_.size() == kMaxPickleNesting) refuse("it nests too deeply");
        marks_.push_back(stack_.size());
        break;
      case Opcode::pop: pop(); break;
      case Opcode::pop_mark: pop_to_mark(); break;
      case Opcode::binput: remember(in_.read<uint8_t>()); break;
      case Opcode::long_binput: remember(in_.read<uint32_t>()); break;
      case Opcode::memoize: remember(memo_.size()); break;
      case Opcode::binget: recall(in_.read<uint8_t>()); break;
      case Opcode::long_binget: recall(in_.read<uint32_t>()); break;
      default: return false;
    }
    return true;
  }

  using Values = std::vector<const PickleValue*>;

  [[noreturn]] void refuse(std::string_view reason) const {
    fail("{} is damaged or is no checkpoint: at byte {} of its pickle, {}", in_.origin(),
         in_.position(), reason);
  }

  template <class Length>
  std::string_view counted() {
    return in_.take(in_.read<Length>());
  }

  /// Shared values count each time that they are used, which also bounds stack and memo.
  void count_value() {
    if (++uses_ > kMaxPickleValues) refuse("it has too many values");
  }

  void push(PickleValue value) {
    count_value();
    stack_.push_back(&values_.emplace_back(std::move(value)));
  }

  void push_text(Kind kind, std::string_view text) {
    push({.kind = kind, .text = std::string(text)});
  }

  void push_name(std::string_view module, std::string_view name) {
    if (module.size() + name.size() > 200) refuse("a class has an absurdly long name");
    push_text(Kind::name, fmt::format("{}.{}", module, name));
  }

  void push_long(std::string_view bytes) {
    if (bytes.size() > sizeof(int64_t)) return push_text(Kind::huge_integer, bytes);
    int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::ranges::copy(bytes, reinterpret_cast<char*>(&value));
    push({Kind::integer, value});
  }

  void push_sequence(Values items) { push({.kind = Kind::sequence, .items = std::move(items)}); }

  void expect_values(size_t count) const {
    if (stack_.size() < count + (marks_.empty() ? 0 : marks_.back())) refuse("a value is missing");
  }

  Values pop(size_t count) {
    expect_values(count);
    Values values(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return values;
  }

  const PickleValue* pop() { return pop(1).front(); }

  Values pop_to_mark() {
    if (marks_.empty()) refuse("a mark is missing");
    Values values = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return values;
  }

  /// The value to be filled, which is a `kind` or an instance of some class derived from that.
  PickleValue& top(Kind kind) {
    expect_values(1);
    PickleValue& value = *stack_.back();
    if (value.kind != kind && value.kind != Kind::object) refuse("a value has the wrong type");
    return value;
  }

  void add_items(const Values& items) {
    Values& contents = top(Kind::sequence).items;
    contents.insert(contents.end(), items.begin(), items.end());
  }

  void add_entries(const Values& pairs) {
    if (pairs.size() % 2 != 0) refuse("a key has no value");
    PickleValue& dict = top(Kind::dict);
    for (size_t i = 0; i < pairs.size(); i += 2) dict.entries.emplace_back(pairs[i], pairs[i + 1]);
  }

  void remember(size_t slot) {
    expect_values(1);
    if (slot > uses_) refuse("it remembers more values than it has");
    memo_[slot] = stack_.back();
  }

  void recall(size_t slot) {
    const auto remembered = memo_.find(slot);
    if (remembered == memo_.end()) refuse("it refers to a value that it never had");
    count_value();
    stack_.push_back(remembered->second);
  }

  ByteCursor& in_;
  std::deque<PickleValue>& values_;
  std::vector<PickleValue*> stack_;
  std::vector<size_t> marks_;
  std::unordered_map<size_t, PickleValue*> memo_;
  size_t uses_ = 0;
};

const PickleValue* find_entry(const PickleValue& dict, std::string_view key) {
  for (const auto& [name, value] : dict.entries) {
    if (name->kind == Kind::text && name->text == key) {
      return value->kind == Kind::none ? nullptr : value;
    }
  }
  return nullptr;
}

template <class T>
std::optional<T> convert(const PickleValue& value) {
  const bool whole = value.kind == Kind::integer || value.kind == Kind::boolean;
  if constexpr (std::is_same_v<T, std::string>) {
    if (value.kind == Kind::text) return value.text;
  } else if constexpr (std::is_same_v<T, std::vector<int64_t>>) {
    return value.integers();
  } else {
    if (whole) return static_cast<T>(value.integer);
    const bool fits = std::is_same_v<T, double> ||
                      (std::abs(value.real) < 0x1p62 && value.real == std::floor(value.real));
    if (value.kind == Kind::real && fits) return static_cast<T>(value.real);
  }
  return std::nullopt;
}

}  // namespace

const PickleValue* PickleValue::find(std::string_view key) const {
  if (const PickleValue* entry = find_entry(*this, key)) return entry;
  if (state == nullptr) return nullptr;
  // A class with __slots__ has a pair of dicts as its state.
  if (state->items.size() == 2) return find_entry(*state->items[1], key);
  return find_entry(*state, key);
}

std::optional<std::vector<int64_t>> PickleValue::integers() const {
  const PickleValue* list = this;
  if (made_by("torch.Size") && arguments->items.size() == 1) list = arguments->items[0];
  if (list->kind != Kind::sequence) return std::nullopt;
  std::vector<int64_t> numbers;
  for (const PickleValue* item : list->items) {
    if (item->kind != Kind::integer) return std::nullopt;
    numbers.push_back(item->integer);
  }
  return numbers;
}

Pickle::Pickle(ByteCursor& bytes) : root_(Machine(bytes, values_).run()) {}

PickleFields PickleFields::operator[](std::string_view key) const {
  const PickleValue* member = value_->find(key);
  if (member == nullptr) fail("{} lacks `{}`", origin_, key);
  return {*member, origin_};
}

template <class T>
T PickleFields::get(std::string_view key) const {
  if (auto converted = convert<T>((*this)[key].value())) return *std::move(converted);
  fail("{}: `{}` has a type or value that is not supported", origin_, key);
}

template bool PickleFields::get(std::string_view) const;
template int64_t PickleFields::get(std::string_view) const;
template double PickleFields::get(std::string_view) const;
template std::string PickleFields::get(std::string_view) const;
template std::vector<int64_t> PickleFields::get(std::string_view) const;

}  // namespace bevatron
