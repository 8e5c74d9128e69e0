"""Runs rdma-core's test suite, and writes one line for each test: its outcome and its name.

Usage: pyverbs_suite.py FOLDER DEVICE GID_INDEX [ADDRESS]

FOLDER holds the unpacked `tests` package. Its connection-manager tests look in sysfs for the device's
address, and skip if it is not there: ADDRESS tells them.
"""

import contextlib
import importlib
import sys
import unittest
from pathlib import Path
from typing import Any


class Outcomes(unittest.TextTestResult):
    """Also prints each outcome at once, so that a crash leaves the earlier ones."""

    def addSuccess(self, test: unittest.TestCase) -> None:
        super().addSuccess(test)
        print("passed", test.id(), file=sys.__stdout__, flush=True)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        super().addSkip(test, reason)
        print("skipped", test.id(), file=sys.__stdout__, flush=True)


def use_address(address: str) -> None:
    def describe(case: Any, device: str, port: int, gid_index: int) -> None:
        case.args.append([device, port, gid_index, address, None])

    importlib.import_module("tests.base").RDMATestCase._get_ip_mac = describe


def main(folder: str, device: str, gid_index: str, address: str | None = None) -> None:
    sys.path[:0] = [folder, str(Path(folder, "tests"))]
    sys.argv[1:] = ["--dev", device, "--gid", gid_index]
    importlib.import_module("args_parser").parser.parse_args()
    suite = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module("tests"))
    if address:
        use_address(address)
    with contextlib.redirect_stdout(sys.stderr):
        result = unittest.TextTestRunner(resultclass=Outcomes, verbosity=2).run(suite)
    for test, _ in result.failures + result.errors:
        print("failed", test.id())


if __name__ == "__main__":
    main(*sys.argv[1:])
