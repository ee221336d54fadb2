#pragma once

#include <vector>

#include "data/chat/conversation.h"

namespace bevatron {

/// Leaves one "<image>" in the user's turns for each image that is shown, and returns which image
/// each stands for. "<image-2>" picks the second; a lone image goes to every marker; images without
/// a marker open the first user turn. Markers that cannot be matched with images are an Error.
std::vector<size_t> place_images(Conversation& conversation, size_t image_count);

}  // namespace bevatron
