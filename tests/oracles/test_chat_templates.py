"""Every template that trl ships, against apply_chat_template and its assistant mask."""

import re

import pytest
from chat_support import (
    TEMPLATES,
    learned_pieces,
    markers_of_all_templates,
    published,
    run_batches,
    save_tokenizer,
)

NAMES = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "description": "QSé <port> & 'pier'", "enum": ["Oslo", "Bern"]},
        "days": {"type": "array", "items": {"type": "integer"}, "description": "QS days"},
        "how": {"type": "object", "properties": {"fast": {"type": "boolean", "default": True}}},
    },
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "QS.", "parameters": SCHEMA}}
    for name in ("tide", "wind")
]


# Words that begin with Q are never to be learned, and those with Z always.
def user(text):
    return {"role": "user", "content": text}


def answer(text, **others):
    return {"role": "assistant", "content": text, **others}


def call(number, name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": f"abcdefgh{number}", "type": "function", "function": function}


def result(number, name, text):
    return {"role": "tool", "name": name, "tool_call_id": f"abcdefgh{number}", "content": text}


SYSTEM = {"role": "system", "content": "QS guide ships."}
TIDE = call(1, "tide", port='ZV "é"\n', days=[1, 2.5], how={"fast": True, "via": None})
TURNS = [user("QU1 north?"), answer("ZA1 the tide."), user(" QU2\n"), answer("\nZA2 🙂 noon. ")]
CONVERSATIONS = {
    "plain": dict(messages=TURNS[:2]),
    "system": dict(messages=[SYSTEM, *TURNS[:2]]),
    "turns": dict(messages=[*TURNS, user("QU3"), answer("ZA3")]),
    "system and turns": dict(messages=[SYSTEM, *TURNS]),
    "ends with a question": dict(messages=TURNS[:3]),
    "reasoning": dict(
        messages=[
            user("QU1"),
            answer("ZA1", reasoning_content="ZR1"),
            user("QU2"),
            answer("ZA2", reasoning_content="ZR2\nso"),
        ]
    ),
    "inline reasoning": dict(
        messages=[
            user("QU1"),
            answer("<think>\nZR1\n</think>\n\nZA1"),
            user("QU2"),
            answer("<think>\nZR2\n</think>\n\nZA2"),
        ]
    ),
    "no thinking": dict(messages=TURNS, chat_template_kwargs={"enable_thinking": False}),
    "unused tools": dict(messages=[SYSTEM, *TURNS], tools=TOOLS),
    "call": dict(
        messages=[
            user("QU1"),
            answer("", tool_calls=[TIDE]),
            result(1, "tide", "QT1"),
            answer("ZA1"),
        ],
        tools=TOOLS,
    ),
    "ends with a call": dict(messages=[*TURNS[:3], answer("", tool_calls=[TIDE])], tools=TOOLS),
    "null content": dict(
        messages=[
            user("QU1"),
            answer(None, tool_calls=[TIDE]),
            result(1, "tide", "QT1"),
            answer("ZA1"),
        ],
        tools=TOOLS,
    ),
    "two calls": dict(
        messages=[
            SYSTEM,
            user("QU1"),
            answer("ZA1", tool_calls=[TIDE, call(2, "wind", port="ZW")]),
            result(1, "tide", "QT1"),
            result(2, "wind", '{"QT2": 3}'),
            answer("ZA2"),
            user("QU2"),
            answer("ZA3"),
        ],
        tools=TOOLS,
    ),
    "chain": dict(
        messages=[
            *TURNS[:3],
            answer("", reasoning_content="ZR1", tool_calls=[TIDE]),
            result(1, "tide", "QT1"),
            answer("", reasoning_content="ZR2", tool_calls=[call(2, "wind", port="ZW")]),
            result(2, "wind", "QT2"),
            answer("ZA3", reasoning_content="ZR3"),
        ],
        tools=TOOLS,
    ),
}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    """One of bare bytes, in which a mask shows each character, and one as models have."""
    folders = [tmp_path_factory.mktemp("tokenizer") for _ in range(2)]
    made = [save_tokenizer(folders[0]), save_tokenizer(folders[1], markers_of_all_templates(), 40)]
    return list(zip(folders, made, strict=True))


def reference(tokenizer, source, record):
    """The ids and the mask, or None if transformers raises. Templates of image models drop a
    content that is no list of parts, so they get one, as their processors would give it."""

    def apply(messages, **options):
        options |= record.get("chat_template_kwargs", {})
        return tokenizer.apply_chat_template(
            messages, tools=record.get("tools"), chat_template=source, **options
        )

    def in_parts(message):
        parts = [{"type": "text", "text": message["content"]}]
        return message if message["content"] is None else message | {"content": parts}

    try:
        takes_strings = "QU1" in apply(TURNS[:2], tokenize=False)
    except Exception:
        takes_strings = not re.search(r"selectattr\('type'", source)
    messages = record["messages"] if takes_strings else list(map(in_parts, record["messages"]))
    try:
        encoded = apply(messages, return_dict=True, return_assistant_tokens_mask=marks(source))
    except Exception:
        return None
    return encoded["input_ids"], encoded.get("assistant_masks")


def marks(source):
    return re.search(r"{%[-+]?\s*generation\s*[-+]?%}", source) is not None


def check_learned(tokenizer, ids, mask):
    learned = "\0".join(learned_pieces(tokenizer, ids, mask))
    assert not re.search("Q[UTS]", learned)
    return learned


@pytest.mark.parametrize("name", NAMES)
def test_the_text_and_the_learned_tokens(executable, tokenizers, name):
    source = published(name)
    for folder, tokenizer in tokenizers:
        flags = ["--tokenizer-model", folder, "--sft-template", TEMPLATES / f"{name}.jinja"]
        expected = {key: reference(tokenizer, source, r) for key, r in CONVERSATIONS.items()}
        taken = [key for key in CONVERSATIONS if expected[key]]
        assert "plain" in taken
        rows, messages = run_batches(executable, [CONVERSATIONS[key] for key in taken], *flags)
        assert rows, messages
        for key, (ids, mask) in zip(taken, rows, strict=True):
            their_ids, their_mask = expected[key]
            text = tokenizer.decode(ids)
            assert text == tokenizer.decode(their_ids), key
            assert ids == their_ids, key
            learned = check_learned(tokenizer, ids, mask)
            if marks(source):
                assert mask[1:] == their_mask[1:], (key, learned)
            else:
                assert re.findall(r"Z[ARVW]\d?", learned) == re.findall(r"Z[ARVW]\d?", text), key
    for key in CONVERSATIONS.keys() - taken:
        rows, messages = run_batches(executable, [CONVERSATIONS[key]], *flags)
        assert rows is None, key
        assert "does not take this conversation" in messages, messages


UNMARKED = [n for n in NAMES if f"{n}_training" in NAMES and not marks(published(n))]
# trl's copies differ among themselves in whether they learn these, which a prompt may hold.
OPENINGS = r"\s|</?think>|<\|channel>thought|<\|turn>model|<EOS>$"


@pytest.mark.parametrize("name", UNMARKED)
def test_unmarked_answers_are_those_that_trl_marks(executable, tokenizers, name):
    """trl has marked copies of most templates. Where a copy writes the same text and marks all that
    the assistant says, the same is learned. An answer whose calls are left out is not learned."""
    folder, tokenizer = tokenizers[0]
    flags = ["--tokenizer-model", folder, "--sft-template", TEMPLATES / f"{name}.jinja"]
    compared = {}
    for key, record in CONVERSATIONS.items():
        own, marked = (
            reference(tokenizer, published(n), record) for n in (name, f"{name}_training")
        )
        if not own or not marked or own[0] != marked[0]:
            continue
        text, learned = tokenizer.decode(marked[0]), "".join(learned_pieces(tokenizer, *marked))
        if text.count("ZR") == learned.count("ZR") and ("ZV" in text) == ("ZV" in str(record)):
            compared[key] = learned
    records = [CONVERSATIONS[key] for key in compared]
    rows, messages = run_batches(executable, records or [CONVERSATIONS["plain"]], *flags)
    assert rows, messages
    for (key, theirs), row in zip(compared.items(), rows, strict=False):
        ours = "".join(learned_pieces(tokenizer, *row))
        assert re.sub(OPENINGS, "", ours) == re.sub(OPENINGS, "", theirs), key
    if not compared:
        assert re.fullmatch(
            r".*ZA1 the tide\.\s*(<[^>]+>)?", learned_pieces(tokenizer, *rows[0])[0], re.S
        )
