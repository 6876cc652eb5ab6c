import pytest

from genloop import SetupError
from genloop.client.prompts import Line, read_prompts
from genloop.request import Chat

TEXT = "Once  upon\n  é\u2028🦩 \n"
JSON_LINES = '{"prompt": "a\\nb", "id": 7, "seed": "3", "top_k": null}\n"c"\n[1, 2]\n'


def read(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    return read_prompts(tmp_path / name)


def test_text(tmp_path):
    assert read(tmp_path, "p", TEXT.encode()) == [Line(1, "Once  upon"), Line(2, "  é\u2028🦩 ")]
    assert read(tmp_path, "p.txt", b'{"a": 1}') == [Line(1, '{"a": 1}')]


@pytest.mark.parametrize("name", ["p.jsonl", "p"])
def test_json_lines(tmp_path, name):
    expected = [Line(1, "a\nb", {"seed": "3"}, 7), Line(2, "c"), Line(3, [1, 2])]
    assert read(tmp_path, name, JSON_LINES.encode()) == expected


@pytest.mark.parametrize("text", [TEXT, JSON_LINES])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r", "\n \n\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text, encoding, end):
    saved = read(tmp_path, "saved", text.replace("\n", end).encode(encoding))
    clean = read(tmp_path, "clean", text.encode())
    assert [(x.prompt, x.options, x.fault) for x in saved] == [
        (x.prompt, x.options, None) for x in clean
    ]


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"prompt": "a"', "not valid JSON: Expecting ',' delimiter at column 15"),
        (b'{"text": "a"}', "needs a prompt"),
        (b'{"prompt": [1.5]}', "needs a prompt"),
        (b'{"prompt": "a", "top_q": 1}', "did you mean top_"),
        (b'{"prompt": "\xe9"}', "not valid UTF-8"),
        (b"[" * 100000, "not valid JSON"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named_and_loses_no_other(tmp_path, line, fault):
    first, bad, last = read(tmp_path, "p.jsonl", b'"a"\n\n' + line + b'\n"b"')
    assert (first, bad.number, last) == (Line(1, "a"), 3, Line(4, "b"))
    assert fault in bad.fault


def test_messages(tmp_path):
    [line] = read(tmp_path, "p", b'{"messages": [{"role": "user", "content": "a"}], "n": 2}')
    assert line == Line(1, Chat([{"role": "user", "content": "a"}]), {"n": 2})


def test_an_empty_file(tmp_path):
    with pytest.raises(SetupError, match="has no prompts"):
        read(tmp_path, "p", b"\xef\xbb\xbf\r\n")
