import pytest

from pyshmem import _settings


def test_a_trace_is_a_file_and_no_switch(monkeypatch):
    for value, file in {"": "", " ": "", "0": "", "a b.json": "a b.json", "./1": "./1"}.items():
        monkeypatch.setenv("PYSHMEM_TRACE", value)
        assert _settings.read(None, None).trace == file
    monkeypatch.setenv("PYSHMEM_TRACE", "1")
    with pytest.raises(ValueError, match="must name a file"):
        _settings.read(None, None)
