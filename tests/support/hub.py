"""Real checkpoints for tests, from a hub or a mirror that may lack some of them."""

import warnings
from http import HTTPStatus

import pytest
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError

from genloop.protocol.errors import SetupError
from genloop.repository import source


def download(*models):
    """Return the folder of the first of `models` that the hub has, or skip the test.

    Each model that is passed over leaves a warning in pytest's summary.
    """
    for model in models:
        try:
            return source.fetch(model)
        except SetupError as error:
            if not is_unavailable(error):
                raise
            warnings.warn(f"{model} is not tested: the hub answered 404.", stacklevel=2)
    pytest.skip(f"the hub does not have {' or '.join(models)}")


def is_unavailable(error):
    """Whether the hub knows the model and lacks its files. A wrong name must still fail."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    if error is None or isinstance(error, RepositoryNotFoundError):
        return False
    return error.response.status_code == HTTPStatus.NOT_FOUND
