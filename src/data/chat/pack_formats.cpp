#include "data/chat/pack_formats.h"

#include "base/error.h"

namespace bevatron {
namespace {

// A user's turn ends with the opening of the answer, so a prompt needs nothing more.
constexpr std::string_view kNemotronH = R"({%- for turn in messages -%}
  {%- set words = turn.content | trim -%}
  {%- if turn.role == 'assistant' -%}
    {%- generation -%}{{ words ~ '\n' }}{%- endgeneration -%}
  {%- elif turn.role == 'user' -%}
    {{ '<SPECIAL_11>User\n' ~ words ~ '\n<SPECIAL_11>Assistant\n' }}
  {%- elif turn.role == 'system' -%}
    {{ '<SPECIAL_10>System\n' ~ words ~ '\n' }}
  {%- endif -%}
{%- endfor -%})";

constexpr std::string_view kNemotronNano = R"({%- for turn in messages -%}
  {%- if turn.role == 'assistant' -%}
    {%- generation -%}
      {{ '<SPECIAL_11>Assistant\n' ~ turn.content | trim ~ '\n<SPECIAL_12>\n' }}
    {%- endgeneration -%}
  {%- elif turn.role in ['system', 'user'] -%}
    {{ '<SPECIAL_11>User\n' if turn.role == 'user' else '<SPECIAL_10>System\n' }}
    {{- turn.content | replace('/think', '') | replace('/no_think', '') | trim ~ '\n' }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<SPECIAL_11>Assistant\n' }}{%- endif -%})";

constexpr std::string_view kContentsAlone = R"({%- for turn in messages -%}
  {%- if turn.role == 'assistant' -%}
    {%- generation -%}{{ turn.content }}{%- endgeneration -%}
  {%- else -%}
    {{ turn.content }}
  {%- endif -%}
{%- endfor -%})";

ChatTemplate jinja_named(std::string name, std::string_view source) {
  return {.name = std::move(name), .jinja = std::string(source)};
}

}  // namespace

PackFormat built_in_pack_format(PackStyle style) {
  require(style != PackStyle::tokenizers_own, "that template is read from the tokenizer's files");
  if (style == PackStyle::identity) return {jinja_named("identity", kContentsAlone)};
  if (style == PackStyle::nemotron_h_aligned)
    return {jinja_named("nemotron-h-aligned", kNemotronH)};
  return {.chat = jinja_named("nemotron-nano-v2", kNemotronNano), .unlearned_opening = 3};
}

}  // namespace bevatron
