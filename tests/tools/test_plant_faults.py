"""The planted faults still fit the source, and name tests that exist."""

import re
import sys

from tests.support import ROOT, run
from tools.faults import FAULTS


def test_each_faults_code_is_there_once():
    result = run([sys.executable, "tools/plant_faults.py", "--dry-run"])
    assert result.returncode == 0, result.stderr


def test_each_faults_tests_exist():
    for word in {word for fault in FAULTS.values() for word in fault.tests if word.startswith("tests/")}:
        file, _, test = word.partition("[")[0].partition("::")
        assert re.search(rf"^def {test or 'test_.*'}\(", (ROOT / file).read_text(), re.MULTILINE), word
