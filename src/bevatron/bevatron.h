#pragma once

// The installed interface of the library. Later releases add to it, and change nothing in it.
// Settings are the command line's flags, so that new ones need no new types.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace bevatron {

/// "MAJOR.MINOR.PATCH"
std::string_view version();

/// Does what the `bevatron` program does with this command line, and returns its exit status. Like
/// the program, it prints its errors and sets how the process handles signals. `--nproc` and `run`
/// start copies of the calling program, whose main() must then hand its arguments to this function.
int run_command_line(const std::vector<std::string>& arguments_with_program_name);

/// A text model, loaded once and then asked many times, by one thread at a time. Failures are
/// thrown as std::runtime_error, with the text that the program would print.
class LanguageModel {
 public:
  struct Sampling {
    int64_t max_tokens = 128;
    double temperature = 1;  ///< 0 takes the likeliest token.
    int64_t top_k = 0;       ///< 0 keeps all.
    double top_p = 1;
    uint64_t seed = 1234;
  };

  /// `checkpoint` is a native, Megatron or Hugging Face folder, or a name on the hub. `flags` are
  /// those of `bevatron generate` that choose the device, precision, tokenizer, chat format and
  /// limits of a batch.
  explicit LanguageModel(const std::string& checkpoint, std::vector<std::string> flags = {});
  LanguageModel(LanguageModel&& other) noexcept;
  LanguageModel& operator=(LanguageModel&& other) noexcept;
  ~LanguageModel();

  std::vector<int32_t> encode(std::string_view text) const;
  std::string decode(const std::vector<int32_t>& ids) const;

  /// Continues `prompt` or, in a chat format, answers it. Returns the new text, whose pieces
  /// `on_text` is also given as they come; a piece may end inside a UTF-8 character.
  std::string generate(std::string_view prompt, const Sampling& sampling,
                       const std::function<void(std::string_view)>& on_text = {});
  /// The same for many prompts, which is much quicker than one after another. On the CPU, each gets
  /// the very text that it would get alone.
  std::vector<std::string> generate_batch(const std::vector<std::string>& prompts,
                                          const Sampling& sampling);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace bevatron
