#pragma once

#include <array>

namespace bevatron::megatron {

// Megatron's names, in the order of each enum's values.
inline constexpr std::array kDecayStyles{"constant", "linear", "cosine", "inverse-square-root",
                                         "WSD"};
inline constexpr std::array kWsdStyles{"exponential", "linear", "cosine", "minus_sqrt"};
inline constexpr std::array kWeightDecayStyles{"constant", "linear", "cosine"};

}  // namespace bevatron::megatron
