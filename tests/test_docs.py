import runpy
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_configuration_page_matches_the_schema():
    generator = runpy.run_path(str(ROOT / "docs/generate_configuration.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run python docs/generate_configuration.py"
