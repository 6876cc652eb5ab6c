"""Chat templates, against transformers."""

import pytest
import transformers

from genloop import InvalidRequestError
from genloop.export.tokenizer import save_tokenizer
from genloop.manifest import write_manifest
from genloop.request import Chat
from genloop.text.chat import ChatTemplate
from genloop.text.tokenizer import Tokenizer
from tests.support.checkpoints import TEMPLATE, byte_tokenizer

MESSAGES = [
    {"role": "user", "content": " <b>é & 'x'</b>\n", "name": "a"},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "</s>"},
]
TEMPLATES = [
    TEMPLATE,
    "{{ messages | tojson }}{{ messages[0] | tojson(indent=2) }}{{ strftime_now('%Y') }}\n",
    "{% for m in messages %}{% if loop.index > 2 %}{% break %}{% endif %}\n  {% generation %}\n"
    "{{ m.content }}  {%- endgeneration %}\n{% endfor %}{{ tools is none }}{{ unk_token }}",
    {"default": "{{ eos_token }}{{ messages | length }}", "tool_use": "other"},
]


def exported(checkpoint, folder):
    write_manifest(folder, save_tokenizer(checkpoint, folder))
    return Tokenizer.load(folder)


def check(ours, theirs):
    for variables in ({}, {"add_generation_prompt": False}):
        options = {"add_generation_prompt": True, "return_dict": False} | variables
        ids = ours.encode(ours.render(Chat(MESSAGES, variables)), as_it_is=True)
        assert ids == theirs.apply_chat_template(MESSAGES, **options)


@pytest.mark.parametrize("template", TEMPLATES, ids=range(len(TEMPLATES)))
def test_a_template_gives_the_ids_of_transformers(tmp_path, template):
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(),
        bos_token="<s>",
        eos_token="</s>",
        add_bos_token=True,
        chat_template=template,
    )
    theirs.save_pretrained(tmp_path / "checkpoint")
    check(exported(tmp_path / "checkpoint", tmp_path), theirs)


def test_smollm2s(smollm2, tmp_path):
    check(exported(smollm2, tmp_path), transformers.AutoTokenizer.from_pretrained(smollm2))


def test_a_template_saved_on_windows():
    saved = ChatTemplate(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert saved.render(Chat(MESSAGES)) == ChatTemplate(TEMPLATE.encode()).render(Chat(MESSAGES))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "has no chat template"),
        (b"{{ messages.__class__.__mro__ }}", "is unsafe"),
        (b"{{ raise_exception.__globals__.json }}", "is unsafe"),
        (b"{{ messages.append(1) }}", "is unsafe"),
        (b"{% for i in range(9999) %}{{ 'a' * 9999 }}{% endfor %}", "more than 16777216"),
        (b"{% if %}", "the chat template failed"),
    ],
)
def test_a_missing_or_unruly_template_is_a_refusal(source, message):
    with pytest.raises(InvalidRequestError, match=message):
        ChatTemplate(source).render(Chat(MESSAGES))
