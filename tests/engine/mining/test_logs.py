import io
import json

import pytest

from clm_engine.mining import logs
from clm_engine.mining.logs import Conversation, LogError, Message, from_records, read_log

CLEAN = (
    '{"session_id": "1", "user": "Hi", "bot": "你好"}\n'
    '{"session_id": "2", "user": "Tea?", "bot": "Yes."}\n'
    '{"session_id": "1", "user": "Bye", "bot": "Bye!"}\n'
)


def read(text):
    return read_log(io.BytesIO(text if isinstance(text, bytes) else text.encode()))


def chat(*texts, **extra):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": roles[i], "content": t} for i, t in enumerate(texts)], **extra}


def test_exchanges_are_gathered_by_session(tmp_path):
    (tmp_path / "log").write_text(CLEAN, encoding="utf-8")
    first, second = read_log(tmp_path / "log")
    assert first.replies == ["你好", "Bye!"]
    assert second == Conversation("2", [Message("user", "Tea?"), Message("assistant", "Yes.")])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n \n"),
        CLEAN.rstrip(),
        CLEAN.replace("session_id", "SessionId").replace("bot", "BOT").replace("user", "User"),
        CLEAN.replace('"1"', "1", 1),
    ],
    ids=["bom", "crlf", "cr", "blank lines", "no last newline", "key case", "numeric id"],
)
def test_files_as_people_save_them_read_like_clean_ones(text):
    assert read(text) == read(CLEAN)


def test_openai_messages_keep_parts_roles_and_tool_calls():
    call = {"id": "c", "function": {"name": "find", "arguments": '{"id": 7}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"Role": "User", "Content": [{"type": "text", "text": "Where?"}, {"type": "image_url"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "Paris"},
    ]
    assert from_records([{"messages": messages}])[0].messages == [
        ("system", "Be brief."),
        ("user", "Where?"),
        ("assistant", '<tool_call>\n{"name": "find", "arguments": {"id": 7}}\n</tool_call>'),
        ("tool", "Paris"),
    ]


@pytest.mark.parametrize("extra", [{}, {"session_id": "s"}])
def test_history_that_each_request_repeats_is_counted_once(extra):
    records = [chat("a", "b", **extra), chat("x", "y"), chat("a", "b", "c", "d", **extra)]
    assert [c.replies for c in from_records(records)] == [["b", "d"], ["y"]]


def test_equal_lines_without_a_session_are_separate_conversations():
    assert len(from_records([chat("a", "b")] * 3)) == 3


def test_half_an_emoji_or_a_nul_does_not_spoil_a_log():
    assert read('{"user": "a", "bot": "b\\u0000\\ud83d"}')[0].replies == ["b?"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"user": "a", "bot": ', "not JSON"),
        (b"[1]", "must be a JSON object"),
        (b'{"question": "a", "answer": "b"}', 'expected "session_id", "user" and "bot"'),
        (b'{"bot": {"a": 1}}', '"bot" must be text'),
        (b'{"bot": "a", "Bot": "b"}', "given twice"),
        (b'{"messages": "a"}', "must be a list"),
        (b'{"messages": [{"role": "robot"}]}', 'message 1 needs a "role"'),
        (b'{"messages": [{"role": "assistant", "tool_calls": [1]}]}', "each tool call"),
        ('{"bot": "你好"}'.encode("gbk"), "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_by_number(line, cause):
    with pytest.raises(LogError, match=r"^Line 5: ") as error:
        read(CLEAN.encode() + b"\n" + line)
    assert cause in str(error.value)
    assert error.value.line == 5


def test_an_empty_or_missing_log_is_refused(tmp_path):
    with pytest.raises(LogError, match="no replies"):
        read(json.dumps(chat("a")))
    with pytest.raises(LogError, match="No such file"):
        read_log(tmp_path / "absent")


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_LINE_CHARS", 20), ("MAX_LOG_CHARS", 100), ("MAX_MESSAGES", 5)]
)
def test_limits_are_stated_when_they_are_passed(monkeypatch, limit, value):
    monkeypatch.setattr(logs, limit, value)
    with pytest.raises(LogError, match=f"at most {value} "):
        read(CLEAN)


def test_records_without_messages_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(logs, "MAX_MESSAGES", 5)
    with pytest.raises(LogError, match="Line 6: a log has at most 5 messages"):
        read('{"bot": ""}\n' * 9)
