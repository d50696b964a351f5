import pytest

from fedshot.table import delimited


@pytest.fixture(params=["small", "large"])
def save(request, tmp_path, monkeypatch):
    """Large files have another reader, which must agree with that of small ones."""

    def save(content):
        path = tmp_path / "tablé.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        if request.param == "large":
            monkeypatch.setattr(delimited, "SMALL_BYTES", max(path.stat().st_size, 1))
        return path

    return save
