#include "data/multimodal/image_prompt.h"

#include <algorithm>

#include "data/chat/chat_template.h"
#include "data/images/decode.h"
#include "data/multimodal/markers.h"
#include "data/multimodal/sample_encoder.h"

namespace bevatron {

ImagePrompt encode_image_prompt(const ImageFormat& format, const TokenizerSpec& tokenizer,
                                std::span<const Path> images, Conversation conversation) {
  for (ChatTurn& turn : conversation) {
    if (turn.input.empty()) continue;
    turn.content.append(kInputSeparator).append(std::exchange(turn.input, ""));
  }
  std::vector<size_t> order;
  try {
    order = place_images(conversation, images.size());
  } catch (const Error& error) {
    fail<UsageError>("--prompt does not go with --image: {}", error.what());
  }
  std::vector<Image> shown;
  shown.reserve(order.size());
  for (const size_t image : order) shown.push_back(read_image(images[image]));
  const SampleEncoder encoder(format, tokenizer);
  return {encoder.encode_prompt(conversation, shown), encoder.end_of_turn()};
}

}  // namespace bevatron
