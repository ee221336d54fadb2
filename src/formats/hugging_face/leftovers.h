#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// What other trainers leave among a model's weights.

namespace bevatron::hugging_face {

/// The name without what data-parallel, compiling and other wrappers put into it.
std::string unwrapped_name(std::string_view key);

/// Masks, rotary tables and scaling records, which follow from the config or serve only training.
bool is_idle_buffer(std::string_view name);

/// Whether the tensor is of a value, reward, classification or drafting head. Those read the
/// model's last states and give it nothing.
bool is_other_head(std::string_view name);

/// Whether the tensor is of one of the `count` layers that follow a model's own.
bool is_of_later_layer(std::string_view name, int64_t layers, int64_t count);

/// Whether the name's first part is that of neither a decoder's module nor an adapter for one.
bool is_apart_from_decoder(std::string_view name);

}  // namespace bevatron::hugging_face
