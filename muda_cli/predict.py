"""muda predict"""

import sys
from argparse import Namespace

from muda_tf.inference.cluster import connect_cluster
from muda_tf.inference.csv_output import write_predictions
from muda_tf.loading import load
from muda_tf.run import Run


def run(flags: Namespace) -> None:
    cluster, model = connect_cluster(), load(flags.run)
    predictor = model.predictor if isinstance(model, Run) else model
    output = flags.output or sys.stdout
    columns = {"novelty": flags.novelty, "probabilities": flags.probabilities}
    row_count = write_predictions(predictor, flags.images, output, cluster, **columns)
    if flags.output and cluster.index == 0:
        print(f"Wrote {row_count} rows to {flags.output}")
