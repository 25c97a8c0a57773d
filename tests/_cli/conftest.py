import pytest


@pytest.fixture
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rows(tiny_models):
    from tests._finetuning import tiny

    return [row | {"id": number} for number, row in enumerate(tiny.ROWS)]
