#include "comm/control/messages.h"

#include "base/random.h"

// A message is the four bytes of kMagic, a 32-bit length, its index in Message and its fields.
// Numbers are little-endian; strings and lists start with a 32-bit count.

namespace bevatron {
namespace {

constexpr std::string_view kMagic = "BEVA";
constexpr size_t kHeaderBytes = kMagic.size() + sizeof(uint32_t);
constexpr int kMaxStatus = 255;

class Writer {
 public:
  template <class T>
  void number(T value, T /*lowest*/ = {}, T /*highest*/ = {}) {
    for (size_t i = 0; i < sizeof(T); ++i) {
      bytes_.push_back(static_cast<char>(static_cast<uint64_t>(value) >> (8 * i)));
    }
  }

  void text(const std::string& value, size_t limit) {
    const std::string kept = abbreviate(value, limit);
    number<uint32_t>(kept.size());
    bytes_ += kept;
  }

  template <class T>
  void length(const std::vector<T>& list, size_t limit) {
    require(list.size() <= limit, "list too long for a message");
    number<uint32_t>(list.size());
  }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  template <class T>
  void number(T& value, T lowest = std::numeric_limits<T>::min(),
              T highest = std::numeric_limits<T>::max()) {
    const std::string_view bytes = take(sizeof(T));
    uint64_t bits = 0;
    for (size_t i = 0; i < sizeof(T); ++i) {
      bits |= uint64_t{static_cast<unsigned char>(bytes[i])} << (8 * i);
    }
    value = static_cast<T>(bits);
    if (value < lowest || value > highest) fail("{} is outside {} to {}", value, lowest, highest);
  }

  void text(std::string& value, size_t limit) { value = take(count(limit)); }

  template <class T>
  void length(std::vector<T>& list, size_t limit) {
    list.resize(count(limit));
  }

  size_t count(size_t limit) {
    uint32_t value = 0;
    number<uint32_t>(value, 0, limit);
    return value;
  }

  bool at_end() const { return bytes_.empty(); }

 private:
  std::string_view take(size_t length) {
    if (length > bytes_.size()) fail("a message is cut short");
    const std::string_view taken = bytes_.substr(0, length);
    bytes_.remove_prefix(length);
    return taken;
  }

  std::string_view bytes_;
};

// Each layout is written once, for both a Writer and a Reader.

void fields(auto& io, Greeting& greeting) {
  io.number(greeting.version);
  io.text(greeting.challenge, kMaxNameBytes);
}

void fields(auto& io, Proof& proof) {
  io.text(proof.challenge, kMaxNameBytes);
  io.text(proof.answer, kMaxNameBytes);
}

void fields(auto& io, Sealed& sealed) { io.text(sealed.box, kMaxMessageBytes); }

void fields(auto& io, Introduction& introduction) { io.text(introduction.job_id, kMaxNameBytes); }

void fields(auto& io, RankOutcome& outcome) {
  io.number(outcome.status, 0, kMaxStatus);
  io.text(outcome.error, kMaxTextBytes);
}

void fields(auto& io, Hello& hello) {
  io.text(hello.job_id, kMaxNameBytes);
  io.number(hello.world_size, 1, kMaxWorldSize);
  io.number(hello.rank, 0, hello.world_size - 1);
  io.text(hello.host, kMaxNameBytes);
  io.text(hello.cores, kMaxNameBytes);
  io.length(hello.settings, kMaxSettings);
  for (Setting& setting : hello.settings) {
    io.text(setting.name, kMaxNameBytes);
    io.text(setting.value, kMaxNameBytes);
  }
  fields(io, hello.early);
}

void fields(auto& io, Welcome& welcome) {
  io.number(welcome.local_size, 1, kMaxWorldSize);
  io.number(welcome.local_rank, 0, welcome.local_size - 1);
  io.number(welcome.ranks_sharing_cores, 1, welcome.local_size);
  io.text(welcome.coordinator_address, kMaxNameBytes);
}

void fields(auto& io, Parcels& parcels) {
  io.length(parcels.by_rank, kMaxWorldSize);
  for (std::string& parcel : parcels.by_rank) io.text(parcel, kMaxNameBytes);
}

void fields(auto& io, Heartbeat& heartbeat) {
  io.text(heartbeat.activity.operation, kMaxNameBytes);
  io.number(heartbeat.activity.awaited, kNoRank, kMaxWorldSize - 1);
  io.number(heartbeat.activity.progress);
}

void fields(auto& io, Verdict& verdict) {
  io.number(verdict.status, 0, kMaxStatus);
  io.text(verdict.text, kMaxTextBytes);
  io.number(verdict.names_operation);
}

void fields(auto& /*io*/, Farewell& /*farewell*/) {}

template <size_t Index = 0>
Message blank_message(size_t index) {
  if constexpr (Index + 1 < std::variant_size_v<Message>) {
    if (index != Index) return blank_message<Index + 1>(index);
  }
  return Message(std::in_place_index<Index>);
}

}  // namespace

std::string abbreviate(std::string_view text, size_t limit) {
  if (text.size() <= limit) return std::string(text);
  const std::string tail = fmt::format("... (digest {:016x})", RandomKey{}.with(text).value);
  return std::string(text.substr(0, limit - tail.size())) + tail;
}

std::string encode_message(Message message) {
  Writer body;
  body.number<uint32_t>(message.index());
  std::visit([&](auto& content) { fields(body, content); }, message);
  require(body.bytes().size() <= kMaxMessageBytes, "message too long");
  Writer length;
  length.number<uint32_t>(body.bytes().size());
  return std::string(kMagic) + length.bytes() + body.bytes();
}

std::optional<Message> parse_message(std::string_view& bytes) {
  if (!kMagic.starts_with(bytes.substr(0, kMagic.size()))) fail("this is not bevatron's protocol");
  if (bytes.size() < kHeaderBytes) return std::nullopt;
  const size_t length = Reader(bytes.substr(kMagic.size())).count(kMaxMessageBytes);
  if (bytes.size() < kHeaderBytes + length) return std::nullopt;

  Reader body(bytes.substr(kHeaderBytes, length));
  Message message = blank_message(body.count(std::variant_size_v<Message> - 1));
  std::visit([&](auto& content) { fields(body, content); }, message);
  if (!body.at_end()) fail("a message has bytes left over");
  bytes.remove_prefix(kHeaderBytes + length);
  return message;
}

size_t missing_bytes(std::string_view start) {
  if (start.size() < kHeaderBytes) return kHeaderBytes - start.size();
  return kHeaderBytes + Reader(start.substr(kMagic.size())).count(kMaxMessageBytes) - start.size();
}

}  // namespace bevatron
