"""muda export"""

from argparse import Namespace

from muda_tf.loading import open_run


def run(flags: Namespace) -> None:
    written = open_run(flags.run).export(flags.export_dir, flags.format, flags.output)
    print(f"{'SavedModel' if written.is_dir() else 'Model'}: {written}")
