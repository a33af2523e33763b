"""Builds the wheel and checks its contents."""

import subprocess
import sys
import zipfile

from slicewise.local import chart
from tests.support.paths import ROOT


def test_the_wheel_has_every_package_and_the_whole_chart_where_the_local_cluster_looks(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = {file.relative_to(chart.folder()) for file in chart.folder().rglob("*") if file.is_file()}
    wanted = {
        "slicewise/local/chart.py",
        "slicewise_server/cli/serve.py",
        "slicewise_common/table.py",
        *(f"slicewise/local/helm/{file}" for file in files),
    }
    assert wanted <= set(zipfile.ZipFile(wheel).namelist())
