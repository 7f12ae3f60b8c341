"""Run the manual's code in a process that has the training frameworks imported."""

import os
import runpy


def run_script(path):
    os.chdir(path.parent)
    runpy.run_path(str(path), run_name="__main__")
