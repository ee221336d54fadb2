#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "data/chat/conversation_encoder.h"
#include "infer/batcher.h"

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
  BatchLimits limits;

  /// Whether the model answers a prompt, rather than continues it.
  bool converses() const { return chat_template || image_format; }
};

/// How an Engine runs its model on such a mesh.
ExecutionConfig engine_execution(const EngineConfig& config, const MeshShape& mesh);

struct TextRequest {
  /// The last turn is the prompt. It may be empty, and without a template it is the only one.
  Conversation conversation;
  ChatVariables variables;  ///< For the template: `tools`, for one.
  std::vector<Path> images;
  int64_t max_tokens = 0;
  Sampling sampling;
  uint64_t seed = 1234;
};

struct Reply {
  std::vector<int32_t> ids;  ///< With the stop id, if one came.
  std::string text;
  Finish finish = Finish::not_yet;
  bool filled_context = false;  ///< An answer ended early for that, or plain text lost its start.
  int64_t prompt_tokens = 0;
};

/// A checkpoint's model, with its tokenizer and its Batcher. The const methods are safe from any
/// thread.
class Engine {
 public:
  /// Reads no weights yet, so that a bad request is refused at once. `mesh`, which must outlive
  /// this, has only a tensor-parallel axis; without one, the model is whole on this rank.
  Engine(EngineConfig config, Backend& backend, Mesh* mesh = nullptr, int sharing_ranks = 1);

  const EngineConfig& config() const { return config_; }
  const Tokenizer& tokenizer() const { return *tokenizer_; }
  Model& model() { return model_; }
  Batcher& batcher() { return batcher_; }
  const Batcher& batcher() const { return batcher_; }
  void load(const Log& log);

  /// The prompt, through the template if there is one, and the ids that end an answer. Only plain
  /// text slides.
  TokenRequest encode(const TextRequest& request) const;
  /// Names the tools, calls or results of `request` that the chat format has left out of `encoded`.
  std::optional<std::string_view> left_out(const TextRequest& request,
                                           const TokenRequest& encoded) const;
  /// A text to continue, whatever the template: its ids, after the tokenizer's start token if it
  /// has one, and the ids that end a document. It does not slide.
  TokenRequest encode_plain(std::string_view text) const;

  /// Runs all the requests that `next` gives, until it gives nothing, in one batch. `on_reply` gets
  /// their replies in the same order. `on_text` is optional, and gets each piece of a text as it
  /// comes, with the request's number; a piece may end inside a UTF-8 character. The batcher must
  /// be idle, and is left so whatever is thrown.
  void generate_all(const std::function<std::optional<TokenRequest>()>& next,
                    const std::function<void(Reply)>& on_reply,
                    const std::function<void(int64_t, std::string_view)>& on_text = {});
  /// The same for one request.
  Reply generate(TokenRequest request, const std::function<void(std::string_view)>& on_text);

 private:
  void encode_with_images(const TextRequest& request, TokenRequest& encoded) const;
  /// In training, documents follow the end token, so an empty prompt becomes that.
  void fill_empty_prompt(TokenRequest& request) const;

  EngineConfig config_;
  Backend& backend_;
  std::unique_ptr<Tokenizer> tokenizer_;
  std::optional<ConversationEncoder> chat_;
  Mesh own_mesh_;
  Mesh& mesh_;
  Model model_;
  Batcher batcher_;
};

}  // namespace bevatron
