#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "data/chat/conversation_encoder.h"
#include "infer/generation.h"

namespace bevatron {

/// A checkpoint, and how to talk to it.
struct EngineConfig {
  ModelSpec model;
  DType dtype = DType::f32;
  TokenizerSpec tokenizer;
  DeclaredIds declared_ids;
  std::vector<Path> candidates;  ///< For load_first_intact; never empty.
  std::optional<ChatTemplate> chat_template;
  std::optional<ImageFormat> image_format;  ///< An image model's, in place of `chat_template`.

  /// Whether the model answers a prompt, rather than continues it.
  bool converses() const { return chat_template || image_format; }
};

struct TextRequest {
  /// The last turn is the prompt. It may be empty, and without a template it is the only one.
  Conversation conversation;
  std::vector<Path> images;
  int64_t max_tokens = 0;
  Sampling sampling;
  uint64_t seed = 1234;
};

struct Reply {
  std::vector<int32_t> ids;  ///< With the stop id, if one came.
  std::string text;
  bool filled_context = false;  ///< An answer ended early for that, or plain text lost its start.
};

/// A whole model on one rank, with its tokenizer: what `generate` and the library run.
class Engine {
 public:
  /// A request in tokens.
  struct Task {
    std::vector<int32_t> prompt;
    Generation generation;
  };

  /// Reads no weights yet, so that a bad request is refused at once.
  Engine(EngineConfig config, Backend& backend);

  const Tokenizer& tokenizer() const { return *tokenizer_; }
  Model& model() { return model_; }
  void load(const Log& log);

  Task encode(const TextRequest& request) const;
  /// Refuses a prompt, called `name`, that the model cannot see whole.
  void check(const Task& task, std::string_view name) const;
  /// `on_text` is optional, and gets each piece of the text as it comes. An answer, unlike plain
  /// text, ends before its question would leave the context.
  Reply generate(Task task, const std::function<void(std::string_view)>& on_text);

 private:
  void encode_with_images(const TextRequest& request, Task& task) const;

  EngineConfig config_;
  Backend& backend_;
  std::unique_ptr<Tokenizer> tokenizer_;
  Mesh mesh_;
  Model model_;
};

}  // namespace bevatron
