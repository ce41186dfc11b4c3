"""muda sweep"""

from argparse import Namespace

import muda_tf
from muda_cli.flags import get_keyword_arguments


def run(flags: Namespace) -> None:
    if table := muda_tf.sweep(**get_keyword_arguments(flags)):
        print(table)
        print(f"Wrote results.md and results.csv in {flags.output_dir}")
