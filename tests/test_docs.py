"""The manual's examples run, and its links lead somewhere."""

import re

import pytest
from support.jobs import ROOT

from megatron_plugin import options

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language, *names):
    return [
        pytest.param(code, id=f"{name}-{index}")
        for name in names
        for index, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / name).read_text(), re.DOTALL)
        )
    ]


@pytest.mark.parametrize("code", blocks("python", "layers.md", "experts.md", "offload.md"))
def test_a_python_example_runs(code):
    names = {}
    exec(code, names)
    assert "te_backend" in names


@pytest.mark.parametrize("text", blocks("yaml", "megatron.md", "debugging.md"))
def test_an_options_example_is_read(tmp_path, text):
    (tmp_path / "options.yaml").write_text(text)
    assert options.read(tmp_path / "options.yaml") != options.Options()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = "".join(page.read_text().split("```")[::2])
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
            assert anchor in slugs, (name, anchor)
