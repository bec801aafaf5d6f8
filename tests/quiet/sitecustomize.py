"""Gives each Python that a test starts the timings of a quiet machine."""

import importlib.machinery
import os
import sys

import quiet_machine


class AfterImport:
    def find_spec(self, name, path, target=None):
        if name not in quiet_machine.CHANGES or os.environ.get("TIMINGS") == "measured":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            quiet_machine.CHANGES[name](module)

        spec.loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, AfterImport())
