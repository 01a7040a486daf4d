"""Runs the tests in each given environment, and fails if any test ran in none of them."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

# The runs share two cores, so spinning threads would only take time from the others.
ENV = os.environ | {"ROLLBOOK_SHARED_TESTS": "1", "OPENBLAS_NUM_THREADS": "1"}


def run(environment):
    """The exit status, and each test's outcome by name."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        command = [f"{environment}/bin/python", "-m", "pytest", "-rfE", f"--junitxml={report}"]
        command += ["-p", "no:cacheprovider", f"--basetemp={folder}/tmp"]
        done = subprocess.run(command, capture_output=True, text=True, env=ENV, check=False)
        print(f"==== {environment}\n{done.stdout}{done.stderr}", flush=True)
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
        return done.returncode, {name(case): outcome(case) for case in cases}


def name(case):
    return ".".join(filter(None, (case.get("classname"), case.get("name"))))


def outcome(case):
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def main(environments):
    with ThreadPoolExecutor(3) as pool:  # The short ones fill the waits of the two long ones.
        statuses, outcomes = zip(*pool.map(run, environments), strict=True)
    results = [item for each in outcomes for item in each.items()]
    ran = {test for test, result in results if result != "skipped"}
    # A module that is skipped whole is reported under the module's name.
    ran |= {".".join(test.split(".")[:2]) for test in ran}
    nowhere = sorted({test for test, _ in results} - ran)
    for test in nowhere:
        print(f"skipped in every environment: {test}")
    passed, failed = (sum(result == kind for _, result in results) for kind in ("passed", "failed"))
    print(f"{passed} passed, {failed + len(nowhere)} failed")
    return bool(nowhere) or any(statuses)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
