"""What the `te-backend` commands that have flags of their own share."""

import argparse
import sys
from typing import NoReturn


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"error: {message}; see {self.prog} --help")
