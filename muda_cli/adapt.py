"""muda adapt"""

from argparse import Namespace

import muda_tf
from muda_cli.flags import get_keyword_arguments
from muda_cli.train import print_summary


def run(flags: Namespace) -> None:
    print_summary(muda_tf.adapt(**get_keyword_arguments(flags)))
