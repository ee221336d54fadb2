#include "data/jinja/template.h"

#include "base/numbers.h"
#include "data/jinja/syntax.h"

namespace bevatron::jinja {
namespace {

constexpr size_t kSteps = 5'000'000;
constexpr size_t kStepsPerInputByte = 32;
constexpr size_t kOutputBytes = 4 << 20;
constexpr size_t kOutputPerInputByte = 16;

}  // namespace

Template::Template(std::string_view source) {
  if (std::ssize(source) > kMaxSourceBytes) {
    fail<Refusal>("it has more than {} bytes", format_count(kMaxSourceBytes));
  }
  program_ = std::make_shared<const Program>(parse_program(source));
}

bool Template::marks_generation() const { return program_->marks_generation; }

bool Template::mentions(std::string_view variable) const {
  return program_->symbols.contains(variable);
}

Text Template::render(const Entries& variables, size_t input_bytes, std::time_t now) const {
  Run run(static_cast<int64_t>(kSteps + kStepsPerInputByte * input_bytes), now);
  Text text = run_program(*program_, variables, run);
  if (const size_t most = kOutputBytes + kOutputPerInputByte * input_bytes;
      text.bytes.size() > most) {
    fail<Refusal>("it writes more than {} bytes, the limit for this conversation",
                  format_count(static_cast<int64_t>(most)));
  }
  return text;
}

}  // namespace bevatron::jinja
