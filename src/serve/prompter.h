#pragma once

#include <optional>
#include <vector>

#include "data/jinja/template.h"
#include "data/multimodal/sample_encoder.h"
#include "infer/engine.h"
#include "serve/api_request.h"

namespace bevatron::serve {

/// Turns requests into the sequences that answer them. Thread-safe.
class Prompter {
 public:
  /// Of all sequences of a request, with their prompts. A scored token counts once more for each
  /// of its alternatives.
  static constexpr int64_t kMaxRequestTokens = 1 << 21;

  /// `max_tokens` is the most that one answer may have.
  Prompter(const Engine& engine, int64_t max_tokens);

  /// The choices of each prompt in turn, checked. The first of each has `seed` itself.
  std::vector<TokenRequest> sequences_of(const ApiRequest& request, uint64_t seed) const;

 private:
  TokenRequest encode(const Prompt& prompt) const;
  TokenRequest encode(const ChatInput& chat) const;
  TokenRequest encode_with_images(const ChatInput& chat) const;
  /// Refuses what the template would leave out.
  void check_template_takes(const ChatInput& chat) const;
  int64_t answer_tokens(const ApiRequest& request, std::span<const TokenRequest> prompts) const;

  const Engine& engine_;
  int64_t max_tokens_;
  std::vector<jinja::Template> templates_;
  std::optional<SampleEncoder> image_encoder_;
};

}  // namespace bevatron::serve
