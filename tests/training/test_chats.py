"""What is learned is what the model would have to generate, and nothing of a chat is lost."""

import json

import habits
import pytest
from habits import AS_JSON, PLAIN, bot, calling, chatml, preparing, result, user

from megaferry.profiles import InputError

CALL = ("find", {"city": "Köln"})
CALLED = [user("Where?"), bot("", CALL), result("There"), bot("Found.")]
WRITTEN = 'find{"city": "Köln"}'
TURNS = [user("Hi"), bot("Hello."), user("More?"), bot("No.")]
FIELDS = [user("1?"), bot("One.", reasoning_content="Hm."), user("2?"), bot("Two.", thinking="Ah.")]
INLINE = [
    user("1?"),
    bot("<think>\nHm.\n</think>\n\nOne."),
    user("2?"),
    bot("<think>\nAh.\n</think>\n\nTwo."),
]
THOUGHT = ["<think>\nHm.\n</think>\n\nOne.<end>", "<think>\nAh.\n</think>\n\nTwo.<end>"]
OPENED = [text.removeprefix("<think>\n") for text in THOUGHT]
#: A template, a chat, what it teaches at each turn, and in how many samples.
CASES = {
    "plain": (PLAIN, TURNS, ["Hello.<end>", "No.<end>"], 1),
    "calls": (AS_JSON, CALLED, [f"{WRITTEN}<end>", "Found.<end>"], 1),
    "the next role stops": (habits.NEXT_ROLE_STOPS, TURNS, ["\nHello.<user>", "\nNo.<user>"], 1),
    "a result's role stops": (
        habits.NEXT_ROLE_STOPS,
        CALLED,
        [f"\n{WRITTEN}</tool><result>", "\nFound.<user>"],
        1,
    ),
    "only the last thinks": (habits.LAST_THINKS, INLINE, THOUGHT, 2),
    "the model opens its thought": (
        habits.LAST_THINKS,
        TURNS[:2],
        ["<think>\n\n</think>\n\nHello.<end>"],
        1,
    ),
    "none thinks": (habits.NONE_THINKS, INLINE, THOUGHT, 2),
    "the prompt opens the thought": (habits.PROMPT_THINKS, INLINE, OPENED, 2),
    "the same, from fields": (habits.PROMPT_THINKS, FIELDS, OPENED, 2),
    "channels": (
        habits.CHANNELS,
        [*CALLED[:3], bot("Found.", thinking="Hm."), *TURNS[:2]],
        [
            ' to=find {"city": "Köln"}<call>',
            " analysis Hm.<end><go>assistant final Found.<return>",
            " final Hello.<return>",
        ],
        2,
    ),
    "the system message moves": (
        habits.MOVES_SYSTEM,
        [{"role": "system", "content": "Be brief."}, *TURNS],
        ["Hello.</s>", "No.</s>"],
        2,
    ),
    "reasoning is a part": (habits.MOVES_SYSTEM, FIELDS[:2], ["[Hm.]One.</s>"], 1),
    "a token would span the prompt's end": (
        PLAIN,
        [user("Hi"), bot("\n\nYes"), *TURNS[2:]],
        ["\n\nYes<end>", "No.<end>"],
        2,
    ),
    "the prompt ends in a space": (
        PLAIN.replace("}}\n", "}}: ").replace("\\n", ": "),
        [user("Hi"), bot("the end")],
        ["the end<end>"],
        1,
    ),
}


@pytest.fixture
def prepare(tmp_path):
    return preparing(tmp_path)


@pytest.mark.parametrize("name", CASES)
def test_each_turn_teaches_what_follows_the_templates_own_prompt(prepare, name):
    template, messages, expected, samples = CASES[name]
    found = prepare(messages, template=template)
    assert (found.learned, len(found.ids)) == (expected, samples)
    assert found.prompts == [
        found.tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)[
            "input_ids"
        ]
        for turn, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    assert found.warnings == []


def test_reasoning_is_learned_under_any_of_its_names(prepare):
    assert prepare(FIELDS, template=habits.LAST_THINKS).learned == THOUGHT


@pytest.mark.parametrize("template", [habits.CHANNELS, habits.MOVES_SYSTEM])
def test_inline_reasoning_gets_the_templates_own_marks(prepare, template):
    assert prepare(INLINE, template=template).ids == prepare(FIELDS, template=template).ids


@pytest.mark.parametrize("thought", ["Hm.", "Yes"])
def test_reasoning_that_a_switch_in_the_question_drops_is_noticed(prepare, thought):
    template = chatml("{{ m.thinking if '/no_think' not in messages[0].content }} {{ m.content }}")
    chats = ([user(text), bot("Yes", thinking=thought)] for text in ("Hi", "Hi /no_think"))
    with pytest.raises(InputError, match=r"jsonl:2: .* would drop the reasoning of message 2"):
        prepare(*chats, template=template)


def test_tools_may_be_given_among_the_templates_arguments(prepare):
    tools = {"tools": [{"name": "find"}]}
    expected = prepare({"messages": TURNS} | tools, template=AS_JSON).ids
    assert prepare(TURNS, template=AS_JSON, data__template_arguments=tools).ids == expected
    row = {"messages": TURNS, "chat_template_kwargs": tools}
    assert prepare(row, template=AS_JSON).ids == expected


def test_an_answer_of_weight_zero_is_only_read(prepare):
    found = prepare([user("Hi"), bot("Wrong.", weight=0), user("No!"), bot("Right.", weight=1)])
    assert (found.learned, "Wrong.<end>" in found.texts[0]) == (["Right.<end>"], True)
    with pytest.raises(InputError, match=r"jsonl:1: a message has the weight 0\.5"):
        prepare([user("Hi"), bot("Half.", weight=0.5)])


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        ("c.function.arguments | tojson", WRITTEN),
        ("c.function.arguments.items() | map('join', '=') | join", "findcity=Köln"),
        ("'' + c.function.arguments", WRITTEN),
        ("c.function.arguments", WRITTEN),
    ],
)
def test_arguments_as_text_and_as_an_object_give_the_same_tokens(prepare, writes, expected):
    as_text = [user("Where?"), bot(None, ("find", json.dumps(CALL[1]))), *CALLED[2:]]
    first, second = (prepare(chat, template=calling(writes)) for chat in (CALLED, as_text))
    assert (first.learned[0], first.ids) == (f"{expected}<end>", second.ids)


def test_calls_get_ids_where_the_template_needs_them(prepare):
    (text,) = prepare(CALLED, template=habits.MOVES_SYSTEM).texts
    assert text.count("call00001") == 2


def test_an_empty_list_of_calls_is_none(prepare):
    plain, listed = ([user("Hi"), bot("Hello.", **more)] for more in ({}, {"tool_calls": []}))
    assert (
        prepare(listed, template=habits.CHANNELS).ids
        == prepare(plain, template=habits.CHANNELS).ids
    )


@pytest.mark.parametrize(
    ("template", "messages", "lost", "kind"),
    [
        (PLAIN, CALLED, "tool call 1 of message 2", "tool_calls"),
        (
            habits.CHANNELS,
            [user("Both?"), bot("", CALL, CALL)],
            "tool call 2 of message 2",
            "tool_calls",
        ),
        # Its text is also found elsewhere in the chat.
        (
            chatml("{{ m.content if m.role != 'developer' }}"),
            [{"role": "developer", "content": "Hi"}, *TURNS],
            r"the text of message 1 \(developer\)",
            "messages",
        ),
        (
            chatml("{{ m.content.split('|')[-1] }}"),
            [user("Hi"), bot("Hm|Yes")],
            "a part of message 2",
            "messages",
        ),
        (habits.NONE_THINKS, FIELDS, "the reasoning of message 2", "reasoning"),
        (habits.SWITCHED, INLINE, "the reasoning of message 2", "reasoning"),
    ],
)
def test_what_the_template_would_drop_is_refused_unless_that_is_accepted(
    prepare, template, messages, lost, kind
):
    with pytest.raises(
        InputError, match=rf"jsonl:2: the chat template would drop {lost}.*may_drop=\[{kind}\]"
    ):
        prepare(TURNS, messages, template=template)
    (warning,) = prepare(TURNS, messages, template=template, data__may_drop=[kind]).warnings
    assert "the chat template drops" in warning


def test_a_templates_thinking_can_be_turned_on_for_all_rows_or_for_one(prepare):
    expected = ["Hm.</think>One.<end>", "Ah.</think>Two.<end>"]
    assert (
        prepare(
            FIELDS, template=habits.SWITCHED, data__template_arguments={"thinking": True}
        ).learned
        == expected
    )
    row = {"messages": FIELDS, "chat_template_kwargs": {"thinking": True}}
    assert prepare(row, TURNS[:2], template=habits.SWITCHED).learned == [*expected, "Hello.<end>"]


@pytest.mark.parametrize(
    ("template", "row", "learned", "warning"),
    [
        (
            PLAIN.replace("<end>", "").replace("<go>", ""),
            TURNS[:2],
            "Hello.\n</s>",
            "no stop token",
        ),
        (PLAIN, {"messages": TURNS[:2], "tools": [{"name": "f"}]}, "Hello.<end>", "drops tools"),
        (PLAIN, [bot("Welcome."), *TURNS[:2]], "Hello.<end>", "opens a chat"),
        (PLAIN, [user("So?"), bot(""), *TURNS[:2]], "Hello.<end>", "an answer is empty"),
        (PLAIN, [user("Hi"), bot("a</s>b")], "a</s>b<end>", "stop too early"),
        (habits.PROMPT_THINKS, TURNS[:2], "\n</think>\n\nHello.<end>", "has no reasoning"),
    ],
)
def test_what_is_odd_is_said_with_its_first_row(prepare, template, row, learned, warning):
    found = prepare(row, row, template=template)
    assert found.learned == [learned] * 2
    assert [warning in text and "(2 rows, from " in text for text in found.warnings] == [True]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("<s>{{ bos_token }}" + PLAIN, "writes the BOS token twice"),
        ("{{ range(99999) | random }}" + PLAIN, "another text each time"),
        ("{% for %}", "is not usable"),
        (
            chatml(prompt="{{ 'Answer:' if add_generation_prompt }}"),
            "does not lead to its own answers",
        ),
    ],
)
def test_an_unsound_template_is_refused_for_chats_and_not_for_texts(prepare, template, message):
    with pytest.raises(InputError, match=message):
        prepare(TURNS, template=template)
    assert prepare({"text": "Some text"}, template=template).texts == ["Some text</s>"]


def test_bos_and_the_stop_token_stand_once_even_if_the_data_has_them(prepare):
    assert prepare({"text": "<s>Hi"}, {"text": "Hi</s>"}, bos=True).texts == ["<s>Hi</s>"] * 2
    pair = {"prompt": "<s>Hi", "completion": " there</s>"}
    assert prepare(pair, template=None, bos=True).texts == ["<s>Hi there</s>"]
    assert prepare(pair, template=habits.MOVES_SYSTEM, bos=True).texts == [
        "<s><user>Hi<bot> there</s>"
    ]
    assert "the chat template does not" in prepare(TURNS, bos=True).warnings[0]


@pytest.mark.parametrize("recipe", ["sft", "pretrain"])
def test_the_model_is_told_to_stop_where_it_has_learned_to(prepare, recipe):
    found = prepare(CALLED, template=habits.CHANNELS, train__recipe=recipe)
    stops = json.loads(found.words.assets["generation_config.json"])["eos_token_id"]
    assert found.tokenizer.convert_ids_to_tokens(stops) == ["</s>", "<call>", "<return>"]


def test_a_date_changes_the_tokens_and_not_the_run(prepare):
    may, september, other = (
        prepare(chat, template=habits.DATED, data__date=day)
        for chat, day in ((TURNS, "2026-05-01"), (TURNS, "2026-09-30"), (CALLED[::3], "2026-05-01"))
    )
    assert may.texts[0].startswith("May 1, 2026<go>")
    assert (may.ids != september.ids, may.digest) == (True, september.digest)
    assert may.digest != other.digest
