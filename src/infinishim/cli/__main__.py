import os
import sys

if sys.path[0] == os.getcwd():  # where `python -m` put it, a project's modules would hide those that the command needs
    sys.path.append(sys.path.pop(0))

from infinishim.cli.main import main

main()
