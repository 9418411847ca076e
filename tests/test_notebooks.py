"""What is committed in `notebooks/`. Executing them is left to `notebooks/run.py`."""

import base64
import json
import re
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
# An absolute path of two parts or more, one under a home folder, or a Windows drive.
PATH = re.compile(r"(?<![\w./:)-])/[\w.-]+/[\w.-]|~/|file://|\b[A-Z]:\\")


@pytest.fixture(params=NOTEBOOKS, ids=lambda path: path.stem)
def notebook(request):
    return json.loads(request.param.read_text(encoding="utf-8"))


def cells(notebook, kind):
    return [cell for cell in notebook["cells"] if cell["cell_type"] == kind]


def outputs(notebook):
    return [output for cell in cells(notebook, "code") for output in cell["outputs"]]


def strings(value):
    """All the text at any depth, less the pictures."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from strings(item)
    elif isinstance(value, dict):
        yield from strings([item for key, item in value.items() if key != "image/png"])


def test_there_are_seven_and_they_are_small():
    assert [path.name[:3] for path in NOTEBOOKS] == [f"0{i}_" for i in range(1, 8)]
    assert sum(path.stat().st_size for path in NOTEBOOKS) < 3e6


def test_every_cell_ran_once_from_top_to_bottom(notebook):
    counts = [cell["execution_count"] for cell in cells(notebook, "code")]
    assert counts == list(range(1, len(counts) + 1))


def test_the_first_output_says_where_it_ran(notebook):
    assert "".join(outputs(notebook)[0]["text"]).startswith("Running ")


def test_each_cell_that_draws_has_its_picture(notebook):
    draws = re.compile(r"^\w.*plt\.subplots", re.MULTILINE)
    drawing = [cell for cell in cells(notebook, "code") if draws.search("".join(cell["source"]))]
    assert drawing
    for cell in drawing:
        pictures = [output.get("data", {}).get("image/png", "") for output in cell["outputs"]]
        assert any(base64.b64decode("".join(one)).startswith(b"\x89PNG") for one in pictures)


def test_no_output_is_an_error_or_a_warning(notebook):
    for output in outputs(notebook):
        assert output["output_type"] != "error", output
        assert output.get("name") != "stderr", output


def test_no_path_of_the_machine_that_ran_it_is_left(notebook):
    assert [text for text in strings(notebook) if PATH.search(text)] == []


@pytest.mark.parametrize(
    "text", ["/home/a/b.py:3: Warning", "in '/tmp/x1'", "Records: ~/.cache", r"C:\Users\a"]
)
def test_paths_are_recognised(text):
    assert PATH.search(text)


def test_links_lead_to_files(notebook):
    prose = "".join(strings(cells(notebook, "markdown")))
    links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [link for link in links if not (FOLDER / link).is_file()] == []
