"""Gives each Python that a test starts the timings of a quiet machine."""

import importlib.machinery
import os
import sys


class AfterImport:
    def find_spec(self, name, path, target=None):
        if name != "autotune.measure.estimate" or os.environ.get("TIMINGS") == "measured":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_wrap(module):
            execute(module)
            import quiet_machine

            quiet_machine.install(module)

        spec.loader.exec_module = execute_and_wrap
        return spec


sys.meta_path.insert(0, AfterImport())
