"""Reads a gin config into plain values. No module outside `config` imports gin."""

import contextlib
import dataclasses
import difflib
import functools
import math
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gin
from gin.config import ConfigurableReference

from muda_tf.config.registry import ESTIMATORS, FACTORIES, METHODS, Factory, find_factory
from muda_tf.errors import (
    UserError,
    get_first_line,
    translate_read_errors,
    translate_setting_errors,
)
from muda_tf.storage.migrations import migrate_config
from muda_tf.training.recipe import Recipe

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
CONFIG_DIR = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a number",
    bool: "True or False",
    str: "a quoted string",
}
_LITERALS = (bool, int, float, str, tuple, type(None))
_INCLUDE = re.compile(r"""^include +(['"])(.*?)\1""", re.MULTILINE)
_STRING_LITERAL = re.compile(r"""([rR]?)(['"])(.*?)\2(?=\s*(?:[,:)\]}]|$))""", re.MULTILINE)
# An unpaired backslash that follows a drive, or that escapes neither a quote nor a code point.
_LITERAL_BACKSLASH = re.compile(
    r"""^[A-Za-z]:\\(?!\\)|(?<!\\)(?:\\\\)*\\(?![\\'"]|x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})"""
)
_GIN_LOCK = threading.Lock()
# In a config, MUDA has the paper's loss until the config adds to it.
_PAPER_LOSS_BINDINGS = (
    "MUDA.sharpening = 0.0",
    "MUDA.mix_weight = 0.0",
    "MUDA.joint_statistics = False",
)
_ESTIMATOR_BINDINGS = {f"Recipe.{field}": f"@{c.__name__}()" for field, c in ESTIMATORS.items()}


class FactoryName(str):
    """Among `values`, the name of a factory rather than text."""


@dataclasses.dataclass(frozen=True)
class Config:
    """A recipe that no longer depends on gin, and the record of how it was set.

    Attributes:
        settings: The text of each value that the recipe uses, by name, defaults read_include.
        defaults: The names of the settings that nothing gave a value.
        text: All of it as a config that runs.
    """

    name: str
    recipe: Recipe
    settings: Mapping[str, str]
    defaults: frozenset[str]
    text: str

    @property
    def unspecified_settings(self) -> frozenset[str]:
        """The settings on which a stored run may differ: `defaults`, and a precision of "auto"."""
        precision = frozenset(["Recipe.precision"])
        return (
            self.defaults | precision
            if self.recipe.precision == "auto"
            else self.defaults - precision
        )


def load_config(
    config: str | Path, bindings: Sequence[str] = (), values: Mapping[str, Any] | None = None
) -> Config:
    """Return the resolved config.

    Args:
        config: A path, or the name of a packaged config.
        bindings: The user's gin bindings, which are applied last.
        values: Python values, by setting name.

    Raises:
        UserError: If the file or a binding is invalid, or a required setting is missing.
    """
    path = _find_config(str(config))
    with _isolate_gin():
        gin.parse_config(_PAPER_LOSS_BINDINGS)
        gin.parse_config([f"{name} = {value}" for name, value in _ESTIMATOR_BINDINGS.items()])
        with translate_read_errors(path):
            if not (text := _expand_includes(path)).strip():
                raise ValueError("it is empty")
            gin.parse_config(migrate_config(text))
        for name, value in (values or {}).items():
            value = gin.config.parse_value(f"@{value}") if isinstance(value, FactoryName) else value
            gin.bind_parameter(name if "." in name else f"%{name}", value)
        macros = re.findall(r"^(\w+) = ", gin.config_str(), re.MULTILINE)
        for binding in bindings:
            _apply_binding(binding, macros)
        _require_recipe_settings(path)
        resolver = _Resolver()
        with translate_setting_errors():
            recipe = resolver.resolve(gin.config.parse_value("@muda_tf.Recipe()"))
        text = gin.config_str(max_line_length=100)
    defaults = resolver.defaults | {
        n for n, v in _ESTIMATOR_BINDINGS.items() if resolver.settings[n] == v
    }
    return Config(path.stem, recipe, resolver.settings, frozenset(defaults), text)


def get_binding_name(binding: str) -> str:
    return binding.partition("=")[0].strip()


def create_method_binding(name: str) -> str:
    """Return the binding that selects a method, from a name such as "mcd" or "source_only"."""
    by_key = {known.lower(): known for known in METHODS}
    key = name.lower().replace("_", "")
    if key not in by_key:
        raise UserError(f"Unknown method {name!r}. Choose from {', '.join(METHODS)}.")
    return f"Recipe.method = @{by_key[key]}"


@contextlib.contextmanager
def _isolate_gin() -> Iterator[None]:
    """Gin has one state for the process, which the calling program may be using too."""
    with _GIN_LOCK:
        caller_config, was_locked = gin.config_str(), gin.config_is_locked()
        gin.clear_config()
        try:
            yield
        finally:
            gin.clear_config()
            gin.parse_config(caller_config)
            if was_locked:
                gin.finalize()


def _find_config(config: str) -> Path:
    for path in (Path(config), CONFIG_DIR / f"{config.removesuffix('.gin')}.gin"):
        if path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in CONFIG_DIR.glob("*.gin")))
    raise UserError(f"No config {config!r}. Give a .gin file or one of: {names}.")


def _expand_includes(path: Path, root_config: Path | None = None) -> str:
    """Gin would resolve includes in the working directory, and use the locale's encoding."""
    root_config = root_config or path

    def read_include(match: re.Match[str]) -> str:
        for directory in root_config.parent, path.parent, CONFIG_DIR:
            if (directory / match[2]).is_file():
                return _expand_includes(directory / match[2], root_config)
        raise UserError(f"{path} includes {match[2]!r}, which is neither beside it nor packaged.")

    return _INCLUDE.sub(read_include, path.read_text(encoding="utf-8-sig"))


def _require_recipe_settings(path: Path) -> None:
    bound = gin.get_bindings("muda_tf.Recipe", resolve_references=False)
    parameters = FACTORIES["Recipe"].get_parameters()
    if missing := [n for n, p in parameters.items() if p.default is p.empty and n not in bound]:
        raise UserError(
            f"{path} is incomplete. It does not set Recipe.{', Recipe.'.join(missing)}."
        )


def _escape_windows_paths(binding: str) -> str:
    """Make backslashes literal in each string that `repr` would not have written for a path."""

    def escape_literal(match: re.Match[str]) -> str:
        return repr(match[3]) if not match[1] and _LITERAL_BACKSLASH.search(match[3]) else match[0]

    return _STRING_LITERAL.sub(escape_literal, binding)


def _apply_binding(binding: str, macros: Sequence[str]) -> None:
    name = get_binding_name(binding)
    if "=" in binding and "." not in name and name not in macros:  # Gin would silently accept it.
        close_matches = difflib.get_close_matches(name.upper(), macros, n=1)
        hint = (
            f"Did you mean {close_matches[0]}?" if close_matches else f"It has {', '.join(macros)}."
        )
        raise UserError(f"This config has no setting {name}. {hint}")
    try:
        gin.parse_config(_escape_windows_paths(binding))
    except SyntaxError as error:
        example = """--gin "SOURCE='amazon'\""""
        raise UserError(
            f"Cannot parse {binding!r}. A string needs quotes, as in {example}."
        ) from error
    except Exception as error:
        raise UserError(f"Invalid binding {binding!r}: {get_first_line(error)}") from error


class _Resolver:
    """Turns gin's references into factories that hold their own arguments, recording each value."""

    def __init__(self) -> None:
        self.settings: dict[str, str] = {}
        self.defaults: set[str] = set()

    def resolve(self, value: Any) -> Any:
        value = self._expand_macro(value)
        if isinstance(value, list | tuple):
            return type(value)(map(self.resolve, value))
        if not isinstance(value, ConfigurableReference):
            return value
        factory = find_factory(value.configurable.wrapped)
        arguments = factory.convert_settings(self._resolve_arguments(value, factory))
        bound = functools.partial(factory.function, **arguments)
        return bound() if value.evaluate else bound

    def _expand_macro(self, value: Any) -> Any:
        """Return the value of a macro, or any other `value` unchanged."""
        if not (isinstance(value, ConfigurableReference) and value.configurable.name == "macro"):
            return value
        name = "/".join(value.scopes)
        expanded = self._expand_macro(gin.query_parameter(f"%{name}"))
        self.settings[name] = repr(expanded)
        return expanded

    def _resolve_arguments(
        self, reference: ConfigurableReference, factory: Factory
    ) -> dict[str, Any]:
        owner = "/".join([*reference.scopes, reference.configurable.name])
        parameters = factory.get_parameters()
        bound = gin.get_bindings(reference.scoped_selector, resolve_references=False)
        for name, parameter in parameters.items():
            if name not in bound and isinstance(parameter.default, _LITERALS):
                gin.bind_parameter(f"{reference.scoped_selector}.{name}", parameter.default)
                self.settings[f"{owner}.{name}"] = repr(parameter.default)
                self.defaults.add(f"{owner}.{name}")
        arguments = {}
        for name, value in bound.items():
            if name not in parameters:
                raise UserError(f"{owner} has no setting {name}. It has {', '.join(parameters)}.")
            self.settings[f"{owner}.{name}"] = repr(self._expand_macro(value))
            arguments[name] = self.resolve(value)
            _validate_value(f"{owner}.{name}", arguments[name], parameters[name].annotation)
        return arguments


def _validate_value(name: str, value: Any, annotation: Any) -> None:
    if annotation in _TYPE_DESCRIPTIONS and type(value) not in (
        (int, float) if annotation is float else (annotation,)
    ):
        raise UserError(f"{name} must be {_TYPE_DESCRIPTIONS[annotation]}. Received: {value!r}.")
    if annotation in (int, float) and not 0 <= value < math.inf:
        raise UserError(f"{name} must be >= 0 and finite. Received: {value!r}.")
