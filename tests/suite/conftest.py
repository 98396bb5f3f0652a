import textwrap
from pathlib import Path

import pytest

TABLE = Path(__file__).with_name("table_adapter.py").read_text(encoding="utf-8")


@pytest.fixture
def adapter(tmp_path):
    """Writes the tabular adapter with some code added, in a folder whose name has a space."""

    def write(*additions):
        path = tmp_path / "my work" / "mine.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join([TABLE, *map(textwrap.dedent, additions), ""]), encoding="utf-8")
        return "my work/mine.py"

    return write
