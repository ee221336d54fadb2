#include "config/flags/flag_table.h"

namespace bevatron {
namespace {

using namespace takes;
using enum Command;

constexpr FlagSpec kRetroModel[] = {
    toggle("--retro-add-retriever",
           "Give the decoder an encoder of retrieved neighbours, and cross-attention to it in "
           "every third layer from the 6th, or above 15 layers from the 9th."),
    flag("--retro-num-neighbors", integer(1, 256), "Neighbours for each chunk.").by_default("2"),
    flag("--retro-num-retrieved-chunks", integer(1, 64),
         "Chunks in a neighbour: the match, and those that follow it.")
        .by_default("2"),
    flag("--retro-attention-gate", kNotNegative,
         "Multiplies the output of the decoder's cross-attention. At 0 nothing is retrieved or "
         "encoded.")
        .by_default("1"),
    flag("--retro-encoder-layers", integer(1, 1024), "Layers of the neighbours' encoder.")
        .by_default("2"),
    flag("--retro-encoder-hidden-dropout", kBelowOne, "Dropout on the encoder's residual branches.")
        .by_default("0.1")
        .used_by({train}),
    flag("--retro-encoder-attention-dropout", kBelowOne,
         "Dropout on the probabilities of the encoder's self-attention.")
        .by_default("0.1")
        .used_by({train}),
    flag("--retro-cyclic-train-iters", integer(0, kMaxIterations),
         "With the cyclic loader, stop after N iterations. The learning rate and the samples still "
         "follow --train-iters or --train-samples.")
        .used_by({train, batches}),
};

constexpr FlagSpec kQuestions[] = {
    flag("--data-folder", path("DIR"),
         "Fine-tune on questions and answers. --data-path then holds [WEIGHT] NAME..., and the "
         "records are DIR/NAME/NAME_QA_train*.json and DIR/NAME/NAME_QA_dev.json."),
    toggle("--answer-loss-only", "With --data-folder, learn only each answer and its end token."),
    flag("--ft_neighbours", integer(1, 256),
         "The most passages in a question's prompt. A record for training has one; generate "
         "--task retrieves this many.")
        .by_default("1")
        .used_by({train, batches, eval, generate}),
    flag("--task", text("NAME"),
         "Put --prompt as a question of the set NAME would be put, such as nq. In training, each "
         "set's own name decides.")
        .used_by({generate}),
};

constexpr FlagGroup kRetroGroups[] = {
    {"Retro", {train, batches, eval, generate}, kRetroModel},
    {"Retro's fine-tuning", {train, batches, eval}, kQuestions},
};

}  // namespace

std::span<const FlagGroup> retro_flags() { return kRetroGroups; }

}  // namespace bevatron
