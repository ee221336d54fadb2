#pragma once

#include <span>

#include "config/flags/flag_table.h"

namespace bevatron {

// The keys of DeepSpeed's file, in the flag table's terms and with dots between nested names.

std::span<const FlagSpec> honoured_deepspeed_keys();
/// A name that ends in a dot stands for its whole block.
std::span<const ForeignFlags> no_effect_deepspeed_keys();
std::span<const ForeignFlags> refused_deepspeed_keys();

}  // namespace bevatron
