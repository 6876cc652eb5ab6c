"""Which of a checkpoint's files are downloaded, and what its tokenizer's files add up to."""

import errno
import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import transformers
from huggingface_hub.utils import filter_repo_objects
from tokenizers.processors import TemplateProcessing

from genloop import SetupError
from genloop.protocol.request import Chat
from genloop.repository import source
from genloop.text.tokenizer import Tokenizer
from tests.support.checkpoints import END_ID, START_ID, altered, byte_tokenizer
from tests.support.oracle import Oracle
from tests.support.sentencepiece import save_sentencepiece
from tests.support.serving import export
from tests.unit.test_export import files

MESSAGES = [{"role": "user", "content": "Hi"}]
TEXTS = ["", "the  lazy dog\n", " é 🦩", "a</s>b <new> c"]
SHARDED = "llama3-tied-sharded"
INDEX = "model.safetensors.index.json"


def write(folder, contents):
    """Add these files, or remove those that are None. A dictionary is written as JSON."""
    for name, content in contents.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if content is None:
            path.unlink()
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def exported_tokenizer(checkpoint, tmp_path):
    return Tokenizer.load(export(checkpoint, tmp_path / "models") / "genloop/1")


def check_tokenizer(checkpoint, tmp_path):
    ours = exported_tokenizer(checkpoint, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint)
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids
        assert ours.decode(ids, skip_special=True) == theirs.decode(ids, skip_special_tokens=True)
    rendered = theirs.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert ours.template.render(Chat(MESSAGES)) == rendered


def with_start_token():
    tokenizer = byte_tokenizer()
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", START_ID)])
    return tokenizer.to_str()


BOTH_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
TOKENIZER_FILES = {
    "add_bos_token only in the config": {
        "tokenizer_config.json": BOTH_TOKENS | {"add_bos_token": True}
    },
    "a start token only in tokenizer.json": {
        "tokenizer.json": with_start_token(),
        "tokenizer_config.json": BOTH_TOKENS | {"add_bos_token": False},
    },
    "special_tokens_map.json disagrees": {"special_tokens_map.json": {"eos_token": "<new>"}},
    "special_tokens_map.json is outranked": {
        "special_tokens_map.json": {"eos_token": "<new>"},
        "tokenizer_config.json": BOTH_TOKENS | {"added_tokens_decoder": {}},
    },
    "a token only in added_tokens.json": {"added_tokens.json": {"<new>": 258}},
    "a token only in the config": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {"258": {"content": "<new>", "special": True, "lstrip": True}}
        }
    },
    "two templates": {"tokenizer_config.json": {"chat_template": "from the config"}},
    "a template only in the config": {
        "chat_template.jinja": None,
        "chat_template.json": {"chat_template": "a processor's"},
        "tokenizer_config.json": {"chat_template": "from the config"},
    },
    "vocab.json and merges.txt": {
        "tokenizer.json": None,
        "tokenizer_config.json": BOTH_TOKENS | {"tokenizer_class": "GPT2Tokenizer"},
        "vocab.json": byte_tokenizer().get_vocab(),
        "merges.txt": "#version: 0.2\n",
    },
}


@pytest.mark.parametrize("case", TOKENIZER_FILES)
def test_the_tokenizers_files_are_resolved_as_in_transformers(tiny, tmp_path, case):
    checkpoint = write(altered(tiny(), tmp_path / "checkpoint"), TOKENIZER_FILES[case])
    check_tokenizer(checkpoint, tmp_path)


@pytest.fixture
def old_llama(tiny, tmp_path):
    checkpoint = write(altered(tiny(), tmp_path / "checkpoint"), {"tokenizer.json": None})
    save_sentencepiece(checkpoint)
    return checkpoint


def test_a_llama_with_only_tokenizer_model(old_llama, tmp_path):
    check_tokenizer(old_llama, tmp_path)


def test_a_missing_sentencepiece_is_named(old_llama, tmp_path):
    program = (
        "import sys; sys.modules['sentencepiece'] = sys.modules['torch'] = None\n"
        "from genloop.cli import main; main()"
    )
    command = [sys.executable, "-c", program, "export", old_llama, tmp_path / "a", "--device=cpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert "needs the sentencepiece package" in " ".join(result.stderr.split())


@pytest.mark.parametrize("generation", [{"eos_token_id": [7, 9]}, {"eos_token_id": 7}, {}, None])
def test_the_end_ids_are_those_of_generate_and_the_tokenizers(tiny, tmp_path, generation):
    checkpoint = altered(tiny(), tmp_path / "checkpoint", eos_token_id=2)
    write(checkpoint, {"generation_config.json": generation})
    theirs = Oracle(checkpoint)._model.generation_config.eos_token_id or []
    expected = {END_ID, *(theirs if isinstance(theirs, list) else [theirs])}
    assert set(exported_tokenizer(checkpoint, tmp_path).end_ids) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_files_saved_on_windows_give_the_same_export(tiny, tmp_path, encoding):
    checkpoint = altered(tiny(SHARDED), tmp_path / "checkpoint")
    for path in checkpoint.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    clean = export(tiny(SHARDED), tmp_path / "clean")
    assert files(export(checkpoint, tmp_path / "saved")) == files(clean)


def test_an_index_cannot_name_a_file_outside_the_checkpoint(tiny, tmp_path):
    index = {"weight_map": {"model.norm.weight": str(tiny() / "model.safetensors")}}
    checkpoint = write(altered(tiny(SHARDED), tmp_path / "checkpoint"), {INDEX: index})
    with pytest.raises(SetupError, match="not a file inside the checkpoint"):
        export(checkpoint, tmp_path / "models")


@pytest.fixture
def download(monkeypatch, tmp_path):
    """Fetches a folder as if it were a repository on the hub."""
    snapshot = tmp_path / "commit"

    def fetch(repository):
        def snapshot_download(model, allow_patterns, revision):
            assert revision == (snapshot.name if snapshot.exists() else None)
            for name in filter_repo_objects(files(repository), allow_patterns=allow_patterns):
                (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(repository / name, snapshot / name)
            return str(snapshot)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
        return source.fetch("someone/model")

    return fetch


def test_the_shards_to_download_are_those_in_the_weight_map(tiny, tmp_path, download):
    repository = altered(tiny(SHARDED), tmp_path / "repository")
    index = (repository / INDEX).read_text()
    for number, shard in enumerate(sorted(repository.glob("model-*"))):
        index = index.replace(
            shard.name, shard.rename(repository / f"p[{number}].safetensors").name
        )
    write(repository, {INDEX: index, "additional_chat_templates/rag.jinja": "cite"})
    wanted = files(repository)
    strays = ["model-00001-of-00009.safetensors", "consolidated.safetensors", "pytorch_model.bin"]
    snapshot = download(write(repository, dict.fromkeys(strays, "stale")))
    assert files(snapshot) == wanted
    ours, clean = export(snapshot, tmp_path / "a"), export(tiny(SHARDED), tmp_path / "b")
    assert files(ours / "genloop_step") == files(clean / "genloop_step")


def test_shards_beside_a_single_file_are_not_downloaded(tiny, tmp_path, download):
    repository = altered(tiny(SHARDED), tmp_path / "repository")
    shutil.copy(tiny() / "model.safetensors", repository)
    assert [path.name for path in download(repository).glob("*.safetensors")] == [
        "model.safetensors"
    ]


def test_weights_that_are_in_the_cache_are_not_asked_for_again(tiny, download, monkeypatch):
    snapshot = download(tiny())

    def offline(model, allow_patterns, revision):
        assert "model.safetensors" not in allow_patterns
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    assert source.fetch("someone/model") == snapshot


def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(tiny, tmp_path, download):
    with pytest.raises(SetupError, match="model_type is 'gemma'"):
        download(altered(tiny(), tmp_path / "repository", model_type="gemma"))
    assert not list((tmp_path / "commit").glob("*.safetensors"))


def test_a_download_that_fills_the_disk_says_so(monkeypatch):
    def snapshot_download(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    with pytest.raises(SetupError, match=r"disk filled up .* HF_HOME"):
        source.fetch("someone/model")
