"""Exporting for TF Serving when training ends."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from muda_tf.callbacks._target import get_inference_model
from muda_tf.data.framing import Framing
from muda_tf.serving.export import export_model
from muda_tf.storage.files import require_local_paths


class SavedModelExport(keras.callbacks.Callback):
    """Writes the next SavedModel version at the end of `fit`, and stores its path in `version`.

    The arguments are those of `muda_tf.serving.export_model`.
    """

    def __init__(
        self,
        export_dir: str | Path,
        class_names: Sequence[str] | None = None,
        framing: Framing | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        require_local_paths(export_dir=export_dir)
        self._arguments = {
            "export_dir": export_dir,
            "class_names": class_names,
            "framing": framing,
            **kwargs,
        }
        self.version: Path | None = None

    def on_train_end(self, logs: Any = None) -> None:
        self.version = export_model(get_inference_model(self.model), **self._arguments)
