"""Every run can be stopped, and leaves nothing behind. tests/test_stopping.py runs a sample."""

import pytest

from nightly import stops


@pytest.mark.profile("weekly")
@pytest.mark.parametrize("shape", stops.SHAPES)
def test_stops(shape, smoke, note, tmp_path):
    cells, failed = [cell for cell in stops.MATRIX if cell.startswith(shape)], {}
    for index, cell in enumerate(cells[: 1 if smoke else None]):
        (tmp_path / str(index)).mkdir()
        try:
            stops.check(cell, tmp_path / str(index))
        except Exception as error:
            failed[cell] = repr(error)
    note(cells=index + 1, failed=list(failed))
    assert not failed
