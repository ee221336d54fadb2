#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kFormat[] = {
    toggle("--use-tiling", "Stretch each image over the grid of tiles that is nearest in shape."),
    flag("--max-num-tiles", integer(1, 256), "The most tiles in that grid; by default 1."),
    toggle("--use-thumbnail", "Follow an image of several tiles with all of it in one."),
    toggle("--use-tile-tags", "Put <tile_1>, <tile_2>, ... before the tiles."),
    flag("--image-tag-type", text("nvlm|internvl").counted(0, 1),
         "Write each image as <Image>...</Image> or <img>...</img>."),
    flag("--tokenizer-prompt-format",
         choice("qwen2p0|qwen2p5|chatml|nvlm-yi-34b|llama3|llama3p1|llama3p2|mistral"),
         "How the turns about images are written. Without it, --sft-template writes them."),
};

constexpr FlagSpec kImageData[] = {
    flag("--decoder-seq-length", integer(1, kMaxLength),
         "The most tokens of a sample, with those of its images. It takes the place of "
         "--seq-length."),
    flag("--dataloader-seq-length", integer(1, kMaxLength),
         "The most tokens of a sample's text, in which an image counts as one."),
    flag("--prompt-path", path("FILE"), "JSON lists of the questions for captions, VQA and OCR."),
    flag("--num-workers", integer(0, 1024),
         "Threads of each rank that decode images ahead. The samples do not depend on it.")
        .by_default("2")
        .local(),
    flag("--dataloader-save", path("DIR"),
         "Record the blend with each checkpoint, so that a resumed run can tell if it has changed.")
        .used_by({train}),
};

constexpr FlagSpec kImagePreprocess[] = {
    flag("--image-folder", path("DIR"),
         "Read --input as LLaVA's records about the images in this folder, and write an Energon "
         "data set into the folder --output-prefix."),
    flag("--split", text("A,B,C"),
         "With --image-folder: shares of the records for training, validation and test.")
        .by_default("1,0,0"),
};

constexpr FlagGroup kImageDataGroups[] = {
    {"Image data", {train, batches, eval, generate, inspect, convert}, kFormat},
    {"Image data", {train, batches, eval}, kImageData},
    {"Image data", {preprocess}, kImagePreprocess},
};

}  // namespace

std::span<const FlagGroup> image_data_flags() { return kImageDataGroups; }

}  // namespace bevatron
