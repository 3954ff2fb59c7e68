"""`vecrt train` as a Ray job. It takes the same arguments, and uses the cluster that it was submitted to."""

import argparse
import os
import sys

from vecrt.cli import app

if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", default="")
    if not os.path.isabs(parser.parse_known_args()[0].out):
        sys.exit("error: give an absolute path as --out, since Ray deletes a job's working folder after it")
    app(["train", *sys.argv[1:], "--ray", os.environ.get("RAY_ADDRESS", "auto")], prog_name="job.py")
