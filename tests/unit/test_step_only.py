"""What the other commands make of an export that has no generation model."""

import pytest

from genloop import SetupError
from genloop.doctor.repository import check_repository
from genloop.protocol.manifest import WEIGHTS_FILE, Target
from genloop.protocol.settings import Settings
from genloop.repository.exports import export_step_model


def test_doctor_checks_a_step_model_that_was_exported_alone(tiny, tmp_path):
    export_step_model(tiny(), tmp_path, Settings(), Target("cpu"))
    [(level, text)] = check_repository(tmp_path)
    assert level == "ok"
    assert text.startswith("genloop_step is for a Generator")

    (tmp_path / "genloop_step" / "1" / WEIGHTS_FILE).unlink()
    [(level, text)] = check_repository(tmp_path)
    assert level == "error"
    assert f"{WEIGHTS_FILE} is missing" in text


def test_an_earlier_draft_model_is_not_left_to_load_for_nothing(tiny, tmp_path):
    export_step_model(tiny(), tmp_path, Settings(speculate=str(tiny())), Target("cpu"))
    with pytest.raises(SetupError, match="genloop_draft would load, and never be called"):
        export_step_model(tiny(), tmp_path, Settings(), Target("cpu"))
