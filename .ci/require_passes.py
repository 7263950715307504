"""Fail unless a pytest run passed at least one test. pytest exits with 0 when every test has skipped."""

import sys
from xml.etree import ElementTree

cases = ElementTree.parse(sys.argv[1]).iter("testcase")
if all(case.find("skipped") is not None for case in cases):
    sys.exit(f"no test ran, by {sys.argv[1]}")
