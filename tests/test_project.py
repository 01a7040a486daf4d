"""The docs work as written, and the code has the shape that they describe."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest
from toys import needs

import rollbook as rb

ROOT = Path(__file__).parent.parent
TRAINING_PAGES = "training", "networks", "resuming"
PAGES = [
    pytest.param("README.md", marks=needs("jax")),
    "docs/counting.md",
    "docs/runs.md",
    "docs/rollouts.md",
    "docs/importing.md",
    "docs/analysis.md",
    *(pytest.param(f"docs/{page}.md", marks=needs("jax")) for page in TRAINING_PAGES),
    pytest.param("docs/exporting.md", marks=needs("jax", "onnxruntime", "av", "pygame")),
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("page", PAGES)
def test_the_python_in_the_docs_runs(page):
    assert blocks(page, "python")
    exec("\n".join(blocks(page, "python")), {})


def test_the_settings_page_is_current():
    from rollbook.training.configure import checked_settings

    page = (ROOT / "docs/training.md").read_text()
    for field in dataclasses.fields(rb.Settings):
        value = getattr(rb.Settings(), field.name)
        default = "" if value in (None, (), {}) else f"`{value}`"
        assert f"| `{field.name}` | {default} | {field.metadata['help']} |" in page
    Path("example.toml").write_text(blocks("docs/training.md", "toml")[0])
    assert checked_settings("example.toml", {})["steps"] == 2_000_000


def test_the_sweep_in_the_docs_is_planned(command):
    Path("study.toml").write_text(blocks("docs/scaling.md", "toml")[0])
    assert len(command("sweep", "study.toml", "--list")[1].splitlines()) == 2 * 2 * 2 * 5


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_imports_point_one_way():
    order = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)
    for path in (ROOT / "src/rollbook").glob("*/*.py"):
        package, tree = path.parent.name, ast.parse(path.read_text())
        modules = [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
        ours = {module.split(".")[1] for module in modules if module.startswith("rollbook.")}
        assert not ours & set(order[order.index(package) + 1 :]), path
        assert package != "episodes" or ours <= {"episodes"}, path
