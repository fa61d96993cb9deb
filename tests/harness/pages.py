"""The pages of the manual, and their code."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


def blocks(page, needs_clients=False):
    """Those before the section on other libraries, or else that section's."""
    before, _, after = page.read_text(encoding="utf-8").partition("## With other libraries")
    found = re.findall(r"^```python\n(.*?)^```", after if needs_clients else before, re.S | re.M)
    return [compile(each, str(page), "exec") for each in found]
