#include "data/chat/conversation_encoder.h"
#include "data/chat/record_reader.h"
#include "fuzz/target.h"

namespace bevatron::test {
namespace {

constexpr std::string_view kToolRecord =
    R"({"tools": "[{\"name\": \"go\", \"parameters\": {\"way\": [1, 2.5, null]}}]", "id": 7,
        "chat_template_kwargs": {"think": true}, "system": "Guide.", "messages": [
        {"role": "user", "content": [{"type": "text", "text": " Où? "}]},
        {"from": "function_call", "value": "<think>a</think>{\"name\": \"go\", \"arguments\": {}}"},
        {"role": "tool", "content": {"ok": true}},
        {"role": "assistant", "content": "<think>b</think>North.", "thinking": "c", "weight": 1}]})";

constexpr std::string_view kToolTemplate =
    R"({%- macro show(v, depth=0) %}{% if v is mapping %}{% for k, x in v | dictsort %}{{ k }}:)"
    R"({{ show(x, depth + 1) }}{{ ',' if not loop.last }}{% endfor %}{% else %}{{ v }}{% endif %})"
    R"({% endmacro %}{{ bos_token }}{{ tools | tojson(indent=2) }}{# turns #})"
    R"({% set ns = namespace(last=-1) %}{% for m in messages[::-1] if m.role == "user" %})"
    R"({% set ns.last = loop.index0 %}{% break %}{% endfor %}{% for m in messages %}<{{ m.role }}>)"
    R"({{ (m.content | string).split('</think>')[-1].strip() }}{% for c in m.tool_calls %})"
    R"({{ show(c.function) }}{% endfor %}{{ eos_token ~ '\n' }}{% endfor %})"
    R"({% if add_generation_prompt %}<assistant>{% endif %})";

constexpr std::string_view kFilterTemplate =
    R"({% set text | indent(2) %}{% raw %}{{ a }}{% endraw %}{% endset %}{% with n = 7 // 2 ** 1 %})"
    R"({{ '%s %.2f %03d' % (text, 1.5e1, n) }}{{ '{} {a}'.format(-n % 2, a=(1,)) }}{% endwith %})"
    R"({% for m in messages | rejectattr('role', 'in', ['tool']) | reverse %}{% generation %})"
    R"({{ m.content[1:-1:2] | title | replace('', '-', 2) + ('<' | safe) }}{% endgeneration %})"
    R"({% else %}{{ raise_exception("\u00e9\x41") }}{% endfor %}{% filter upper %})"
    R"({{ messages | map(attribute='role') | unique | sort | join(', ') }}{% endfilter %})"
    R"({{ range(9, 1, -3) | sum | float | round(1) | int }}{{ 'a b'.rsplit(none, 1) }})"
    R"({{ 'abc'.rfind('b', 1) is odd }}{{ dict(a=1, **{'b': 2}).items() | list }})"
    R"({{ strftime_now('%Y') }}{{ 'a\nb'.splitlines() | max }}{{ 1 < 2 <= 3 and x | d(4) }})";

void encode_record(std::string_view source, std::string_view json) {
  const auto bytes = make_tokenizer({});
  const ConversationEncoder encoder({.jinja = std::string(source)}, *bytes);
  for (const ChatRecord& record : read_record_answers(json, {}, {}).answers) {
    if (record.text) continue;
    std::set<std::string> unwritten;
    encoder.encode(record.conversation, record.variables, &unwritten);
    encoder.encode_prompt(record.conversation);
  }
}

}  // namespace

std::vector<FuzzTarget> chat_targets() {
  return {
      {"chat-template",
       {std::string(kToolTemplate), std::string(kFilterTemplate)},
       [](std::string_view input) { encode_record(input, kToolRecord); }},
      {"record",
       {std::string(kToolRecord),
        R"({"instruction": "a", "input": NaN, "output": 1.50, "history": [["b", "c"]]})",
        R"({"prompt": "a", "chosen": [{"role": "assistant", "content": "b"}], "rejected": "c"})",
        R"({"chosen": "a b", "rejected": "a c"})",
        R"({"prompt": "a", "completion": "b", "label": false})"},
       [](std::string_view input) { encode_record(kToolTemplate, input); }}};
}

}  // namespace bevatron::test
