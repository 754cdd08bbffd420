"""The suite on a machine that lacks a package, as a cluster's node may."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

WITHOUT_MPMATH = "import sys, pytest; sys.modules['mpmath'] = None; sys.exit(pytest.main(sys.argv[1:]))"


@pytest.mark.long
@pytest.mark.parametrize(("required", "outcome"), [("", "1 skipped"), ("1", "1 error")])
def test_a_module_skips_without_an_optional_package_except_in_ci(required, outcome):
    module = Path(__file__).parent / "bounds" / "test_kl.py"
    command = [sys.executable, "-c", WITHOUT_MPMATH, "--numprocesses=0", "--quiet", "-p", "no:cacheprovider", module]
    environment = os.environ | {"JGPRIOR_REQUIRE_PACKAGES": required}
    assert outcome in subprocess.run(command, env=environment, capture_output=True, text=True, check=False).stdout
