"""muda report"""

from argparse import Namespace

from muda_tf.loading import open_run


def run(flags: Namespace) -> None:
    print(f"Report: {open_run(flags.run).report()}")
