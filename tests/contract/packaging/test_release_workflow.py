import os
import subprocess

from slicewise.local.host import tools
from tests.support.paths import ROOT


def test_actionlint_accepts_the_workflow_and_its_scripts():
    programs = tools.install(("actionlint", "shellcheck"))
    command = [programs / "actionlint", ROOT / ".github/workflows/release.yml"]
    checked = subprocess.run(
        command, env=os.environ | {"PATH": str(programs)}, capture_output=True, text=True, check=False
    )
    assert (checked.returncode, checked.stdout, checked.stderr) == (0, "", "")
