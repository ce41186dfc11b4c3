"""Lets Keras load this package's classes after a bare `import muda_tf`, which imports no Keras."""

import dataclasses
import importlib
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

_REGISTRATION = re.compile(r'register_keras_serializable\("muda_tf"\)\nclass (\w+)')


@dataclasses.dataclass(frozen=True)
class _LazyClass:
    """A registry entry that imports the real class when Keras first deserialises it."""

    module_name: str
    class_name: str

    def from_config(self, config: dict[str, Any]) -> Any:
        module = importlib.import_module(self.module_name)
        return getattr(module, self.class_name).from_config(config)


def _register_lazy_classes(keras: ModuleType) -> None:
    package = Path(__file__).parent
    for path in package.rglob("*.py"):
        module_name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        for class_name in _REGISTRATION.findall(path.read_text(encoding="utf-8")):
            keras.saving.get_custom_objects().setdefault(
                f"muda_tf>{class_name}", _LazyClass(module_name, class_name)
            )


wrapt.register_post_import_hook(_register_lazy_classes, "keras")
