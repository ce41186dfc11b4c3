"""muda suggest"""

from argparse import Namespace

from muda_tf.loading import open_run


def run(flags: Namespace) -> None:
    finished_run, output = open_run(flags.run), flags.output
    command = finished_run.next_round(*flags.labels, output)
    suggestions = finished_run.suggest(flags.count, output, flags.labels, flags.class_name)
    validation_count = sum(row.purpose == "measure" for row in suggestions)
    print(
        f"Selected {len(suggestions) - validation_count} images for training, and "
        f"{validation_count} at random to measure accuracy.\n"
        f"Label them in a browser with {output.with_suffix('.html')}. It saves "
        f"{output.stem}-N-of-M-*.csv in the browser's download directory;\n"
        f"move that file over {output}. Or fill in the label column of {output}. Then run:\n\n"
        f"{command}"
    )
