"""Loss falls on what the target would generate, whatever its template does with an answer."""

import pytest

from common import notices
from common.errors import StepError
from common.formats.conversations import Conversation, check_length
from common.prompts.tools import call_of
from common.targets.templating.template import ChatTemplate
from common.targets.templating.writing import write_answer
from tests.support.chats import Speaker, assistant, save_chat, user

END = "<|end|>"


def template(answer="{{ m.content }}", opening="", other="{{ m.content }}", top=""):
    return (
        f"{top}{{% for m in messages %}}<|{{{{ m.role }}}}|>{{% if m.role == 'assistant' %}}"
        f"{answer}{{% else %}}{other}{{% endif %}}{END}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|assistant|>{opening}{{% endif %}}"
    )


LISTED = "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
STRIPPED = "{{ m.content.split('</think>')[-1] }}"
IS_CURRENT = "'user' not in messages[loop.index:] | map(attribute='role')"
PLAIN = template()
# It keeps reasoning until the next question.
THINKING = template(
    f"{{% if m.reasoning_content and {IS_CURRENT} %}}<think>\n{{{{ m.reasoning_content }}}}\n"
    f"</think>{{{{ '\\n\\n' }}}}{{% endif %}}{{{{ m.content }}}}{CALLS}",
    top=LISTED,
)
OPENING = template(STRIPPED, "<think>{{ '\\n' }}")
SWITCHED = template(
    "{{ m.content.split('<channel|>')[-1] }}",
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}",
    top="{% if enable_thinking %}<|think|>{% endif %}",
)
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}"
    "{% if loop.last and m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "<|start|>assistant{% endif %}<|channel|>final{% endif %}<|message|>{{ m.content }}"
    "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
UNHEARD_OF = template(
    "{% if loop.last and m.reasoning %}<muse>{{ m.reasoning }}</muse>{% endif %}{{ m.content }}"
)
# The next turn's first token is what ends an answer.
UNENDED = (
    f"{LISTED}{{% for m in messages %}}<|{{{{ m.role }}}}|>{{{{ m.content }}}}{CALLS}{{% endfor %}}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = call_of("weather", {"city": "Köln"})
WRITTEN_CALL = '<call>{"name": "weather", "arguments": {"city": "Köln"}}</call>'
RESULT = {"role": "tool", "content": "Dry all day."}
LOOP = [user("Rain?") | {"tools": TOOLS}, assistant("", None, CALL), RESULT, assistant("No.")]
TWO_TURNS = [user("One?"), assistant(""), user("Two?"), assistant("")]


@pytest.fixture
def speaker(tmp_path):
    def speaker(source, *stops, **arguments):
        return Speaker(save_chat(tmp_path, source, *(stops or [END])), **arguments)

    return speaker


def answers(turns):
    return [answer for _, answer in turns]


@pytest.mark.parametrize(
    ("source", "generated", "reasoning", "content"),
    [
        (THINKING, f"<think>\nHm.\n</think>\n\nYes.{END}", "Hm.", "Yes."),
        (THINKING, f"Yes.{END}", None, "Yes."),
        (THINKING, "<think>\nHm, and", "Hm, and", ""),
        (OPENING, f"Hm.</think>Yes.{END}", "Hm.", "Yes."),
        (OPENING, "Hm, and", "Hm, and", ""),
        (OPENING, f"Hm.</think>Write </think> so.{END}", "Hm.", "Write </think> so."),
        (SWITCHED, f"<|channel>thoughtHm.<channel|>Yes.{END}", "Hm.", "Yes."),
        (UNHEARD_OF, f"<muse>Hm.</muse>Yes.{END}", "Hm.", "Yes."),
        (PLAIN, f"[THINK]Hm.[/THINK]Yes.{END}", "Hm.", "Yes."),
        (PLAIN, f"◁think▷Hm.◁/think▷Yes.{END}", "Hm.", "Yes."),
        (PLAIN, f"Tags: <think>a</think>.{END}", None, "Tags: <think>a</think>."),
    ],
)
def test_the_query_splits_reasoning_from_content(speaker, source, generated, reasoning, content):
    target = speaker(source)
    made = target.queried(TWO_TURNS, generated, generated)
    assert made.messages[1] == assistant(content, reasoning)
    assert target.chat.reply(TWO_TURNS[:1], target.chat.encode(generated)) == made.messages[1]
    (_, first), (second_prompt, _) = target.turns(made)
    assert (first, "Hm" in second_prompt) == (generated, False)


@pytest.mark.parametrize(
    ("rest", "content"),
    [
        ("<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>", "Yes."),
        ("<|end|><|start|>assistant<|channel|>fin", ""),
        ("", ""),
    ],
)
def test_of_several_channels_only_the_final_one_becomes_history(speaker, rest, content):
    target, generated = speaker(CHANNELS, "<|return|>"), f"<|channel|>analysis<|message|>Hm.{rest}"
    second_prompt, _ = target.turns(target.queried(TWO_TURNS, generated, generated))[1]
    assert f"assistant<|channel|>final<|message|>{content}<|end|><|start|>user" in second_prompt
    assert "Hm." not in second_prompt


def test_reasoning_stays_across_a_tool_call_so_the_loop_is_one_sample(speaker):
    target = speaker(THINKING)
    generated = [f"<think>\nHm.\n</think>\n\n{text}{END}" for text in (WRITTEN_CALL, "No.")]
    made = target.queried(LOOP, *generated)
    assert (answers(target.turns(made)), len(made.samples)) == (generated, 1)


def test_a_call_in_a_notation_that_no_parser_knows_is_found_as_the_template_writes_it(speaker):
    calls = "{% for c in m.tool_calls or [] %}RUN {{ c.function.name }} WITH "
    calls += "{{ c.function.arguments.values() | join }};{% endfor %}"
    target = speaker(template("{{ m.content }}" + calls, top=LISTED))
    same, other = (f"Wait.RUN weather WITH {city};{END}" for city in ("Köln", "Bonn"))
    assert target.queried(LOOP, same, END).messages[1] == assistant("Wait.", None, CALL)
    assert len(target.queried(LOOP, other, END).messages) == 2
    assert len(target.queried(LOOP, other.removesuffix(END) + same, END).messages) == 2


@pytest.mark.parametrize(
    "written",
    [
        assistant("Yes.", "Hm."),
        assistant("<think>\nHm.\n</think>\n\nYes."),
        assistant("<|channel>thought\nHm.\n<channel|>Yes."),
    ],
)
@pytest.mark.parametrize(
    ("source", "prompt_end", "generated"),
    [
        (THINKING, "<|assistant|>", f"<think>\nHm.\n</think>\n\nYes.{END}"),
        (OPENING, "<|assistant|><think>\n", f"Hm.\n</think>\n\nYes.{END}"),
        (SWITCHED, "<|assistant|>", f"<|channel>thought\nHm.\n<channel|>Yes.{END}"),
        (UNHEARD_OF, "<|assistant|>", f"<muse>Hm.</muse>Yes.{END}"),
    ],
)
def test_a_rows_reasoning_carries_loss_in_the_targets_own_notation(
    speaker, written, source, prompt_end, generated
):
    turns = speaker(source).dumped([user("One?"), written, user("Two?"), written])
    assert answers(turns) == [generated, generated]
    assert all(prompt.endswith(prompt_end) and "Hm." not in prompt for prompt, _ in turns)


def test_an_answer_closes_the_reasoning_that_its_prompt_opened(speaker):
    turns = speaker(OPENING).dumped([user("One?"), assistant("Yes.")])
    assert answers(turns) == [f"\n</think>\n\nYes.{END}"]


def test_a_row_that_ends_within_its_reasoning_gets_no_stop_token(speaker):
    assert answers(speaker(OPENING).dumped([user("One?"), assistant("<think>\nHm, an")])) == [
        "Hm, an"
    ]


def test_reasoning_is_turned_on_for_the_rows_that_have_it_unless_the_recipe_turns_it_off(speaker):
    reasoned, plain = ([user("One?"), assistant("Yes.", thought)] for thought in ("Hm.", None))
    without = [(f"<|user|>One?{END}<|assistant|><|channel>thought\n<channel|>", f"Yes.{END}")]
    assert speaker(SWITCHED).dumped(reasoned)[0][0] == f"<|think|><|user|>One?{END}<|assistant|>"
    assert speaker(SWITCHED).dumped(plain) == without
    notices.kept.clear()
    assert speaker(SWITCHED, enable_thinking=False).dumped(reasoned) == without
    assert "reasoning in the rows is left out" in notices.kept.pop()


def test_an_answer_ends_on_the_token_with_which_the_next_turn_begins(speaker):
    target = speaker(UNENDED, "<|eos|>", "<|user|>", "<|tool|>")
    made = target.tokenised([*LOOP, user("Sure?"), assistant("Say <|user|> or not.")])
    wanted = [f"{WRITTEN_CALL}<|tool|>", "No.<|user|>", "Say <|user|> or not.<|user|>"]
    assert (answers(target.turns(made)), len(made.samples)) == (wanted, 1)


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}",
        PLAIN + "{% if not add_generation_prompt %}\n<|eos|>{% endif %}",
    ],
)
def test_an_answer_ends_on_exactly_one_stop_token(speaker, source):
    turns = speaker(source, END, "<|eos|>").dumped([user("One?"), assistant("Yes.")])
    assert answers(turns) == [f"Yes.{END}"]


def test_a_system_turn_that_moves_to_the_last_question_is_where_a_server_has_it(speaker):
    moved = "{% if loop.last %}{{ messages[0].content }} {% endif %}"
    source = template(other=f"{{% if m.role == 'user' %}}{moved}{{{{ m.content }}}}{{% endif %}}")
    rows = [{"role": "system", "content": "Be brief."}, *exchanges(6)]
    turns = speaker(source).dumped(rows)
    assert answers(turns) == [f"Answer {n}.{END}" for n in range(6)]
    assert all(
        p.endswith(f"Be brief. Question {n}?{END}<|assistant|>") for n, (p, _) in enumerate(turns)
    )


def each_call(written):
    return f"{{% for c in m.tool_calls or [] %}}{written}{{% endfor %}}"


AS_JSON = "{{ c.function.arguments | tojson }}"


@pytest.mark.parametrize(
    ("answer", "generated"),
    [
        (each_call("{{ c.function.name + c.function.arguments }}"), 'weather{"city": "Köln"}'),
        (each_call("{{ c.function.name }}{{ c.function.arguments }}"), 'weather{"city": "Köln"}'),
        (each_call("{{ c.function.name }} {{ c.function.arguments.city }}"), "weather Köln"),
        (each_call("{{ c.id }}" + AS_JSON), 'functions.weather:0{"city": "Köln"}'),
        (f"{{% if m.content is none %}}{CALLS}{{% endif %}}", WRITTEN_CALL),
        (each_call("{{ raise_exception('id') if c.id | length != 9 }}") + CALLS, WRITTEN_CALL),
    ],
)
def test_calls_reach_a_template_in_the_form_that_it_wants(speaker, answer, generated):
    rows = [LOOP[0], assistant("", None, CALL | {"id": "1"}), *LOOP[2:]]
    turns = speaker(template("{{ m.content or '' }}" + answer, top=LISTED)).dumped(rows)
    assert turns[0][1] == generated + END
    assert generated in turns[1][0]


def test_results_get_the_ids_of_their_calls_in_order(speaker):
    calls = each_call("{{ c.id }}={{ c.function | tojson }}")
    target = speaker(template("{{ m.content }}" + calls, "", "{{ m.tool_call_id }}{{ m.content }}"))
    other = {"role": "tool", "content": "Wet."}
    rows = [user("Rain?"), assistant("", None, CALL, CALL), RESULT, other, assistant("Maybe.")]
    prompt = target.dumped(rows)[1][0]
    assert all(text in prompt for text in ("call00001={", "call00000Dry", "call00001Wet"))


def test_words_beside_a_call_carry_loss_where_history_leaves_them_out(speaker):
    source = template("{% if not m.tool_calls %}{{ m.content }}{% endif %}" + CALLS, top=LISTED)
    turns = speaker(source).dumped([LOOP[0], assistant("I will look.", None, CALL), *LOOP[2:]])
    assert answers(turns) == [f"I will look.{WRITTEN_CALL}{END}", f"No.{END}"]


def test_a_developers_turn_is_a_system_turn_for_a_template_without_that_role(speaker):
    rows = [{"role": "developer", "content": "Be brief."}, user("One?"), assistant("Yes.")]
    assert speaker(PLAIN).dumped(rows)[0][0].startswith("<|system|>Be brief.")


def unless(role):
    return f"{{% if m.role != '{role}' %}}{{{{ m.content }}}}{{% endif %}}"


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        (template(other=unless("system")), "the system turn, 'Be brief.'"),
        (template(other="{{ m.content[:12] }}"), "a user's turn, 'Will it rain in town.'"),
        (
            template("{{ m.content }}" + CALLS, other=unless("tool")),
            "a tool's result, 'Dry all day.'",
        ),
        (template(CALLS), "an answer, 'Not today.'"),
        (PLAIN, "a tool call, 'weather'"),
    ],
)
def test_a_template_that_loses_text_stops_the_query_and_the_dump(speaker, source, lost):
    target, system = speaker(source), {"role": "system", "content": "Be brief."}
    rows = [system, user("Will it rain in town?"), *LOOP[1:3], assistant("Not today.")]
    with pytest.raises(StepError, match=rf"^rows\.jsonl:7: .* leaves out {lost}.*--chat-template"):
        target.dumped(rows)
    with pytest.raises(StepError, match=f"leaves out {lost}"):
        target.chat.prompt_ids([*rows, user("Sure?")])


def test_reasoning_for_a_target_that_has_none_stops_the_dump(speaker):
    with pytest.raises(StepError, match=r"rows\.jsonl:7: .* an answer's reasoning, 'Hm\.'"):
        speaker(PLAIN).dumped([user("One?"), assistant("Yes.", "Hm.")])


@pytest.mark.parametrize(
    "changed",
    ["trim", "tojson", "tojson(ensure_ascii=True)", "e", "replace('/no_think', '')", "indent"],
)
def test_text_that_is_only_trimmed_escaped_or_rid_of_a_switch_is_not_lost(speaker, changed):
    text, written = (
        ' Say "größer" <b>\tor\n\n更大 /no_think \\ 🙂 now ',
        f"{{{{ m.content | {changed} }}}}",
    )
    assert (
        len(speaker(template(written, other=written)).dumped([user(text), assistant(text)] * 2))
        == 2
    )


def test_ignored_tools_stop_the_query_unless_the_rows_own_instructions_list_them(speaker):
    chat, asked = speaker(PLAIN).chat, user("How is the weather?")
    with pytest.raises(StepError, match="ignores `tools`"):
        chat.prompt_ids([asked | {"tools": TOOLS}])
    assert chat.prompt_ids([{"role": "system", "content": "Call weather.", "tools": TOOLS}, asked])


def test_ignored_tools_stop_a_dump_only_if_the_template_writes_no_calls_either(speaker):
    rows = [LOOP[0], assistant("No.")]
    with pytest.raises(StepError, match=r"rows\.jsonl:7: .* ignores `tools`"):
        speaker(PLAIN).dumped(rows)
    notices.kept.clear()
    assert answers(speaker(template("{{ m.content }}" + CALLS)).dumped(rows)) == [f"No.{END}"]
    assert "ignores `tools`" in notices.kept.pop()


def exchanges(count, reasoning=None):
    pairs = ([user(f"Question {n}?"), assistant(f"Answer {n}.", reasoning)] for n in range(count))
    return [message for pair in pairs for message in pair]


def calling(count):
    return [LOOP[0], *[assistant("", "Hm, hm, hm.", CALL), RESULT] * count, assistant("No.", "Ah.")]


def turn_by_turn(target, messages):
    """The slow and obvious way: each answer after the whole of its history."""
    conversation = Conversation(0, 0)
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            answer = write_answer(target.chat.answers, messages[:at], message)[1]
            conversation.add_turn(
                target.chat.history_ids(messages[:at]), target.chat.encode(answer)
            )
    return conversation


SHAPES = [
    (PLAIN, exchanges(30)),
    (template(other="{{ loop.index }}. {{ m.content }}"), exchanges(30)),
    (THINKING, exchanges(30, "Hm.")),
    (THINKING, [*calling(12), *exchanges(8), *calling(6)]),
]


@pytest.mark.parametrize("limit", [10**6, 400, 5])
@pytest.mark.parametrize(("source", "messages"), SHAPES)
def test_a_long_conversation_keeps_and_loses_what_it_would_turn_by_turn(
    speaker, source, messages, limit
):
    def kept_and_lost(conversation):
        cut = [sample.cut(limit) for sample in conversation.samples]
        lost = sum(sum(sample.loss_mask[limit:]) for sample in conversation.samples)
        return [sample for sample in cut if sample.input_ids], lost

    target = speaker(source)
    assert kept_and_lost(target.tokenised(messages, limit)) == kept_and_lost(
        turn_by_turn(target, messages)
    )


def test_the_answers_past_the_limit_count_towards_the_truncated_share(speaker):
    with pytest.raises(StepError, match=r"drops 9\d% of the supervised"):
        check_length([speaker(PLAIN).tokenised(exchanges(100), 150)], 150, 0.2)


@pytest.mark.parametrize(
    ("source", "rows", "limit"),
    [
        (PLAIN, exchanges, 10**6),
        (THINKING, calling, 10**6),
        (THINKING.replace("<call>", "<call>{{ c.id }}"), calling, 10**6),
        (OPENING, exchanges, 400),
    ],
)
def test_the_work_is_linear_in_a_conversations_turns(speaker, monkeypatch, source, rows, limit):
    target, rendered, render = speaker(source), [], ChatTemplate.render

    def counting(self, messages, open_turn):
        rendered[-1] += len(messages)
        return render(self, messages, open_turn)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    for count in (25, 100):
        rendered.append(0)
        target.tokenised(rows(count), limit)
    assert rendered[1] < 5 * rendered[0]
